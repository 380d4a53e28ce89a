"""`afterwork tasks|workers`"""

from dataclasses import asdict, fields
from typing import Annotated, Any

from typer import Option

from afterwork.app import App
from afterwork.cli.options import TABLE, RowsFormat, command
from afterwork.cli.output import listing
from afterwork.model.durations import roughly
from afterwork.model.status import TaskStats


@command()
def tasks(
    app: App, last: Annotated[str, Option(help="How far back, up to 8d.")] = "1h", format: RowsFormat = TABLE
) -> None:
    shown = ("task", "completed", "failed", "per_minute", "failure_rate", "p50", "p95")
    columns = [field.name for field in fields(TaskStats)]
    row = _for_reading if format == "table" else asdict
    listing(format, app.monitor.tasks(last), columns, row=row, in_table=shown, empty=f"No attempt ended in {last}.")


@command()
def workers(app: App, format: RowsFormat = TABLE) -> None:
    shown = ("name", "state", "role", "queues", "running", "concurrency", "seen_at", "jobs_left")
    listing(format, app.monitor.workers(), (*shown, "started_at", "job_ids"), in_table=shown, empty="No workers.")


def _for_reading(stats: TaskStats) -> dict[str, Any]:
    durations = {"p50": stats.p50_seconds, "p95": stats.p95_seconds}
    rounded = {name: None if seconds is None else roughly(seconds) for name, seconds in durations.items()}
    return asdict(stats) | rounded | {"failure_rate": f"{stats.failure_rate:.1%}"}

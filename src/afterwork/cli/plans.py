"""`afterwork plans ...`, and the --plan of the commands that change many jobs."""

from typing import Any

from afterwork.app import App
from afterwork.cli.options import TABLE, By, Format, Limit, RowsFormat, command, group
from afterwork.cli.output import complain, fail, listing, progress, report, rows_to_read, text_of
from afterwork.model.plan import Plan
from afterwork.model.reports import is_incomplete

commands = group()


def preview(app: App, kind: str, format: str, **asked: Any) -> None:
    with progress("Previewing") as on_progress:
        plan = app.plans.preview(kind, on_progress=on_progress, **asked)
    _conclude(format, plan)


@command(commands, "list")
def list_(app: App, limit: Limit = None, format: RowsFormat = TABLE) -> None:
    """List the latest plans, also those of the dashboard and HTTP."""
    columns = ("id", "started_at", "kind", "state", "can_confirm", "by", "summary")
    listing(format, app.plans.list(limit=rows_to_read(format, limit)), columns, empty="No plans.", cut=limit is None)


@command(commands)
def show(app: App, plan_id: str, format: Format = TABLE) -> None:
    """Show a plan's preview, progress or result."""
    _show(format, plan := app.plans.get(plan_id))
    if plan.error:
        complain(plan.error)


@command(commands)
def confirm(app: App, plan_id: str, by: By = None, format: Format = TABLE) -> None:
    """Do exactly what a plan showed. Repeating this does nothing, and prints the result again."""
    with progress("Working") as on_progress:
        plan = app.plans.confirm(plan_id, by=by, on_progress=on_progress)
    _conclude(format, plan)


@command(commands)
def preview_again(app: App, plan_id: str, by: By = None, format: Format = TABLE) -> None:
    """Make a new plan for the same request, as for what a plan has left."""
    with progress("Previewing") as on_progress:
        plan = app.plans.preview_again(plan_id, by=by, on_progress=on_progress)
    _conclude(format, plan)


def _conclude(format: str, plan: Plan) -> None:
    _show(format, plan)
    if plan.error or is_incomplete(plan.result):
        fail(*filter(None, [plan.error]))


def _show(format: str, plan: Plan) -> None:
    lines = [plan.summary, *plan.left]
    lines += [f"{name.replace('_', ' ').capitalize()}: {text_of(value)}" for name, value in plan.options.items()]
    if plan.can_confirm:
        if plan.by_status:
            lines.append("By status: " + ", ".join(f"{n:,} {status}" for status, n in plan.by_status.items()))
        lines += [f"Among them: {text_of(plan.example_ids)}"] if plan.example_ids else []
        lines.append(f"To do exactly this, before {text_of(plan.confirm_until)} UTC: afterwork plans confirm {plan.id}")
    elif plan.can_preview_again:
        lines.append(f"For a new preview: afterwork plans preview-again {plan.id}")
    report(format, plan, *lines)

"""`make chaos`: producers, four workers and two archivers over three tiers, under faults, checked by a ledger."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from sqlalchemy import text

import actors
import ledger
import servers
import tasks
from faults import Faults
from stage import Stage
from support import other_session

FULL_SIZE = {"postgresql": (1_000_000, 200), "mysql": (200_000, 60), "sqlite": (200_000, 60)}


def run(plan, kind, jobs, faults):
    started = time.monotonic()

    def in_time():
        if time.monotonic() - started > plan.minutes * 60:
            raise SystemExit(f"The {kind} run is over its {plan.minutes} minutes.")
        return True

    with (
        servers.KINDS[kind](durable=True) as source,
        servers.Postgres(durable=True) as warm,
        tempfile.TemporaryDirectory(prefix="afterwork-chaos-") as folder,
    ):
        plan.url, plan.warm_url, plan.folder = source.new_database(), warm.new_database(), Path(folder)
        plan.rate, plan.began = jobs / (faults * plan.pause) / 2, time.time()
        with tasks.make_app(plan, plan.url) as app, other_session(app) as connection:
            app.migrate()
            app.archive.run_scheduled_pass()
            app.queues.limit(tasks.LIMITED, concurrency=tasks.LIMIT)
            connection.execute(text("CREATE TABLE orders (name VARCHAR(30))"))
            connection.commit()
        with Stage(plan, [actors.produce] * 2 + [actors.work] * 4 + [actors.archive] * 2) as stage:
            harmer = Faults(plan, stage, source, warm, in_time)
            stage.wait(3)
            stage.wait_for_passes(in_time)
            while (actors.acknowledged(plan) < jobs or harmer.counts.total() < faults) and in_time():
                stage.wait(plan.pause)
                harmer.strike()
            (plan.folder / "stop").touch()
            stage.settle_down()
            with tasks.make_app(plan, plan.url) as app:
                stage.wait_for_jobs(app, in_time)
                stage.wait_for_passes(in_time)
                stage.kill_all()
                errors = app.archive.run_scheduled_pass().errors
                app.clock.advance("1m")
                errors += app.archive.run_scheduled_pass().errors
                figures, broken = ledger.check(plan, app, stage.harms)
                broken += harmer.backups.broken
    seconds = round(time.monotonic() - started)
    print(
        json.dumps(
            {"database": kind, **figures, "faults": harmer.counts, "seconds": seconds, "broken": len(broken + errors)}
        )
    )
    for line in (broken + errors)[:10]:
        print(f"  BROKEN: {line}")
    sys.stdout.flush()
    return not broken and not errors


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("databases", nargs="*", default=list(FULL_SIZE))
    options.add_argument("--jobs", type=int, help="at least this many on each database")
    options.add_argument("--faults", type=int, help="at least this many on each database")
    options.add_argument("--pause", type=float, default=0.8, help="seconds between two faults")
    options.add_argument("--lease", type=float, default=2, help="seconds")
    options.add_argument("--minutes", type=float, default=20, help="the limit for each database")
    options.add_argument("--seed", type=int, default=1, help="of the choice of faults")
    options.add_argument("--only", nargs="+", help="the kinds of fault")
    options.add_argument("--without-fence", action="store_true", help="let stale workers write; the check must fail")
    plan = options.parse_args()
    held = [
        run(plan, kind, plan.jobs or FULL_SIZE[kind][0], plan.faults or FULL_SIZE[kind][1]) for kind in plan.databases
    ]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()

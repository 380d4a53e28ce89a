import argparse

import servers
from benchmarks import (
    archiving,
    limits,
    migrating,
    questions,
    queueing,
    scale,
    shapes,
    start_up,
    taking,
    waiting,
    web,
    wide,
)
from benchmarks.harness import Bench

SECTIONS = {
    "queueing": queueing.measure,
    "shapes": shapes.measure,
    "idle": queueing.measure_idle,
    "waiting": waiting.measure,
    "limits": limits.measure,
    "archiving": archiving.measure,
    "moves": archiving.measure_moves,
    "migrating": migrating.measure,
    "scale": scale.measure,
    "questions": questions.measure,
    "parquet": questions.measure_parquet,
    "taking": taking.measure,
    "start-up": start_up.measure,
    "web": web.measure,
    "wide": wide.measure,
}

options = argparse.ArgumentParser(description="Prints medians and ratios as Markdown tables.")
options.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
options.add_argument("--rounds", type=int, default=3)
options.add_argument("--scale", type=float, default=1, help="a factor for every number of jobs")
options.add_argument(
    "--databases", nargs="+", default=list(servers.KINDS), help="for the idle, limits, taking and wide sections"
)
options.add_argument("--jobs", nargs="+", type=int, help="for the wide section: these sizes, and no odd shapes")
options.add_argument(
    "--change-by",
    nargs="+",
    choices=wide.INTERFACES,
    default=wide.INTERFACES,
    help="for the wide section: each of these takes a run of its own, while reads go through all",
)
chosen = options.parse_args()
with Bench(chosen.rounds, chosen.scale, chosen.databases, chosen.jobs, chosen.change_by) as bench:
    for section in chosen.sections:
        SECTIONS[section](bench)

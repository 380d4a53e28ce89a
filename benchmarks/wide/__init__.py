"""Every feature on every database, through every interface, in shapes that nothing was tuned to."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import number
from benchmarks.wide import history, links
from benchmarks.wide.history import Shape
from benchmarks.wide.steps import INTERFACES, Site


def timed(bench, kind, story, size, readers, changer):
    """The milliseconds of each step and interface, and which of the steps have work for every job."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        site = Site(stack, folder, kind, lambda: stack.enter_context(bench.database(kind)), readers, changer)
        story(site, size)
        return site.times, site.linear


def by_interface(bench, kind, story, sizes):
    """A change can be made only once, so each interface needs a run of its own. The first has all the reads."""
    times = {size: {} for size in sizes}
    for size in sizes:
        for changer in bench.changers:
            found, linear = timed(bench, kind, story, size, () if times[size] else INTERFACES, changer)
            times[size] |= found
    print(f"\n{story.__doc__[:-1]}, on {kind}: milliseconds with {' / '.join(f'{size:,}' for size in sizes)} jobs\n")
    print(f"| | Work | {' | '.join(INTERFACES)} |\n|---|---|{'--:|' * len(INTERFACES)}")
    for step, for_each_job in linear.items():
        cells = [[times[size].get((step, interface)) for size in sizes] for interface in INTERFACES]
        shown = [" / ".join(map(number, cell)) if None not in cell else "" for cell in cells]
        print(f"| {step} | {'each job' if for_each_job else 'fixed'} | {' | '.join(shown)} |", flush=True)


def by_shape(bench, kind):
    million = bench.size(1_000_000)
    shapes = {
        f"{million:,} jobs of 50 B": Shape(million, payload_bytes=50),
        "200 jobs of 1 MB": Shape(200, payload_bytes=1_000_000),
        f"{million // 10:,} in 200 queues": Shape(million // 10, queues=200),
        f"{million // 100:,} beside {million:,} not due": Shape(million // 100, not_due=million),
    }
    columns = [timed(bench, kind, history.life, shape, ["Python"], "Python")[0] for shape in shapes.values()]
    print(f"\nOdd shapes, on {kind}: milliseconds\n\n| | {' | '.join(shapes)} |\n|---|{'--:|' * len(shapes)}")
    for step in columns[0]:
        print(f"| {step[0]} | {' | '.join(number(column[step]) for column in columns)} |", flush=True)


STORIES = (links.batches, links.keys, links.trouble, history.plain_life, history.deadlines, history.arrivals)


def measure(bench):
    logging.getLogger("afterwork").setLevel(logging.CRITICAL)
    for kind in bench.kinds:
        for story in STORIES:
            by_interface(bench, kind, story, bench.jobs or (100, bench.size(50_000)))
        if not bench.jobs:
            by_shape(bench, kind)

import os
import subprocess
import sys

import pytest

from afterwork import InvalidInput
from afterwork.schedules.cron import Cron


def ticks(expression):
    cron, found = Cron(expression, "Europe/Amsterdam"), [1_800_000_000 * 10**6]
    for _ in range(40):
        found.append(cron.next_after(found[-1]))
    return found


@pytest.mark.parametrize(
    ("spelling", "plain"),
    {
        "0 17 * * mon-sun": "0 17 * * *",
        "0 17 * * Sat-Sun": "0 17 * * 0,6",
        "0 17 * * 5-0": "0 17 * * 0,5,6",
        "0 17 * * 7-2": "0 17 * * 0,1,2",
        "0 17 * * fri-tue/2": "0 17 * * 0,2,5",
        "0 17 * * sun-sat": "0 17 * * *",
        "0 2 * * sunday": "0 2 * * 0",
        "0 2 * * tues,THURS": "0 2 * * 2,4",
        "0 2 * * friday#3": "0 2 * * 5#3",
        "0 2 * * friL": "0 2 * * 5L",
        "30 0, 6 ,12 * * *": "30 0,6,12 * * *",
        "0 22-2 * * *": "0 0,1,2,22,23 * * *",
        "0 0 1 January,july,sept *": "0 0 1 1,7,9 *",
        "0 0 L nov-feb *": "0 0 L 1,2,11,12 *",
        "0 0 12 ? * MON-FRI": "0 12 * * 1-5",
        "0 0 12 15 * ?": "0 12 15 * *",
        "0 12 ? * 1": "0 12 * * 1",
        " @Daily\n": "0 0 * * *",
    }.items(),
)
def test_other_crons_spellings_are_understood(spelling, plain):
    assert ticks(spelling) == ticks(plain)


@pytest.mark.parametrize(
    ("expression", "advice"),
    {
        "@reboot": "lifespan",
        "0 0 12 ? * 2": "name the weekday",
        "0 12 ? * MON *": "bad hour",
        "0 2 * * sundae": "bad day-of-week",
        "0 2 * * mon1": "bad day-of-week",
        "0 2 * * 9-1": "bad day-of-week",
        "0 2 * monday *": "bad month",
        "0 2, * * *": "5 fields",
        "": "cron",
    }.items(),
)
def test_what_cannot_be_understood_gets_advice(expression, advice):
    with pytest.raises(InvalidInput, match=advice):
        Cron(expression)


def test_a_host_needs_no_time_zone_files():
    program = "from afterwork.schedules.cron import Cron; print(Cron('@daily', 'Asia/Tokyo').next_after(0) // 10**6)"
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONTZPATH": ""})
    assert int(output) == 15 * 3600

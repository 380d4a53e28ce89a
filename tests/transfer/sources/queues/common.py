"""Each script here runs another queue with its own worker, on the database of its first argument.

It runs some jobs, prints "ready", and runs one `tick` job after another until its input is closed. Then it runs
one more, and prints how many there were.
"""

import select
import sys
import time
from urllib.parse import urlsplit

URL = sys.argv[1]


def ticks():
    print("ready", flush=True)
    number = 0
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        yield (number := number + 1)
    yield number + 1
    print(number + 1, flush=True)


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def start_django(*apps, **more):
    import django
    from django.conf import settings
    from django.core.management import call_command

    parts = urlsplit(URL)
    database = {"ENGINE": f"django.db.backends.{parts.scheme}", "NAME": parts.path[1:]}
    if parts.scheme == "sqlite":
        options = {"transaction_mode": "EXCLUSIVE", "timeout": 60}
        database |= {"ENGINE": "django.db.backends.sqlite3", "OPTIONS": options}
    else:
        database |= {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username}
    if parts.scheme == "mysql":
        import pymysql

        pymysql.install_as_MySQLdb()
    settings.configure(DATABASES={"default": database}, INSTALLED_APPS=apps, USE_TZ=True, **more)
    django.setup()
    call_command("migrate", verbosity=0)

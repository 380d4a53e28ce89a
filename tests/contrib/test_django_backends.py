"""Afterwork beside other entries of TASKS."""

import subprocess
import sys
from pathlib import Path

PROJECT = """
import sys, django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=["afterwork.contrib.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    TASKS={
        "missing": {"BACKEND": "does.not.exist"},
        "default": {"BACKEND": "backends.Subclass", "OPTIONS": {"modules": ["emails"]}},
    },
)
django.setup()
assert "backends" not in sys.modules
call_command("migrate", verbosity=0, skip_checks=True)
from afterwork.contrib.django import get_app
assert "emails.welcome" in get_app().tasks and get_app().jobs.count() == 0
"""
EMAILS = """
import django
if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

@task
def welcome(): ...
"""


def test_no_backend_is_imported_until_it_is_used():
    Path("backends.py").write_text("from afterwork.contrib.django import *\nclass Subclass(AfterworkBackend): ...")
    Path("emails.py").write_text(EMAILS)
    subprocess.run([sys.executable, "-c", PROJECT], check=True)

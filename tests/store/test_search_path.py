import psycopg
import pytest

from afterwork import ConfigError, NotMigrated
from support import count, sql

pytestmark = pytest.mark.parametrize("kind", ["postgresql"])
STAGING = "?options=-csearch_path%3Dstaging,public"


def task_of(app):
    return app.task(name="work")(lambda: None)


def test_the_first_schema_has_a_queue_of_its_own(app, url, make_app):
    staging = make_app(url + STAGING, migrate=False)
    task = task_of(staging)
    with pytest.raises(ConfigError, match="schema staging, which is missing"):
        task.enqueue()
    sql(app, "CREATE SCHEMA staging")
    with psycopg.connect(url + STAGING) as connection, pytest.raises(NotMigrated):
        task.using(connection=connection).enqueue()
    with pytest.raises(NotMigrated):
        task.enqueue()
    staging.migrate()
    task.enqueue()
    assert (count(staging, "jobs"), count(app, "jobs")) == (1, 0)
    indexes = "SELECT indexname FROM pg_indexes WHERE schemaname = :schema ORDER BY 1"
    assert sql(app, indexes, schema="staging") == sql(app, indexes, schema="public")


def test_a_caller_in_a_tenants_schema_reaches_the_shared_queue(app, url, make_app):
    sql(app, "CREATE SCHEMA staging")
    with psycopg.connect(url + STAGING) as connection:
        task_of(make_app(url, migrate=False)).using(connection=connection).enqueue()
    assert count(app, "jobs") == 1

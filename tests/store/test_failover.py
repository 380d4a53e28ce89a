"""The old primary stays up and keeps its connections, but refuses writes."""

import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

import servers
from afterwork import DatabaseUnavailable
from conftest import missing
from support import add_finished, folder_url, passes, running_worker, sql, tiers_to, wait_until


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(server):
            try:
                return stack.enter_context(server)
            except servers.ServerMissing as error:
                missing(error)

        yield started


def fill_the_pool(app):
    for connection in [app.context.db.engine.connect() for _ in range(5)]:
        connection.close()


def test_postgresql_connections_follow_the_primary(start, make_app):
    old = start(servers.Postgres())
    new = start(servers.Standby(old))
    url = new.url_of_both(old.new_database())
    producer, reader, worker = make_app(url), make_app(url.partition("?")[0]), make_app(url)
    task, _ = (app.task(name="work")(lambda: None) for app in (producer, worker))
    sessions = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'afterwork'"
    with running_worker(worker):
        fill_the_pool(producer), fill_the_pool(reader)
        old.demote()
        new.promote()
        jobs = [task.enqueue() for _ in range(5)]
        wait_until(lambda: sql(reader, "SHOW port") == [(str(new.port),)])
        wait_until(lambda: all(reader.jobs.get(job.id).status == "completed" for job in jobs))
        wait_until(lambda: old.sql(sessions) == [(0,)])


def test_postgresql_keeps_its_tiers_through_a_failover_and_a_clone_gets_none(start, make_app):
    old, settings = start(servers.Postgres()), tiers_to(folder_url())
    new = start(servers.Standby(old))
    app = make_app(new.url_of_both(url := old.new_database()), settings=settings)
    add_finished(app, 2)
    passes(app)
    old.stop()
    new.promote()
    old.options.append("--synchronous_commit=local")
    old.start()  # it has the same cluster, database and ledger
    add_finished(clone := make_app(url, migrate=False, settings=settings))
    assert "--as-copy" in clone.archive.run_scheduled_pass().errors[0]
    old.stop()
    app.context.db.engine.dispose()  # a connection that was used a moment ago is not tested first
    add_finished(app, 3)
    assert passes(app).jobs_moved == 3 and app.archive.verify().jobs == 5


def test_a_write_is_refused_while_there_is_no_primary(start, make_app):
    server = start(servers.Postgres())
    app = make_app(server.new_database())
    server.demote()
    wait_until(lambda: sql(app, "SHOW transaction_read_only") == [("on",)])
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        app.task(name="work")(lambda: None).enqueue()


def test_postgresql_listener_moves_though_nothing_is_written(start, make_app):
    old = start(servers.Postgres())
    new = start(servers.Standby(old))
    db = make_app(new.url_of_both(old.new_database())).context.db
    woken, stop = threading.Event(), threading.Event()

    def listen():
        while not stop.is_set():
            with suppress(DatabaseUnavailable):
                db.watch(woken.set, stop)

    listeners = "SELECT COUNT(*) FROM pg_stat_activity WHERE query = 'SHOW transaction_read_only'"
    thread = threading.Thread(target=listen)
    thread.start()
    try:
        assert woken.wait(30)
        old.demote()
        new.promote()
        wait_until(lambda: (old.sql(listeners), new.sql(listeners)) == ([(0,)], [(1,)]))
    finally:
        stop.set()
        thread.join()


@contextmanager
def moving_address(port):
    """Like a name in DNS: a change of its `target` affects only new connections."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", address.target)) as server:
                threading.Thread(target=copy, args=(self.request, server), daemon=True).start()
                copy(server, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as address:
        address.target, address.daemon_threads = port, True
        threading.Thread(target=address.serve_forever, daemon=True).start()
        yield address
        address.shutdown()


def test_mysql_connections_leave_a_read_only_server(start, server_of, new_database, make_app):
    old, new, url = start(servers.MySQL()), server_of("mysql"), new_database("mysql")
    name = url.rpartition("/")[2]
    old.sql(f"CREATE DATABASE {name}")
    for server in (old, new):  # root may write to a read-only server
        server.sql("CREATE USER IF NOT EXISTS mover@localhost")
        server.sql(f"GRANT ALL ON {name}.* TO mover@localhost")
    make_app(old.url(name))
    reader = make_app(url)
    with moving_address(old.port) as address:
        moving = f"mysql://mover@127.0.0.1:{address.server_address[1]}/{name}"
        producer, worker = make_app(moving), make_app(moving)
        task, _ = (app.task(name="work")(lambda: None) for app in (producer, worker))
        with running_worker(worker):
            fill_the_pool(producer)
            old.sql("SET GLOBAL read_only = ON")
            address.target = new.port
            jobs = [task.enqueue() for _ in range(5)]
            wait_until(lambda: all(reader.jobs.get(job.id).status == "completed" for job in jobs))

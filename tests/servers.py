"""Throwaway database servers on loopback, for the tests, the benchmarks and the chaos run."""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# Neither server runs as root, so root runs them as the accounts that their packages made.
AS_ROOT = os.geteuid() == 0


class ServerMissing(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def memory_folder():
    """Where files cost no waiting for a disk, if there is such a place and it has room."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 << 30 else None


def scratch_folder(durable):
    return Path(tempfile.mkdtemp(prefix="afterwork-server-", dir=None if durable else memory_folder()))


def find_program(*names, patterns=()):
    folders = [folder for pattern in patterns for folder in sorted(glob.glob(pattern), reverse=True)]
    for folder, name in itertools.product([*os.get_exec_path(), "/usr/sbin", *folders], names):
        if found := shutil.which(name, path=folder):
            return found
    raise ServerMissing(f"{names[0]} is not installed")


class Server:
    account = None
    stop_signal = signal.SIGTERM

    def __init__(self, durable=False, options=()):
        self.durable = durable
        self.options = list(options)  # more arguments for the server's command
        self.port = free_port()
        self.process = None
        self._numbers = itertools.count()

    def __enter__(self):
        self.folder = scratch_folder(self.durable)
        try:
            if AS_ROOT:
                self.find_programs()
                shutil.chown(self.folder, self.account)
            self.initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command):
        with open(self.folder / "log", "ab") as log:
            user = self.account if AS_ROOT else None
            arguments = [str(part) for part in command]
            return subprocess.Popen(
                arguments, stdout=log, stderr=log, cwd=self.folder, user=user, start_new_session=True
            )

    def run_to_end(self, *command):
        if self.run(*command).wait():
            raise RuntimeError(self.log())

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-3000:]

    def start(self):
        self.process = self.run(*self.command())
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.sql("SELECT 1")
            except Exception:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(self.log()) from None
                time.sleep(0.05)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def crash(self):
        self.process.kill()
        self.process.wait()

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.sql(f"DROP DATABASE IF EXISTS {url.rpartition('/')[2]}{self.drop_option}")


class Postgres(Server):
    account = "postgres"
    stop_signal = signal.SIGINT
    drop_option = " WITH (FORCE)"

    def find_programs(self):
        return Path(find_program("initdb", patterns=["/usr/lib/postgresql/*/bin"])).resolve().parent

    def initialise(self):
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        self.run_to_end(self.find_programs() / "initdb", "-D", "data", *options)

    def command(self):
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "max_connections": 300}
        settings |= {} if self.durable else {"fsync": "off", "full_page_writes": "off"}
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [self.find_programs() / "postgres", "-D", "data", "-p", self.port, *options, *self.options]

    def crash(self):
        # Every backend quits with no checkpoint, so the next start is a crash recovery.
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def reconfigure(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        while self.sql(f"SHOW {name}") != [(value,)]:
            time.sleep(0.02)

    def demote(self):
        """Refuses writes from now on but keeps its connections, as a fenced primary does."""
        self.reconfigure("default_transaction_read_only", "on")

    def url(self, name):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def sql(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


class Standby(Postgres):
    """A streaming copy of a running server, which then confirms no commit that the copy lacks."""

    def __init__(self, primary):
        super().__init__(primary.durable)
        self.primary = primary

    def __enter__(self):
        super().__enter__()
        self._wait_for_commits_at("*")
        while self.primary.sql("SELECT sync_state FROM pg_stat_replication") != [("sync",)]:
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        if self.primary.process.poll() is None:
            self._wait_for_commits_at("")
        super().__exit__()

    def initialise(self):
        source = ["-h", "127.0.0.1", "-p", self.primary.port, "-U", "postgres"]
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self.run_to_end(self.find_programs() / "pg_basebackup", "-D", "data", *source, *options)

    def promote(self):
        """Call it once the primary has crashed, stopped or been demoted."""
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def url_of_both(self, url):
        """Turns a URL of the primary into one that finds whichever of the two takes writes."""
        hosts = f"127.0.0.1:{self.primary.port},127.0.0.1:{self.port}"
        return f"postgresql://postgres@{hosts}/{url.rpartition('/')[2]}?target_session_attrs=read-write"

    def _wait_for_commits_at(self, names):
        self.primary.reconfigure("synchronous_standby_names", names)


class MySQL(Server):
    account = "mysql"
    drop_option = ""

    def find_programs(self):
        return find_program("mariadbd", "mysqld")

    def initialise(self):
        common = ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]
        if "mariadb" in os.path.realpath(self.find_programs()):
            options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            self.run_to_end(find_program("mariadb-install-db"), *common, *options)
        else:
            self.run_to_end(self.find_programs(), *common, "--initialize-insecure")

    def command(self):
        places = [f"--datadir={self.folder}/data", f"--socket={self.folder}/socket", f"--tmpdir={self.folder}"]
        quick = [] if self.durable else ["--innodb-flush-log-at-trx-commit=2"]
        network = ["--bind-address=127.0.0.1", f"--port={self.port}", "--max-connections=300"]
        return [self.find_programs(), "--no-defaults", *places, *network, *quick, *self.options]

    def url(self, name):
        return f"mysql://root@127.0.0.1:{self.port}/{name}"

    def sql(self, statement, database=None):
        import pymysql

        with pymysql.connect(
            host="127.0.0.1", port=self.port, user="root", database=database, autocommit=True
        ) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            return list(cursor.fetchall())


class PgBouncer(Server):
    """In transaction mode, and otherwise with its default settings."""

    account = "postgres"

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def find_programs(self):
        return find_program("pgbouncer")

    def initialise(self):
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
        )

    def command(self):
        return [self.find_programs(), "pgbouncer.ini"]

    url = Postgres.url
    sql = Postgres.sql


class SQLiteFiles:
    """The same interface, for the database that needs no server."""

    def __init__(self, durable=False):
        self.durable = durable
        self._numbers = itertools.count()

    def __enter__(self):
        self.folder = scratch_folder(self.durable)
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.folder, ignore_errors=True)

    def new_database(self):
        return f"sqlite:///{self.folder}/test_{next(self._numbers)}.db"

    def drop_database(self, url):
        for path in glob.glob(url.removeprefix("sqlite:///") + "*"):
            os.remove(path)


KINDS = {"sqlite": SQLiteFiles, "postgresql": Postgres, "mysql": MySQL}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

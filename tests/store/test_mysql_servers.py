"""MySQL's options and settings, against a server that has TLS, a binary log and time zones."""

import subprocess
import sys
from pathlib import Path

import pymysql
import pytest
from certificates import issue

import servers
from afterwork import App, ConfigError, DatabaseUnavailable
from afterwork.store.dialects import mysql_options
from conftest import missing
from support import sql


class UnusualMySQL(servers.MySQL):
    def initialise(self):
        super().initialise()
        authority = issue(self.folder, "ca")
        issue(self.folder, "server", authority)
        issue(self.folder, "client", authority, b"hunter2")
        issue(self.folder, "stranger")
        (self.folder / "my.cnf").write_text(f'[client]\nssl-mode=VERIFY_CA\nssl-ca="{self.folder}/stranger.pem"\n')
        files = {"ca": "ca.pem", "cert": "server.pem", "key": "server.key"}
        self.options += [f"--ssl-{name}={self.folder / file}" for name, file in files.items()]

    def command(self):
        return ["env", "TZ=JST-9", *super().command(), "--log-bin=log", "--server-id=1"]


@pytest.fixture(scope="module")
def server():
    try:
        with UnusualMySQL() as running:
            running.sql("CREATE DATABASE shop")
            yield running
    except servers.ServerMissing as error:
        missing(error)


def uses_tls(url):
    with App(url) as app:
        return bool(sql(app, "SHOW STATUS LIKE 'Ssl_cipher'", checked=False)[0][1])


# The certificate is for 127.0.0.1, so localhost is the right server under a wrong name.
@pytest.mark.parametrize(
    ("host", "options", "expected"),
    [
        ("127.0.0.1", "", True),
        ("127.0.0.1", "ssl_disabled=false", True),
        ("127.0.0.1", "ssl_disabled=true", False),
        ("127.0.0.1", "ssl_mode=disabled&ssl_ca=~/ca.pem", False),
        ("127.0.0.1", "ssl=true&charset=utf8&connect_timeout=2.5&local_infile=0", True),
        ("localhost", "ssl-mode=REQUIRED", True),
        ("127.0.0.1", "ssl_ca=~/ca.pem", True),
        ("localhost", "ssl_ca=~/ca.pem", "mismatch"),
        ("localhost", "ssl_ca=~/ca.pem&ssl_check_hostname=false", True),
        ("localhost", "ssl_ca=~/ca.pem&ssl_verify_cert=true", True),
        ("localhost", "ssl_ca=~/ca.pem&ssl_verify_cert=true&ssl_verify_identity=false", True),
        ("localhost", "ssl_ca=~/ca.pem&ssl_verify_identity=true", "mismatch"),
        ("localhost", "ssl_ca=~/ca.pem&ssl_mode=VERIFY_CA", True),
        ("localhost", "ssl_ca=~/ca.pem&ssl_mode=VERIFY_IDENTITY", "mismatch"),
        ("127.0.0.1", "ssl_ca=~/ca.pem&ssl_mode=VERIFY_IDENTITY", True),
        ("127.0.0.1", "ssl_ca=~/stranger.pem&ssl_verify_cert=true", "verify failed"),
        ("127.0.0.1", "ssl_ca=~/stranger.pem&ssl_mode=REQUIRED", "verify failed"),
        ("127.0.0.1", "ssl_ca=~/stranger.pem&ssl_verify_cert=false", True),
        ("127.0.0.1", "ssl_verify_identity=true", "verify failed"),
        ("127.0.0.1", "read_default_file=~/my.cnf&ssl=true", "verify failed"),
        ("localhost", "read_default_file=~/my.cnf&ssl_ca=~/ca.pem", True),
    ],
)
def test_each_tls_option_does_what_it_says(server, host, options, expected):
    url = f"mysql://root@{host}:{server.port}/shop?{options.replace('~', str(server.folder))}"
    if isinstance(expected, bool):
        assert uses_tls(url) is expected
    else:
        with pytest.raises(DatabaseUnavailable, match=expected):
            uses_tls(url)


@pytest.mark.parametrize("options", ["ssl=true", "ssl_mode=REQUIRED", "ssl_verify_cert=true"])
def test_tls_that_is_asked_for_is_never_dropped(new_database, server_of, options):
    url = new_database("mysql")
    if uses_tls(url):
        pytest.skip("this server makes its own certificate")
    with pytest.raises(DatabaseUnavailable, match="SSL is required"):
        uses_tls(f"{url}?{options}")


def test_a_client_certificate_and_a_password_beyond_latin_1(server):
    server.sql("CREATE USER ada@localhost IDENTIFIED BY 'é€' REQUIRE X509")
    server.sql("GRANT ALL ON shop.* TO ada@localhost")
    url = f"mysql://ada:é€@127.0.0.1:{server.port}/shop?ssl_ca={server.folder}/ca.pem"
    with pytest.raises(DatabaseUnavailable, match="Access denied"):
        uses_tls(url)
    url += f"&ssl_cert={server.folder}/client.pem&ssl_key={server.folder}/client.key"
    assert uses_tls(f"{url}&ssl_key_password=hunter2")
    with pytest.raises(ConfigError, match=r"client\.key.*ssl_key_password") as refusal:
        uses_tls(f"{url}&ssl_key_password=hunter3")
    assert "hunter3" not in str(refusal.value)


def test_djangos_tls_options_reach_the_server(server):
    Path("project.py").write_text(f"""
import pymysql
pymysql.install_as_MySQLdb()
from django.conf import settings
settings.configure()
from django.db.utils import ConnectionHandler
from afterwork.contrib.django.databases import url_of

ca = "{server.folder}/ca.pem"
for options in [
    {{"ssl_mode": "DISABLED"}},
    {{"ssl_mode": "REQUIRED"}},
    {{"ssl_mode": "VERIFY_CA", "ssl": {{"ca": ca}}}},
    {{"ssl_ca": ca, "ssl_verify_cert": True, "ssl_disabled": False}},
    {{"ssl_mode": "VERIFY_IDENTITY", "ssl": {{"ca": ca}}}},
]:
    entry = dict(ENGINE="django.db.backends.mysql", NAME="shop", USER="root", HOST="localhost", PORT={server.port})
    print(url_of(ConnectionHandler({{"default": entry | {{"OPTIONS": options}}}})["default"]))
""")
    *urls, misnamed = subprocess.check_output([sys.executable, "project.py"], text=True).split()
    assert [uses_tls(url) for url in urls] == [False, True, True, True]
    with pytest.raises(DatabaseUnavailable, match="mismatch"):
        uses_tls(misnamed)


@pytest.mark.parametrize("zone", ["SYSTEM", "%2B13:00", "-05:00"])
def test_a_new_transaction_is_young_in_every_zone(server, make_app, zone):
    db = make_app(f"{server.url('shop')}?init_command=SET time_zone='{zone}'").context.db
    with pymysql.connect(host="127.0.0.1", port=server.port, user="root") as other:
        other.query("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        _, age = db.read(db.dialect.oldest_transaction)
    assert 0 <= age < 600


def test_statement_logging_is_named_at_the_start(server, make_app):
    server.sql("SET GLOBAL binlog_format = STATEMENT")
    try:
        with pytest.raises(ConfigError, match="ROW or MIXED"):
            make_app(server.url("shop"))
    finally:
        server.sql("SET GLOBAL binlog_format = MIXED")
    app = make_app(server.url("shop"))
    assert app.jobs.get(app.task(name="nothing")(lambda: None).enqueue().id).status == "pending"


def test_no_authorities_are_read_where_no_certificate_is_checked(make_app, new_database, monkeypatch):
    url = new_database("mysql")
    with monkeypatch.context() as patch:
        patch.setattr("ssl.SSLContext.load_default_certs", lambda *_: pytest.fail("They were read."))
        assert make_app(url).jobs.count() == 0


def test_a_driver_whose_private_method_has_changed_is_called_as_it_asks(monkeypatch):
    monkeypatch.setattr(pymysql.Connection, "_create_ssl_ctx", lambda _, options, *, strict=False: (options, strict))
    connection = mysql_options.connect({"defer_connect": True})
    assert connection._create_ssl_ctx({}, strict=True) == ({}, True)
    assert type(mysql_options.connect({"defer_connect": True, "ssl": connection.ctx})) is pymysql.Connection

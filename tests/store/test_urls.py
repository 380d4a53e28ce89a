import pytest

from afterwork import App, ConfigError
from afterwork.store.urls import describe, parse_url, write_url


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("postgres://u:hunter2@a:1,b:2/x", "postgresql://u@a:1,b:2/x"),
        ("postgresql://u:hunter2@a,[::1]:2/x", "postgresql://u@a,[::1]:2/x"),
        ("postgresql://u@/x?host=a,b&port=1,2&password=hunter2", "postgresql://u@a:1,b:2/x"),
        ("postgresql://u@/x?host=a,b&port=7&sslpassword=hunter2", "postgresql://u@a:7,b:7/x"),
        ("postgresql+asyncpg://u@/x?host=a:1&host=b:2", "postgresql://u@a:1,b:2/x"),
        ("postgresql://u:hunter2/?#@%2Frun%2Fpg/x", "postgresql://u@%2Frun%2Fpg/x"),
        ("postgresql:///x?host=::1", "postgresql://[::1]/x"),
        ("postgresql://me%40corp:hunter2@h", "postgresql://me%40corp@h"),
        ("mariadb://u:hunter2@[::1]:3307/x?ssl_key_password=hunter2", "mysql://u@[::1]:3307/x"),
        ("sqlite:////srv/a%20b.db?timeout=5", "sqlite:////srv/a b.db"),
    ],
)
def test_a_label_names_every_host_and_no_secret(text, label):
    assert describe(parse_url(text)) == label


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("postgresql://h:5432/x?password=a@hunter2", "%40"),
        ("postgresql://h:5432/x?user=me@corp&password=hunter2", "%40"),
        ("postgresql://h?password=a@hunter2", "%40"),
        ("postgresql://h/x&password=hunter2", "must follow a '?'"),
        ("postgresql://u:hunter2/x", "malformed"),
        ("postgresql://a:1,b:99999/x", "malformed"),
        ("postgresql:///x?host=a,b&port=1,2,3", "one for each host"),
        ("postgresql://h/x?sslmod=require", "did you mean 'sslmode'"),
        ("postgresql://h/x?sslmode=require&sslmode=disable", "'sslmode' twice"),
        ("mysql://a,b/x", "one host"),
        ("mysql://h/x?local_infile=maybe", "local_infile needs true or false"),
        ("mysql://h/x?ssl_verify_cert", "ssl_verify_cert needs true or false"),
        ("mysql://h/x?ssl_ca=", "ssl_ca needs a value"),
        ("mysql://h/x?connect_timeout=soon", "seconds"),
        ("mysql://h/x?read_timeout=0", "seconds"),
        ("mysql://h/x?ssl_mode=strict", "VERIFY_IDENTITY"),
        ("mysql://h/x?ssl_disabled=true&ssl_verify_cert=true", "both turn TLS off and ask for it"),
        ("mysql://h/x?cursorclass=Dict", "Unknown MySQL URL option"),
        ("sqlite:///x.db?mode=ro", "'mode'"),
    ],
)
def test_a_url_that_cannot_do_what_it_says_is_refused(text, cause):
    with pytest.raises(ConfigError) as refusal:
        App(text)
    assert cause in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_a_written_url_reads_back():
    odd = "a:/@?&=%41 é#"
    url = parse_url(write_url("postgresql", odd, {"host": "h", "port": 1, "options": odd}, odd, odd))
    assert [url.database, url.username, url.password, url.query["options"]] == [odd] * 4
    assert (url.host, url.port) == ("h", 1)

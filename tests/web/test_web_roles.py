"""What readers and auditors may see and do, and where a login holds."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import closing, contextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient
from web_support import ADMIN, READER, actions_on, bearer, client_for, confirm, csrf_of, log_in, site_for

from afterwork.model.keyring import new_key
from afterwork.web import create_app
from store.certificates import issue
from support import AT_ONCE, add_finished, wait_until

AUDITOR = "auditor-secret-0123456789"


@pytest.fixture
def secretive(make_app):
    app = make_app("sqlite:///queue.db", keys=new_key("k"))
    app.task(name="pay", encrypt=True)(lambda iban: None).enqueue("hush")
    app.run_worker(drain=True)
    return app


def test_only_an_admin_sees_what_a_hold_looks_for(secretive):
    secretive.holds.add(reason="Dispute", where={"iban": "hush"}, error_contains="hush")
    for path in ("/holds", "/api/holds"):
        hidden = client_for(secretive, READER).get(path).text
        assert "hush" in client_for(secretive).get(path).text and "iban" in hidden and "hush" not in hidden


def test_only_an_admin_sees_a_plans_values_and_its_encrypted_examples(secretive):
    secretive.task(name="fail", encrypt=True, max_attempts=1)(lambda iban: int(iban)).enqueue("hush")
    secretive.run_worker(drain=True)
    plan = secretive.plans.preview("retry", where={"iban": "hush"})
    admin, reader = client_for(secretive), client_for(secretive, READER)
    for path in (f"/operations/{plan.id}", f"/api/operations/{plan.id}", "/api/operations"):
        hidden = reader.get(path).text
        assert "hush" in admin.get(path).text and "iban" in hidden and "hush" not in hidden


def test_an_export_says_what_stays_encrypted_and_is_journalled(secretive):
    admin = client_for(secretive)
    page = admin.get("/jobs").text
    assert "Encrypted jobs stay encrypted" in page and 'name="plain_text"' in page
    sealed = admin.post("/jobs/export?where=iban%3Dhush")
    assert "hush" not in sealed.text and sealed.headers["Afterwork-Encrypted-Jobs"] == "1"
    plain = admin.post("/jobs/export", data={"plain_text": "yes"})
    assert json.loads(plain.text)["payload"] == {"iban": "hush"} and plain.headers["Afterwork-Encrypted-Jobs"] == "0"
    assert [(entry.by, entry.jobs, entry.details) for entry in secretive.archive.history(action="export")] == [
        ("web-admin", 1, {"filter": {}, "plain_text": True}),
        ("web-admin", 1, {"filter": {"where": ["iban"]}}),
    ]
    assert secretive.archive.verify().ok


def test_an_auditor_exports_and_verifies_and_changes_nothing(secretive):
    auditor = TestClient(site_for(secretive, audit_token=AUDITOR), headers=bearer(AUDITOR))
    allowed = {
        template
        for template, methods in auditor.app.openapi()["paths"].items()
        for method in methods.keys() - {"get"}
        if auditor.request(method, template).status_code != 403
    }
    assert allowed == {"/api/jobs/export", "/api/archive/checkpoint", "/api/archive/verify"}
    page = auditor.get("/jobs?task=pay")
    assert actions_on(page, "task=pay").count("/jobs/export?task=pay") == 1 and not actions_on(page, "/operations")
    assert json.loads(auditor.post("/jobs/export?task=pay").text)["task"] == "pay"
    assert secretive.archive.history()[0].by == "web-auditor"
    for asked in ({"plain_text": True}, {"filter": {"where": {"iban": "hush"}}}):
        assert auditor.post("/api/jobs/export", json=asked).status_code == 403
    # Having no keys would stop it too, but only after the journal had said that the auditor read plain text.
    assert [entry.details for entry in secretive.archive.history(action="export")] == [{"filter": {"task": "pay"}}]
    assert client_for(secretive, READER).post("/jobs/export").status_code == 403


@pytest.mark.parametrize("second", ["http://host:8081", "http://host:8080/other"])
def test_two_dashboards_on_one_host_keep_their_own_logins(sqlite_app, second):
    other = create_app(sqlite_app, token=AUDITOR)
    by_path = FastAPI()
    by_path.mount("/other", other)
    by_path.mount("/", site_for(sqlite_app))

    async def by_port(scope, receive, send):
        await (other if scope["server"][1] == 8081 else by_path)(scope, receive, send)

    browser, first = TestClient(by_port), "http://host:8080"
    log_in(browser, ADMIN, first)
    csrf = log_in(browser, AUDITOR, second)
    assert [browser.get(f"{site}/api/jobs").status_code for site in (first, second)] == [200, 200]
    browser.post(f"{second}/logout", data={"csrf": csrf})
    assert [browser.get(f"{site}/api/jobs").status_code for site in (first, second)] == [200, 401]


@contextmanager
def behind_tls(site, folder):
    """Serves the site over plain HTTP, behind a proxy that ends TLS and sets the headers that nginx would."""
    issue(folder, "proxy", issue(folder, "ca"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(folder / "proxy.pem", folder / "proxy.key")
    inner, outer = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    # As for a proxy on another machine, whose headers uvicorn does not believe.
    server = uvicorn.Server(uvicorn.Config(site, proxy_headers=False, log_config=None, ws="none"))

    async def copy(source, sink):
        with closing(sink):
            while data := await source.read(1 << 16):
                sink.write(data)

    async def relay(from_client, to_client):
        head = await from_client.readuntil(b"\r\n\r\n")
        from_server, to_server = await asyncio.open_connection(*inner.getsockname())
        forwarded = b"Host: upstream\r\nX-Forwarded-Proto: https\r\nX-Forwarded-Host: "
        to_server.write(head.replace(b"Host: ", forwarded, 1))
        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client), return_exceptions=True)

    async def serve():
        async with await asyncio.start_server(relay, sock=outer, ssl=tls):
            await server.serve([inner])

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    trusted, address = (
        ssl.create_default_context(cafile=folder / "ca.pem"),
        f"https://127.0.0.1:{outer.getsockname()[1]}",
    )
    trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
    options = {"headers": {"Connection": "close"}, "follow_redirects": True, "trust_env": False, "timeout": 60}
    try:
        with httpx.Client(base_url=address, verify=trusted, **options) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def test_behind_a_proxy_that_ends_tls(app, tmp_path):
    add_finished(app, 2, status="dead")
    add_finished(app, 60, queue="old")
    app.archive.run(policy=AT_ONCE)
    with behind_tls(site_for(app), tmp_path) as client:
        form = client.get("/jobs")
        page = client.post("/login", data={"csrf": csrf_of(form), "token": ADMIN, "next": "/jobs"})
        assert all(cookie.secure for cookie in client.cookies.jar) and "http://" not in page.text
        assert 'rel="next"' in page.text
        csrf = {"csrf": csrf_of(page)}

        def showing(page, text):
            return wait_until(lambda: text in (fresh := client.get(page.url)).text and fresh)

        for asked, fields, said in (
            ("retry/preview?queue=default", {}, "2 jobs retried"),
            ("cancel/preview?queue=default", {}, "2 jobs cancelled"),
            ("erase/preview?queue=default", {}, "2 jobs erased"),
            ("purge/preview", {"older_than": "0s"}, "60 jobs purged"),
        ):
            shown = showing(client.post(f"/operations/{asked}", data=csrf | fields), "/confirm")
            assert showing(confirm(client, shown, **csrf), said).url.scheme == "https"
    assert app.jobs.count() == 0

import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from web_support import ADMIN, READER, add_echo, bearer, client_for, csrf_of, log_in, site_for

from afterwork import ConfigError
from afterwork.model.keyring import new_key
from afterwork.web import User, create_app
from support import AT_ONCE, add_finished

PAGES = ["/", "/jobs", "/failures", "/queues", "/schedules", "/archive", "/holds", "/journal", "/logs", "/jobs/new"]


def test_every_endpoint_needs_a_credential_and_every_change_an_admin(sqlite_app):
    client = client_for(sqlite_app, None)
    paths = client.app.openapi()["paths"] | {"/openapi.json": ["get"]}
    assert len(paths) > 25
    for template, methods in paths.items():
        path = re.sub(r"\{\w+\}", "x", template)
        for method in methods:
            for headers in ({}, bearer("wrong"), bearer(""), {"Authorization": f"Basic {ADMIN}"}):
                assert client.request(method, path, headers=headers).status_code == 401, (method, path)
            refused = client.request(method, path, headers=bearer(READER)).status_code in (401, 403)
            assert refused == (method != "get"), (method, path)
    assert client.get(f"/api/jobs?token={ADMIN}").status_code == 401
    assert {client.get(page).url.path for page in PAGES} == {"/login"}


def test_a_session_needs_the_csrf_token(sqlite_app):
    client = client_for(sqlite_app, None)
    csrf = log_in(client)
    for sent in ({}, {"X-CSRF-Token": "wrong"}, {"X-CSRF-Token": csrf, "Sec-Fetch-Site": "same-site"}):
        assert client.post("/api/queues/mail/pause", headers=sent).status_code == 403
    assert client.post("/queues/pause", data={"queue": "mail"}).status_code == 403
    assert sqlite_app.queues.list() == []
    assert client.post("/api/queues/mail/pause", headers={"X-CSRF-Token": csrf}).json()["paused"]
    assert "Resumed mail" in client.post("/queues/resume", data={"queue": "mail", "csrf": csrf}).text
    client.post("/logout", data={"csrf": csrf})
    assert client.get("/api/jobs").status_code == 401


def test_the_login_form_returns_to_the_page_that_was_asked_for(sqlite_app):
    client = client_for(sqlite_app, None)
    form = client.get("/jobs?queue=mail")
    fields = {"csrf": csrf_of(form), "next": form.url.params["next"]}
    assert client.post("/login", data=fields | {"token": "wrong"}).status_code == 401
    reply = client.post("/login", data=fields | {"token": READER})
    assert reply.url.raw_path == b"/jobs?queue=mail"
    cookie = reply.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and READER not in cookie
    assert client.post("/queues/pause", data={"queue": "mail", "csrf": fields["csrf"]}).status_code == 403
    for elsewhere in ("//example.invalid", "/\\example.invalid", "https://example.invalid", "/\t/example.invalid"):
        reply = client.get("/login", params={"token": READER, "next": elsewhere}, follow_redirects=False)
        assert re.match(r"/[\w%]", reply.headers["location"])


def test_a_session_ends_with_time_or_a_new_token_and_cannot_be_extended(sqlite_app):
    client = client_for(sqlite_app, None)
    log_in(client)
    session = client.cookies["afterwork_session"]

    def status(site, session):
        return TestClient(site, cookies={"afterwork_session": session}).get("/api/jobs").status_code

    assert status(site_for(sqlite_app), session) == 200
    assert status(site_for(sqlite_app), "9" + session) == status(site_for(sqlite_app), "x.y") == 401
    assert status(create_app(sqlite_app, token="another" * 3), session) == 401
    sqlite_app.clock.advance("13h")
    assert status(site_for(sqlite_app), session) == 401


@pytest.mark.parametrize("archived", [False, True])
def test_a_reader_never_sees_or_searches_decrypted_data(make_app, new_database, archived):
    app = make_app(new_database("sqlite"), keys=new_key("k"))

    @app.task(name="leak", encrypt=True, max_attempts=1)
    async def leak(value: str) -> None:
        raise ValueError(value)

    job = leak.enqueue("hush")
    app.run_worker(drain=True)
    app.schedules.create(leak, "0 2 * * *", name="nightly", payload={"value": "hush"})
    if archived:
        app.schedules.cancel("nightly")
        app.archive.run(policy=AT_ONCE)
    admin, reader = client_for(app), client_for(app, READER)
    schedules = f"/schedules?status={'terminated' if archived else 'active'}"
    for path in (
        *(f"/api/jobs/{job.id}", "/api/jobs/groups", "/api/schedules", "/api/schedules/nightly"),
        *(f"/jobs/{job.id}", "/jobs", "/failures", schedules),
    ):
        hidden = reader.get(path)
        assert "hush" in admin.get(path).text, path
        assert hidden.status_code == 200 and "hush" not in hidden.text, path
    for query in ("where=value%3Dhush", "error_contains=hush"):
        assert len(admin.get(f"/api/jobs?{query}").json()["items"]) == 1
        assert reader.get(f"/api/jobs?{query}").json() == {"items": [], "next_after": None, "unreadable": 1}
        assert "could not be searched" in reader.get(f"/jobs?{query}").text
        for path in ("/api/jobs/count", "/api/jobs/groups", "/failures"):
            assert reader.get(f"{path}?{query}").status_code == 403


@pytest.mark.parametrize("asynchronous", [False, True])
def test_mounted_with_the_hosts_own_users(sqlite_app, asynchronous):
    def by_cookie(request):
        return {"1": User("ada", admin=True), "2": User("bob")}.get(request.cookies.get("user"))

    async def awaited(request):
        return by_cookie(request)

    host = FastAPI()
    host.mount("/ops/queue", create_app(sqlite_app, authenticate=awaited if asynchronous else by_cookie))
    [job] = add_finished(sqlite_app, status="dead")
    add_echo(sqlite_app)
    assert TestClient(host).get("/ops/queue/").status_code == 401
    assert TestClient(host, cookies={"user": "2"}).post(f"/ops/queue/jobs/{job}/retry").status_code == 403

    ada = TestClient(host, cookies={"user": "1"})
    pages = [ada.get(f"/ops/queue{page}") for page in [*PAGES, f"/jobs/{job}"]]
    links = {link for page in pages for link in re.findall(r' (?:href|src|action)="([^"#]+)"', page.text)}
    assert {page.status_code for page in pages} == {200}
    assert [link for link in links if not link.startswith("/ops/queue/")] == []
    assert {ada.get(link).status_code for link in links if "/static/" in link} == {200}
    assert ada.post(f"/ops/queue/jobs/{job}/retry").status_code == 403
    assert ada.post(f"/ops/queue/jobs/{job}/retry", data={"csrf": csrf_of(pages[-1])}).status_code == 200
    assert sqlite_app.archive.history()[0].by == "ada"
    assert ada.get("/ops/queue/api/jobs?limit=1").status_code == 200
    assert ada.get("/ops/queue/openapi.json").json()["servers"] == [{"url": "/ops/queue"}]


def test_a_hook_that_returns_no_user_lets_nobody_in(sqlite_app):
    assert TestClient(create_app(sqlite_app, authenticate=lambda request: True)).get("/api/jobs").status_code == 500


@pytest.mark.parametrize(
    "options", [{}, {"token": ""}, {"token": " "}, {"token": "admin"}, {"token": ADMIN, "read_token": ADMIN}]
)
def test_an_open_or_ambiguous_setup_is_refused(sqlite_app, options):
    with pytest.raises(ConfigError):
        create_app(sqlite_app, **options)


def test_every_reply_has_a_strict_content_policy(sqlite_app):
    for client in (client_for(sqlite_app), client_for(sqlite_app, None)):
        for path in ("/", "/api/jobs", "/nothing", "/static/logo.svg"):
            policy = client.get(path).headers["content-security-policy"]
            assert policy.startswith("default-src 'none'") and "unsafe" not in policy

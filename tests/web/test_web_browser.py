"""The dashboard in headless Chromium."""

import shutil
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright
from web_support import BIG, serving_on_a_thread

from conftest import missing
from support import add_finished, wait_until

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(sqlite_app, browser):
    """Logged in by a link. It fails the test on a script error, or a request to another host."""
    with serving_on_a_thread(sqlite_app) as link, browser.new_page(base_url=link) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(urljoin(link, "/")) or faults.append(sent.url))
        page.on("dialog", lambda question: question.accept())
        page.goto(link)
        yield page
        assert faults == []


def test_an_operator_finds_archives_and_retries_jobs(sqlite_app, page):
    add_finished(sqlite_app, 3, status="dead", payload={"id": BIG, "note": MARKUP}, error=MARKUP, task=MARKUP)
    add_finished(sqlite_app, 2)

    page.keyboard.type("ga")
    page.get_by_role("button", name="Archive now").click()
    page.get_by_label("Finished longer ago than").fill("0s")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Archive 5 jobs").click()
    expect(page.get_by_text("5 jobs archived")).to_be_visible()
    page.reload()
    assert len(sqlite_app.archive.history()) == 1

    page.goto("/jobs")
    page.get_by_label("Payload").fill(f"id={BIG}")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/jobs?where=id%3D{BIG}")
    expect(page.locator("tbody tr")).to_have_count(3)
    page.keyboard.type("jxjx")
    page.get_by_role("button", name="Retry selected").click()
    page.get_by_role("button", name="Retry 2 jobs").dblclick()
    expect(page.get_by_text("2 jobs retried.")).to_be_visible()
    assert sqlite_app.jobs.count(status="pending") == 2
    page.get_by_role("link", name="Back").click()

    page.locator("[data-row]").first.click()
    expect(page.locator("#payload")).to_contain_text(f'"id": {BIG}')
    expect(page.locator(".timeline .error")).to_have_text(MARKUP)
    assert page.locator("main img, main script").count() == 0

    sqlite_app.jobs.cancel_matching(status="pending")
    expect(page.locator("h1 .badge")).to_have_text("cancelled")  # with no reload


def test_both_themes(page):
    def background():
        return page.evaluate("() => getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    assert background() == light


def test_on_a_phone_everything_can_be_read_and_reached(sqlite_app, page):
    app, queue, name = sqlite_app, "q" * 41, "billing.invoices." + "t" * 90
    task = app.task(name=name, queue=queue)(lambda: None)
    task.enqueue()
    app.run_worker(drain=True)
    add_finished(app, queue=queue, ago="40d")
    app.archive.run(by="ada.lovelace@" + "c" * 40)
    [job] = add_finished(app, queue=queue, task=name, status="dead", error="x" * 500, payload={"long": "y" * 500})
    app.queues.limit(queue, concurrency=4, rate="5/s")
    app.schedules.create(task, "0,15,30,45 8-18 * * MON-FRI")
    app.holds.add(reason="r" * 80, queue=queue)
    pages = page.locator(".side nav a").evaluate_all("links => links.map(link => link.href)")
    unreachable = """() => [...document.querySelectorAll("td, main .button, .side nav a, .tabs a, .chip")]
        .filter(one => one.textContent.trim() && !one.closest("[popover], .selection"))
        .filter(one => !one.offsetWidth || one.getBoundingClientRect().right > innerWidth)
        .map(one => one.outerHTML)"""
    for path in [*pages, f"/jobs/{job}", f"/jobs?status=dead&queue={queue}"]:
        page.goto(path)
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("() => document.documentElement.scrollWidth") <= width, path
            assert page.evaluate(unreachable) == [], (path, width)


@pytest.fixture
def still_page(page):
    """Its timers stand still, so that it updates only when a test says so."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    return page


def update(page, ends_as="Live"):
    page.evaluate("() => update(document.querySelector('main'))")
    expect(page.locator("#live")).to_have_text(ends_as, use_inner_text=True)


def test_focus_and_typing_stay_with_their_row_through_updates_and_changes(sqlite_app, still_page):
    page = still_page
    app, task = sqlite_app, sqlite_app.task(lambda: None)
    for n in range(40):
        task.using(queue=f"q{n:02}").enqueue()
    page.goto("/queues")
    row = page.locator("#queue-q35")
    row.get_by_role("button", name="Pause").focus()
    task.using(queue="a new one").enqueue()
    place = row.bounding_box()["y"]
    update(page)
    assert abs(row.bounding_box()["y"] - place) < 2
    expect(page.get_by_role("link", name="a new one", exact=True)).to_be_attached()
    scrolled = page.evaluate("() => scrollY")
    page.keyboard.press("Enter")
    expect(row.get_by_role("button", name="Resume")).to_be_focused()
    assert [queue.name for queue in app.queues.list() if queue.paused] == ["q35"]
    assert scrolled > 0 and abs(page.evaluate("() => scrollY") - scrolled) < 60

    app.queues.resume("q35")  # so that Enter would now do the opposite
    update(page)
    expect(row.get_by_role("button", name="Pause")).not_to_be_focused()

    row.get_by_role("button", name="Limits").press("Enter")
    row.get_by_label("Rate").press_sequentially("7/")
    task.using(queue="another").enqueue()
    update(page)
    page.keyboard.type("s\n")
    expect(row.get_by_role("button", name="Limits")).to_be_focused()
    assert [(queue.name, queue.rate) for queue in app.queues.list() if queue.rate] == [("q35", "7/s")]

    row.get_by_role("button", name="Pause").hover()
    task.using(queue="a third").enqueue()
    update(page, ends_as="Paused while in use")


def test_ticks_and_open_sections_outlast_updates(sqlite_app, still_page):
    page = still_page
    first, second = add_finished(sqlite_app, 2, status="dead")
    page.goto("/jobs")
    page.get_by_text("Dates and archive").click()
    page.get_by_label(f"Select job {first}").press("Space")
    add_finished(sqlite_app, 3)
    update(page)
    expect(page.locator("tbody tr")).to_have_count(5)
    expect(page.locator("[name=id]:checked")).to_have_value(first)
    expect(page.get_by_label("Created after")).to_be_visible()
    expect(page.get_by_text("1 selected")).to_be_visible()

    add_finished(sqlite_app, 50)  # which would push the ticked job off the page
    update(page, ends_as="Paused while in use")
    page.get_by_label(f"Select job {first}").press("Space")
    update(page, ends_as="Paused while in use")  # the keyboard is still in that row
    page.get_by_label("Select every job").focus()
    update(page)
    expect(page.locator(f"#job-{second}")).to_have_count(0)

    page.goto("/jobs?status=dead")
    page.get_by_label("Select every job").press("Space")
    add_finished(sqlite_app, status="dead")
    update(page)
    expect(page.get_by_text("2 selected")).to_be_visible()
    expect(page.get_by_label("Select every job")).not_to_be_checked()


def test_a_page_that_is_slow_to_make_is_asked_for_less_often(still_page):
    page, asked = still_page, []
    page.goto("/workers")
    page.route("**/workers", lambda request: asked.append(request))
    page.evaluate("() => { const set = setTimeout; setTimeout = (run, ms, how) => set(run, (window.ms = ms), how) }")
    with page.expect_request("**/workers"):
        page.clock.run_for(5000)
    page.clock.run_for(4000)
    wait_until(lambda: page.evaluate("() => true") and asked)
    asked[0].continue_()
    assert wait_until(lambda: (ms := page.evaluate("() => ms")) != 8000 and ms) == 16_000


def test_the_live_mark_is_true(sqlite_app, still_page):
    page = still_page

    def log(*messages):
        for message in messages:
            sqlite_app.monitor.log("info", "api", message)

    log("The first line")
    page.goto("/logs")
    for level in ("error", "info"):
        page.get_by_label("From level").select_option(level)
    page.get_by_label("Contains").fill("half typed")
    page.get_by_text("The first line").select_text()
    log("The second line")
    update(page)
    expect(page.get_by_text("The second line")).to_be_visible()
    expect(page.get_by_label("Contains")).to_have_value("half typed")
    assert page.evaluate("() => getSelection().toString()") == "The first line"

    log(*["Another line"] * 50)
    update(page, ends_as="Paused while in use")
    page.evaluate("() => getSelection().empty()")
    update(page)
    page.locator("#live").click()
    expect(page.locator("#live")).to_have_text("Paused", use_inner_text=True)
    page.locator("#live").click()
    page.route("**/logs", lambda request: request.fulfill(body="A proxy's page"))
    update(page, ends_as="Not updating")

"""The dashboard and the API page in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import scenarios
from tests.harness.run import Run

MARKUP = "<img src=x onerror=alert(1)> & co"
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not installed; `make test` installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--no-proxy-server"])
        page, faults, urls = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        yield page
        browser.close()
    assert faults == []
    assert urls and all(url.startswith("http://127.0.0.1:") for url in urls)


def test_a_real_job_is_shown_live_through_a_kill_and_a_heal_and_can_be_steered(page, serve, tmp_path):
    server = serve()
    page.goto(server.url)
    expect(page.locator("#no-jobs")).to_be_visible()
    with Run(server.url, "demo", tmp_path) as run:
        trainers = run.launch()
        page.get_by_role("link", name="demo").click()
        expect(page.locator("#reason")).to_contain_text("Training: 3 replicas")

        a, c = scenarios.kill_in_backward(run, *trainers)
        expect(page.locator("#replica-rows tr").first).to_contain_text("bdead")
        b = run.start("b", traps=[("receive", "hang")])
        expect(page.locator("#replica-rows")).to_contain_text("healing from a")
        b.clear_trap("receive")
        run.together(a, b, c)
        expect(page.locator("#plot text.bad").first).to_be_visible()
        expect(page.locator("#plot text.good").first).to_be_visible()
        expect(page.locator("#event-rows")).to_contain_text("b lost its connection")

        for process, button, status in ((a, "Drain", 0), (c, "Kill", 1)):
            row = page.get_by_role("row").filter(has=page.get_by_role("cell", name=process.name, exact=True))
            row.get_by_role("button", name=button).click()
            expect(page.locator("#outcome")).to_contain_text(f"{process.name} was told")
            assert process.exit_code() == status

    server.kill()
    expect(page.locator("#problem")).to_contain_text("does not answer")


def test_a_thousand_replicas_with_markup_in_their_names_behind_a_path_prefix(page, serve):
    server = serve("--path-prefix=/team")
    server.http.put(path := f"/v1/jobs/{MARKUP}", json={"min_replicas": 2000, "heartbeat_timeout_s": 600})
    for number in range(1000):
        server.http.post(f"{path}/quorum", json={"replica_id": f"{number} {MARKUP}", "step": 0, "timeout_s": 0})
    page.goto(f"{server.url}/team")
    page.get_by_role("link", name=MARKUP).click()

    expect(page.locator("#reason")).to_contain_text("Too few replicas: 1000 of the 2000 replicas")
    expect(page.locator("#replica-rows tr")).to_have_count(100)
    page.get_by_label("Filter replicas").fill("987 <")
    expect(page.locator("#replica-rows td:first-child")).to_have_text([f"987 {MARKUP}"])
    page.get_by_label("Filter replicas").fill("")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#replica-rows tr")).to_have_count(1000)

    incident = {"number": 1, "kind": "save_failed", "step": 45, "detail": MARKUP}
    reports = {"script_step": 47, "saved": {"step": 30, "age_s": 3 * 3600}, "incidents": [incident]}
    server.http.post(f"{path}/heartbeat", json={"replica_id": "a", "step": 15, **reports}).raise_for_status()
    expect(page.locator("#event-rows .bad")).to_have_text([f"a could not save at step 45: {MARKUP}"])
    expect(page.locator("#facts")).to_contain_text("Step47 (sync 15)")
    expect(page.locator("#facts")).to_contain_text("Newest save30, 3.0 h ago")
    assert page.locator("img").count() == 0


def test_it_asks_for_each_token_when_that_is_needed(page, serve):
    server = serve(env={"LIGHTHOUSE_TOKEN": "plain", "LIGHTHOUSE_ADMIN_TOKEN": "admin"})
    server.http.headers["Authorization"] = "Bearer plain"
    server.http.put("/v1/jobs/j", json={"heartbeat_timeout_s": 600})
    server.http.post("/v1/jobs/j/heartbeat", json={"replica_id": "a", "step": 0}).raise_for_status()

    def answer(question, token):
        expect(page.get_by_role("dialog")).to_contain_text(question)
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    page.goto(f"{server.url}/#j")
    answer("a token is needed", "wrong")
    answer("not one that this service knows", " plain ")
    for back_out in (lambda: page.keyboard.press("Escape"), page.get_by_role("button", name="Cancel").click):
        page.get_by_role("button", name="Kill").click()
        page.get_by_label("Token").fill("admin")
        back_out()
        expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_role("button", name="Drain").click()
    answer("needs the admin token", "wrong")
    answer("That token was refused", "admin")
    expect(page.locator("#replica-rows")).to_contain_text("told to drain")
    assert server.events("j", "kill") == []


def test_the_api_page_describes_every_route(page, lighthouse):
    page.goto(f"{lighthouse.url}/docs")
    for path, methods in lighthouse.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            expect(page.get_by_text(f"{method.upper()} {path}", exact=True)).to_be_visible()
    page.get_by_text("POST /v1/jobs/{job}/quorum").click()
    expect(page.get_by_text("A retry with the same id").first).to_be_visible()

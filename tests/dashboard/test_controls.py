"""Tokens, the results of actions, long lists, and the pages that a newcomer sees first."""

import json
from urllib.parse import quote

from playwright.sync_api import expect

from tests.dashboard.looks import MARKUP, check_both_widths, open_job, press, row_of
from tests.support.servers import RedisServer

TOKENS = {"LIGHTHOUSE_TOKEN": "plain", "LIGHTHOUSE_ADMIN_TOKEN": "admin"}


def answer(page, question, token):
    expect(page.get_by_role("dialog")).to_contain_text(question)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def test_it_asks_for_each_token_when_that_is_needed_and_backing_out_does_nothing(page, serve):
    server = serve(env=TOKENS)
    server.http.headers["Authorization"] = "Bearer plain"
    server.http.put("/v1/jobs/j", json={"heartbeat_timeout_s": 600})
    server.http.post("/v1/jobs/j/heartbeat", json={"replica_id": "a", "step": 0}).raise_for_status()

    open_job(page, server, "j")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Enter a token").click()
    answer(page, "a token is needed", "wrong")
    answer(page, "That token was refused", " plain ")

    kill = row_of(page, "a").get_by_role("button", name="Kill")
    for back_out in (lambda: page.keyboard.press("Escape"), page.get_by_role("button", name="Cancel").click):
        press(page, kill)
        page.get_by_label("Token").fill("admin")
        back_out()
        expect(page.get_by_role("dialog")).to_have_count(0)
    press(page, page.get_by_role("button", name="Drain"))
    answer(page, "needs the admin token", "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("That token was refused")
    check_both_widths(page, "token")
    answer(page, "needs the admin token", "admin")
    expect(page.locator("#replica-rows")).to_contain_text("told to drain")

    # With the admin token at hand, only the question stands between a stray key and a kill.
    for key in ("Escape", "Enter"):
        kill.click()
        page.keyboard.press(key)
        expect(page.get_by_role("dialog")).to_have_count(0)
    press(page, page.get_by_role("button", name="Drain"))
    expect(page.locator("#event-rows").get_by_text("asked to drain a")).to_have_count(2)
    assert server.events("j", "kill") == []


def test_an_answer_that_breaks_off_counts_as_none(page, serve):
    server = serve()
    server.http.put("/v1/jobs/j", json={"heartbeat_timeout_s": 600})
    server.http.post("/v1/jobs/j/heartbeat", json={"replica_id": "a", "step": 0}).raise_for_status()
    open_job(page, server, "j")
    drain = row_of(page, "a").get_by_role("button", name="Drain")
    expect(drain).to_be_visible()

    page.route("**/v1/jobs/**", lambda route: route.fulfill(content_type="application/json", body='{"job": "j", "li'))
    expect(page.locator("#problem")).to_contain_text("was cut short")
    press(page, drain)
    expect(page.locator("#outcome.bad")).to_contain_text("It may have acted")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#problem")).to_be_hidden()


def test_long_lists_with_markup_in_their_names_behind_a_path_prefix(page, serve):
    server = serve("--path-prefix=/team")
    server.http.put(path := f"/v1/jobs/{MARKUP}", json={"min_replicas": 2000, "heartbeat_timeout_s": 600})

    def post(route, name, **fields):
        server.http.post(f"{path}/{route}", json={"replica_id": name, "step": 0, **fields}).raise_for_status()

    for number in range(600):
        post("quorum", f"{number} {MARKUP}", timeout_s=0)
    page.clock.install()
    page.goto(f"{server.url}/team")
    page.get_by_role("link", name=MARKUP).click()

    expect(page.locator("#reason")).to_contain_text("Too few replicas: 600 of the 2000 replicas")
    expect(page.locator("#advice .command").first).to_contain_text(f"LIGHTHOUSE_URL={server.url}/team ")
    expect(page.locator("#replica-rows tr")).to_have_count(100)
    page.get_by_label("Filter replicas").fill("587 <")
    expect(page.locator("#replica-rows .name")).to_have_text([f"587 {MARKUP}"])
    page.get_by_label("Filter replicas").fill("")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#replica-rows tr")).to_have_count(600)

    events, shown = page.locator("#event-rows .text"), page.locator("#events-shown")
    expect(shown).to_have_text("1 to 15 of 500. Only the last 500 events are kept.")
    page.get_by_role("button", name="Older").click()
    expect(events.first).to_contain_text(f"584 {MARKUP} called in")
    incident = {"number": 1, "kind": "save_failed", "step": 45, "detail": MARKUP}
    post("heartbeat", "a", step=15, script_step=47, saved={"step": 30, "age_s": 3 * 3600}, incidents=[incident])
    expect(shown).to_contain_text("18 to 32")
    expect(events.first).to_contain_text(f"584 {MARKUP} called in")
    page.get_by_role("button", name="Newer").click()
    expect(shown).to_contain_text("3 to 17")
    page.get_by_label("Filter events").fill("123 <IMG")
    expect(events).to_have_text([f"123 {MARKUP} called in at step 0"])
    page.get_by_label("Filter events").fill("")
    page.get_by_label("Kind of event").select_option("save_failed")
    expect(events).to_have_text([f"a could not save at step 45: {MARKUP}"])
    expect(page.locator("#facts")).to_contain_text("Step47 (sync 15)")
    expect(page.locator("#facts")).to_contain_text("Newest save30, 3.0 h ago")

    # The page's clock is stopped, so that a result stays until the test lets time pass.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)
    outcome, row = page.locator("#outcome"), row_of(page, "a")

    def check_result(tone, text):
        expect(outcome).to_contain_text(text)
        expect(outcome).to_have_class(f"banner {tone}")
        expect(outcome).to_be_in_viewport(ratio=1)
        assert page.evaluate("scrollY") > 900
        page.clock.run_for(16_000)
        expect(outcome).to_be_hidden()

    press(page, row.get_by_role("button", name="Kill"))
    check_result("good", "Done: a was told to exit")
    row.get_by_role("button", name="Drain").click()
    post("leave", "a")
    page.get_by_role("button", name="Drain a").click()
    check_result("bad", f"Failed: job {MARKUP} has no replica a")


def test_with_no_jobs_it_gives_commands_that_start_one(page, serve, paste, tmp_path):
    server = serve(env=TOKENS)
    page.context.grant_permissions(["clipboard-read"])
    page.goto(server.url)
    answer(page, "a token is needed", "plain")
    expect(page.locator("#no-jobs")).to_contain_text("It needs LIGHTHOUSE_TOKEN", use_inner_text=True)
    check_both_widths(page, "no-jobs")
    page.get_by_role("button", name="Copy").first.click()
    command = f"LIGHTHOUSE_URL={server.url} LIGHTHOUSE_JOB=my-run python train.py"
    assert page.evaluate("navigator.clipboard.readText()") == command

    (tmp_path / "train.py").write_text("import lighthouse_client\nlighthouse_client.LighthouseClient().quorum(0)\n")
    for part in ("#first-command", "#trial-command"):
        paste(page.locator(part), LIGHTHOUSE_TOKEN="plain")
    expect(page.locator("#job-rows .name")).to_have_count(2)


def test_the_api_page_explains_every_route_and_its_examples_work(page, serve, paste):
    server = serve(env=TOKENS)
    server.http.headers["Authorization"] = "Bearer plain"
    server.http.put("/v1/jobs/try", json={"heartbeat_timeout_s": 600})
    page.goto(f"{server.url}/docs")
    answer(page, "a token is needed", "plain")
    expect(page.locator("#reference")).to_contain_text("Authorization: Bearer TOKEN")

    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    for title in sorted(routes, key=lambda title: (title.startswith("DELETE"), title.endswith("leave"))):
        route = page.locator(".route").filter(has=page.locator("summary").get_by_text(title, exact=True))
        if title.endswith("stream"):  # It never ends.
            expect(route.locator(".command")).to_contain_text("/v1/jobs/try/stream")
        elif title.endswith("metrics"):
            assert "lighthouse_requests_total" in paste(route, **TOKENS)
        else:
            assert "code" not in json.loads(paste(route, **TOKENS)), title

    page.get_by_text("POST /v1/jobs/{job}/quorum").click()
    expect(page.get_by_role("row", name="replica_world_size").first).to_contain_text("How many members")
    assert page.locator(".note:empty").count() == 0
    page.get_by_role("link", name="RankResult").first.click()
    expect(page.locator("#RankResult table")).to_be_in_viewport()
    check_both_widths(page, "docs")


def test_a_damaged_job_is_shown_in_red_and_deleted_once_though_an_answer_is_lost(page, serve, tmp_path):
    with RedisServer(tmp_path) as redis, redis.client() as client:
        server = serve(redis_url=redis.url, env=TOKENS)
        server.http.headers["Authorization"] = "Bearer plain"
        client.hset(f"lighthouse:v1:{{{quote(MARKUP, safe='')}}}:rows", "meta:", "{}")
        client.set(f"lighthouse:v1:{{{quote(MARKUP, safe='')}}}:head", "another program's")
        page.goto(server.url)
        answer(page, "a token is needed", "plain")
        expect(page.locator("#job-rows .bad")).to_have_text("Damaged")
        check_both_widths(page, "damaged-list")
        page.get_by_role("link", name=MARKUP).click()
        expect(page.locator("#reason.bad")).to_contain_text(f"Damaged: job {MARKUP} is damaged")
        expect(page.locator("#advice .command")).to_contain_text(f"lighthouse delete --url {server.url} '{MARKUP}'")
        expect(page.locator("#facts")).to_be_hidden()
        check_both_widths(page, "damaged")

        keys = []

        def lose_the_first_answer(route):
            if route.request.method != "DELETE" or route.request.headers["authorization"] != "Bearer admin":
                return route.continue_()
            keys.append(route.request.headers["idempotency-key"])
            response = route.fetch()
            if len(keys) > 1:
                return route.fulfill(response=response)
            server.http.put(f"/v1/jobs/{MARKUP}").raise_for_status()  # A replica brings the job back.
            return route.abort()

        page.route("**/v1/jobs/*", lose_the_first_answer)
        press(page, page.get_by_role("button", name="Delete the job"))
        answer(page, "needs the admin token", "admin")
        expect(page.locator("#outcome")).to_contain_text(f"Done: job {MARKUP} was deleted")
        expect(row_of(page, MARKUP)).to_contain_text("Idle")
        assert len(keys) == 2 and len(set(keys)) == 1
        page.unroute_all(behavior="ignoreErrors")

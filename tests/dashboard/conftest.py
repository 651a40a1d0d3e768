import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.conftest import serve  # noqa: F401
from tests.support.replicas import Member, together
from tests.support.servers import clean_environment

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not installed; `make test` installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--no-proxy-server"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, on users' markup that became an element, and on a call elsewhere."""
    page, faults, urls = browser.new_page(viewport={"width": 1280, "height": 900}), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    images = page.locator("img").count()
    page.context.close()
    assert faults == [] and images == 0
    assert urls and all(url.startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def paste(tmp_path):
    """Runs the command that a part of the page shows, in a shell, and returns its output."""

    def run(part, **variables):
        command = part.locator(".command code").text_content()
        env = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", no_proxy="*", **variables)
        done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, env=env, cwd=tmp_path, timeout=100)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.fixture
def seat():
    """Seats real clients in one quorum. Their timeouts are long, so one dies only when its stream closes."""
    with contextlib.ExitStack() as stack:

        def start(server, job, names, step=0, **settings):
            members = [Member(server.url, job, name) for name in names]
            members[0].client.configure(heartbeat_timeout_s=600, join_timeout_s=600, **settings)
            for member in members:
                member.state = {"step": step}
                stack.enter_context(member).client.heartbeat(step)
            together(*(member.ask for member in members))
            return members

        yield start

"""What the dashboard's tests share: names that are hard on a page or a shell, and ways to find things."""

import os
from urllib.parse import quote

MARKUP = "<img src=x onerror=alert(1)> & co"
SHELL = '-it\'s $(exit 1) `x` "y" <img src=x>; #*'


def open_job(page, server, job):
    page.goto(f"{server.url}/#{quote(job, safe='')}")


def row_of(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True))


def press(page, button):
    """Press a button, and confirm its question."""
    button.click()
    page.get_by_role("dialog").locator("button.primary").click()


def check_both_widths(page, name):
    """Nothing needs scrolling sideways, and names have room. With SCREENSHOTS=FOLDER, the pages are saved there."""
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("window.onresize?.()")  # The event itself comes only with the next frame.
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
        assert page.evaluate("""[document.documentElement, ...document.querySelectorAll(".scroll")]
            .every((each) => each.scrollWidth <= each.clientWidth)""")
        widths = page.locator(".name:visible").evaluate_all("(cells) => cells.map((each) => each.offsetWidth)")
        assert min(widths, default=300) >= (300 if width == 400 else 120)

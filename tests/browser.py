"""A headless browser for the tests of HTML pages."""

import shutil
from contextlib import contextmanager

import pytest

BROWSER_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(url, width_px=1400):
    """Yield a Playwright page, and fail on a script error or a request to another origin."""
    executable = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if executable is None:
        pytest.skip("neither chromium nor google-chrome is installed")
    from playwright.sync_api import sync_playwright

    errors, urls = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_ARGUMENTS)
        page = browser.new_page(viewport={"width": width_px, "height": 900})
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url, wait_until="domcontentloaded")
        yield page
    assert not errors, errors
    assert [u for u in urls if not u.startswith(("data:", url.rpartition("/")[0]))] == []


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > window.innerWidth")

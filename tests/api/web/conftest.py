import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def launch(playwright):
    chromium = shutil.which("chromium")
    assert chromium, "these tests need Debian's chromium; `make test-setup` installs it"
    return playwright.chromium.launch(executable_path=chromium, args=[*_QUIET, "--no-first-run", "--disable-gpu"])


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright keeps an event loop running that async tests would trip over."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """Fails the test on any uncaught error, and on anything that the content security policy had to stop."""
    problems = []
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda event: problems.append(event.error.stack))
        context.on("console", lambda note: "Content Security Policy" in note.text and problems.append(note.text))
        yield context.new_page()
    assert not problems

import shutil

import pytest

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and checks afterwards that it raised no error and asked for no other file."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    path, events = tmp_path / "page.html", []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert events == [path.as_uri()]

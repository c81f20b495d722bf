import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.api.support import call

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>é🙂</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


def test_playground_colours_tokens_and_shows_output_as_text(serve, browser):
    reply = f"{MARKUP}\n{call(city='Santa Maria da Feira, Portugal')}"
    root = serve(reply, api_key="sesame").url.removesuffix("v1")
    page = browser.new_page(http_credentials={"username": "me", "password": "sesame"})
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(root)
    page.fill("#prompt", "What is the weather in Santa Maria da Feira, Portugal?")
    page.click("#send")
    expect(page.locator("#cost")).to_contain_text("passes", timeout=30_000)
    assert page.text_content("#output").startswith(reply)
    assert page.locator("#output :not(span)").count() == 0
    assert page.title() == "mlx-fill"
    colour = "span => getComputedStyle(span).backgroundColor"
    spans = (page.locator(f"#output .{origin}").first for origin in ("asserted", "guessed", "decoded"))
    assert len({span.evaluate(colour) for span in spans}) == 3
    expect(page.locator("#requests tr")).to_contain_text(["/v1/chat/completionsok"])
    expect(page.locator("#model")).to_have_text("scripted")
    assert all(url.startswith(root) for url in fetched)

    page.click("summary")
    page.fill("#tools", '[{"function": {}}]')
    page.click("#send")
    expect(page.locator("#error")).to_contain_text("tools[0].function.name")

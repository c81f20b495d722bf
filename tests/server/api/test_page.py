import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.models.registry import chat_model
from tests.server.api.support import CHAT, asking, call, client_for, eventually, refusal, whole
from tests.support.encoders import write_encoder
from tests.support.serving import models_server
from tests.support.tiny import save_tiny

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>é🙂</b>"
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 900}, "color_scheme": "light"},
    "phone": {"viewport": {"width": 390, "height": 844}, "color_scheme": "dark"},
}
# WCAG's ratio, for each element that has text of its own, against the nearest background behind it.
LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const luminance = (colour) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, part, at) => sum + part * linear(channels(colour)[at] / 255), 0);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.querySelectorAll("main *")].filter(hasText).map((node) => {
    const pair = [luminance(getComputedStyle(node).color) + 0.05, luminance(behind(node)) + 0.05];
    return Math.max(...pair) / Math.min(...pair);
  }));
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(params=SCREENS)
def page(browser, request):
    credentials = {"username": "me", "password": "sesame"}
    with browser.new_context(http_credentials=credentials, **SCREENS[request.param]) as context:
        context.add_init_script("const later = setTimeout; setTimeout = (f, ms) => later(f, ms / 10)")
        yield context.new_page()


def visit(page, served):
    page.goto(root := served.url.removesuffix("v1"))
    expect(page.locator("#models li").first).to_be_visible()
    return root


def assert_legible(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_playground_colours_tokens_and_shows_output_as_text(serve, page):
    reply = f"{MARKUP}{chr(10) * 20}{call(city='Santa Maria da Feira, Portugal')}"
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    root = visit(page, serve(reply, api_key="sesame"))
    page.fill("#prompt", "What is the weather in Santa Maria da Feira, Portugal?")
    page.click("#send")
    expect(page.locator("#cost")).to_contain_text("passes")
    assert page.text_content("#output").startswith(reply)
    assert page.locator("#output :not(span)").count() == 0
    assert page.title() == "mlx-fill"
    assert page.eval_on_selector("#output", "box => box.scrollHeight > box.clientHeight && box.scrollTop > 0")
    colour = "span => getComputedStyle(span).backgroundColor"
    spans = (page.locator(f"#output .{origin}").first for origin in ("asserted", "guessed", "decoded"))
    assert len({span.evaluate(colour) for span in spans}) == 3
    assert "draft head" in page.inner_text("#legend")
    expect(page.locator("#requests")).to_contain_text("ok, tool_calls")
    expect(page.locator("#peak")).to_have_text(re.compile("Last 3 minutes, peak [1-9]"))
    assert all(url.startswith(root) for url in fetched)

    page.fill("#limit", "3")
    page.click("#send")
    expect(page.locator("#cost")).to_have_text(re.compile("^3 tokens.*cut at the token limit"))
    page.click("summary")
    for typed, told in (("[{", "not valid JSON"), ("{}", "JSON array"), ('[{"function": {}}]', r"\.name")):
        page.fill("#tools", typed)
        page.click("#send")
        expect(page.locator("#error")).to_have_text(re.compile(f"^Tools: .*{told}"))
    assert_legible(page)


def test_requests_show_their_states_and_causes(stalled, page):
    served, go = stalled(max_batch=1)
    visit(page, served)
    page.click("#send")
    expect(page.locator("#working")).to_contain_text("Working: reading")
    expect(page.locator("#requests progress")).to_be_visible()
    with client_for(served) as http:
        with http.stream("POST", CHAT, json=asking(CHAT, stream=True)) as second:
            expect(page.locator("#requests tbody").first).to_contain_text("waiting")
            expect(page.locator("#waiting")).to_have_text("1")
            assert_legible(page)
            go.set()
            second.read()
        for system in ("It is noon.", "It is night."):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi."}]
            whole(http, CHAT, {"messages": messages})
        refusal(http, "/<b>" + "x" * 150, {}, 404)
    for told in ("Nothing like this", "in message 1 (system)", "refused 404", "Not Found: POST /<b>x"):
        expect(page.locator("#requests")).to_contain_text(told)
    expect(page.locator("#working")).to_be_empty()
    assert_legible(page)


def test_reply_shows_that_it_is_being_written(serve, page, monkeypatch):
    served, go, forward = serve("One two three four.", fill="off"), threading.Event(), Model.forward

    def held_after_the_prompt(model, segments):
        if all(segment.cache.length > 5 and len(segment.tokens) == 1 for segment in segments):
            go.wait(30)
        return forward(model, segments)

    monkeypatch.setattr(Model, "forward", held_after_the_prompt)
    visit(page, served)
    page.click("#send")
    expect(page.locator("#requests")).to_contain_text("writing")
    go.set()
    expect(page.locator("#requests")).to_contain_text("ok, stop")


def test_trouble_is_plain_and_figures_fade(serve, page):
    served, thaw = serve("Hello."), threading.Event()
    visit(page, served)

    def colour():
        return page.eval_on_selector("#speed", "speed => getComputedStyle(speed).color")

    fresh, banner = colour(), page.locator("#trouble")
    served.server.servers[0].get_loop().call_soon_threadsafe(thaw.wait, 30)
    expect(banner).to_contain_text("frozen")
    assert colour() != fresh
    assert_legible(page)
    thaw.set()
    expect(banner).to_be_hidden()
    assert colour() == fresh

    served.server.should_exit = True
    expect(banner).to_contain_text("down")
    eventually(lambda: not served.server.servers[0].is_serving())
    serve("Hello.", port=int(re.findall(r":(\d+)", served.url)[-1]), api_key="another")
    expect(banner).to_contain_text("asks for its API key")


def test_stopped_engine_is_plain(serve, page):
    served = serve("Hello.")
    visit(page, served)
    served.backend.close()
    # The server soon exits, and the banner changes, so this looks at every frame.
    page.wait_for_function(
        "() => document.getElementById('trouble').textContent.includes('engine has stopped')"
    )
    assert_legible(page)


def test_playground_picks_a_model_and_sends_a_picture(page, tmp_path, monkeypatch):
    folders = {
        "a": save_tiny(tmp_path / "a"),
        "b": save_tiny(tmp_path / "b"),
        "e": write_encoder(tmp_path, "bert"),
    }
    with models_server(
        models={name: {"model": str(at)} for name, at in folders.items()}, fill="off"
    ) as served:
        visit(page, served)
        expect(page.locator("#models li")).to_contain_text(["chat · loaded", "chat · unloaded", "embedding"])
        assert page.locator("#model option").all_inner_texts() == ["a", "b"]
        page.select_option("#model", "b")
        page.fill("#limit", "2")
        page.eval_on_selector("#tools", "tools => tools.value = ''")
        page.set_input_files("#picture", {"name": "a.png", "mimeType": "image/png", "buffer": b"png"})
        go, engine = threading.Event(), chat_model.Engine
        monkeypatch.setattr(chat_model, "Engine", lambda *args: go.wait(30) and engine(*args))
        with page.expect_request(f"**{CHAT}") as sent:
            page.click("#send")
        expect(page.locator("#requests")).to_contain_text("loading")
        go.set()
        assert sent.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"].endswith(
            "base64,cG5n"
        )
        expect(page.locator("#models li").nth(1)).to_contain_text("chat · loaded")
        expect(page.locator("#cost")).to_contain_text("passes")
        assert page.input_value("#model") == "b"
        assert_legible(page)

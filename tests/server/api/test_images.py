"""Images in each dialect, as far as the prompt."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest

from mlx_fill.server.values.attachment import IMAGE_LIMITS
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, client_for, rendered, whole
from tests.server.engine.vision.cases import picture
from tests.server.engine.vision.support import as_url, save_case, seeing
from tests.support.serving import http_server

SHOWN = "<|vision_start|><|image_pad|><|vision_end|>"
PNG = as_url(picture(0))
DAMAGED = PNG[:202]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = save_case(tmp_path_factory.mktemp("qwen"), "qwen3_5")
    with seeing(folder) as backend, http_server(backend) as served, client_for(served) as client:
        yield client


def image(path, url=PNG):
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
    }[path]


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def body(path, *entries):
    return {
        "input" if path == RESPONSES else "messages": list(entries),
        "max_tokens": 2,
        "max_output_tokens": 2,
    }


def call_and_result(path, part):
    function = {"name": "look", "arguments": "{}"}
    return {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": [part]},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": [part]},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "a", "content": [part]}),
        ],
    }[path]


def test_every_dialect_gives_one_prompt_for_images_from_users_and_tools(http):
    [prompt] = {
        rendered(
            http,
            path,
            body(path, user("Before.", image(path), "After."), *call_and_result(path, image(path))),
        )
        for path in DIALECTS
    }
    assert f"Before.{SHOWN}After." in prompt
    assert prompt.count(SHOWN) == 2


@pytest.mark.parametrize(
    ("path", "entry"),
    [
        (
            RESPONSES,
            {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": PNG}},
        ),
        (RESPONSES, user({"type": "input_file", "filename": "a.png", "file_data": PNG})),
        (CHAT, user({"type": "image_url", "image_url": PNG})),
        (MESSAGES, user({"type": "mcp_tool_result", "content": [image(MESSAGES)]})),
        (MESSAGES, user({"type": "document", "source": {"type": "content", "content": [image(MESSAGES)]}})),
    ],
    ids=["computer", "file", "bare-url", "mcp", "document"],
)
def test_image_is_found_in_other_spellings(http, path, entry):
    assert SHOWN in rendered(http, path, body(path, entry))


def test_low_detail_takes_fewer_tokens(http):
    large = as_url(picture(0, (640, 480)))
    low = user({"type": "image_url", "image_url": {"url": large, "detail": "low"}})
    counts = [
        http.post(f"{path}/render", json=body(path, entry)).json()["count"]
        for path, entry in (
            (CHAT, low),
            (RESPONSES, user(image(RESPONSES, large) | {"detail": "low"})),
            (CHAT, user(image(CHAT, large))),
        )
    ]
    assert counts[0] == counts[1] < 300 < 1200 < counts[2]


@pytest.mark.parametrize("path", DIALECTS)
def test_damaged_image_is_refused_when_new_and_a_note_in_history(http, path):
    broken = user(image(path), image(path, DAMAGED))
    response = http.post(path, json=body(path, broken))
    assert response.status_code == 400
    assert "Image 2 in the last message cannot be read: the file is damaged" in response.text
    response = http.post(path, json=body(path, user("Look."), *call_and_result(path, image(path, DAMAGED))))
    assert "Image 1 in the result of call 'a'" in response.text
    prompt = rendered(http, path, body(path, broken, user("Go on.")))
    assert f"{SHOWN}[The image was left out here: the file is damaged" in prompt


def test_what_the_model_cannot_take_is_a_note_that_does_not_deny_its_sight(http):
    system = {"role": "system", "content": [image(CHAT)]}
    prompt = rendered(http, CHAT, body(CHAT, system, user({"type": "input_audio"})))
    assert "only a user's message or a tool's result can hold one" in prompt
    assert "can only read text and images" in prompt


def test_typed_markup_stays_text(http):
    counts = [
        http.post(f"{CHAT}/render", json=body(CHAT, user(image(CHAT), text))).json()["count"]
        for text in (SHOWN, "a" * len(SHOWN))
    ]
    assert counts[0] == counts[1]


def test_oldest_images_over_the_limit_become_notes_and_one_message_of_them_is_refused(http):
    most, dot = IMAGE_LIMITS.images, image(CHAT, as_url(picture(0, (8, 8))))
    assert rendered(http, CHAT, body(CHAT, user(*[dot] * most))).count(SHOWN) == most
    assert "'images' of 256" in http.post(CHAT, json=body(CHAT, user(*[dot] * (most + 1)))).text
    prompt, longer = (rendered(http, CHAT, body(CHAT, *[user(dot)] * (most + more))) for more in (1, 9))
    assert prompt.count(SHOWN) == most + 1 - 32
    assert longer.startswith(prompt.rpartition("<|im_start|>")[0])


def test_images_count_towards_the_context(http):
    response = http.post(CHAT, json=body(CHAT, user(*[image(CHAT, as_url(picture(0, (640, 480))))] * 30)))
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_stored_response_keeps_its_images(http):
    first = whole(http, RESPONSES, body(RESPONSES, user(image(RESPONSES), "What?")))
    second = whole(http, RESPONSES, body(RESPONSES, user("And?")) | {"previous_response_id": first["id"]})
    assert SHOWN in rendered(
        http, RESPONSES, body(RESPONSES, user("So?")) | {"previous_response_id": second["id"]}
    )


def test_compaction_hands_the_users_images_back(obedient):
    with http_server(obedient) as served, client_for(served) as client:
        asked = body(RESPONSES, user("See:", image(RESPONSES))) | {"model": "any"}
        kept = client.post(f"{RESPONSES}/compact", json=asked).json()["output"][0]
    assert kept["content"] == [{"type": "input_text", "text": "See:"}, image(RESPONSES) | {"detail": "auto"}]


def test_manual_states_the_limits():
    page = (Path(__file__).parents[3] / "docs/vision.md").read_text()
    stated = {name: int(n.replace(",", "")) for name, n in re.findall(r"\| `(image\w+)` \| ([\d,]+)", page)}
    assert stated == asdict(IMAGE_LIMITS)


@pytest.mark.parametrize("given", [PNG, PNG.partition(",")[2], image(CHAT)], ids=["url", "bare", "part"])
def test_a_messages_own_list_of_images_is_shown(http, given):
    reply = http.post(
        CHAT + "/render", json=body(CHAT, {"role": "user", "content": "Hi.", "images": [given]})
    )
    assert "<|image_pad|>" in reply.text

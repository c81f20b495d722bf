"""A client sends its history again with every turn, so nothing in it may be refused."""

import base64
import types
import typing
from collections.abc import Mapping
from typing import get_args, get_origin

import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from mlx_fill.server.api.messages.tool_types import BUILT_IN
from mlx_fill.server.prompt import attached
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, WEATHER, asking, rendered, whole

PIXELS = "iVBORw0KGgo="
PNG = f"data:image/png;base64,{PIXELS}"
NOTE = "was left out here"
DEEPEST = 6


def examples(kind, depth=0, key=""):
    """Values of an SDK's type, in which every branch of every union is taken at least once."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind) if depth < DEEPEST else {}
        fields = {name: examples(hint, depth + 1, name) for name, hint in hints.items()}
        count = max(map(len, fields.values()), default=1)
        return [{name: values[i % len(values)] for name, values in fields.items()} for i in range(count)]
    if origin is typing.Annotated:
        return examples(arguments[0], depth, key)
    if origin is typing.Literal:
        return list(arguments if key in ("type", "role") else arguments[:1])
    if origin in (typing.Union, types.UnionType):
        return [
            value
            for branch in arguments
            if branch is not type(None)
            for value in examples(branch, depth, key)
        ]
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return [{}]
    if key == "data":
        return [PIXELS]
    if origin:
        return [[value] for value in examples(arguments[0], depth, key)]
    return [{str: "words" if key == "text" else "x", bool: False, int: 1, float: 1.0}.get(kind, {})]


def history(path, *entries):
    body = asking(path)
    key = "input" if path == RESPONSES else "messages"
    return body | {key: [*body[key], *entries, {"role": "user", "content": "Go on."}]}


def in_turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.mark.parametrize(
    ("path", "kind", "role"),
    [
        (CHAT, ChatCompletionMessageParam, None),
        (RESPONSES, ResponseInputItemParam, None),
        (MESSAGES, ContentBlockParam, "user"),
        (MESSAGES, BetaContentBlockParam, "user"),
        (MESSAGES, BetaContentBlockParam, "assistant"),
    ],
    ids=["chat", "responses", "messages", "beta-user", "beta-assistant"],
)
def test_every_block_and_item_that_the_sdks_define_is_served(http, path, kind, role):
    entries = examples(kind)
    assert len(entries) > 10
    for entry in entries:
        prompt = rendered(http, path, history(path, in_turn(role, entry) if role else entry))
        assert "Go on." in prompt
        # A reasoning item's text has no place in this template, and a tool's is not the message's.
        if "'text': 'words'" in str(entry) and entry.get("type") != "reasoning":
            assert "words" in prompt, entry
    everything = [in_turn(role, entry) for entry in entries] if role else entries
    whole(http, path, history(path, *everything) | {"max_tokens": 0})


def test_every_hosted_tool_of_anthropics_is_left_out(http):
    hosted = [
        tool for tool in examples(BetaToolUnionParam) if not tool["type"].startswith(("custom", *BUILT_IN))
    ]
    assert {"web_search_20250305", "mcp_toolset"} <= {tool["type"] for tool in hosted}
    prompts = (
        rendered(http, MESSAGES, asking(MESSAGES, tools=[WEATHER[MESSAGES], *more])) for more in ([], hosted)
    )
    assert len(set(prompts)) == 1


@pytest.mark.parametrize(
    ("path", "part", "note"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": PNG}}, "The image"),
        (CHAT, {"type": "input_audio", "input_audio": {"data": PIXELS}}, "The audio clip"),
        (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PIXELS}}, "The file 'a.pdf'"),
        (RESPONSES, {"type": "input_image", "image_url": PNG}, "The image"),
        (RESPONSES, {"type": "input_video", "video_url": PNG}, "The video"),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": PIXELS}}, "The image"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": PIXELS}}, "The file"),
    ],
)
def test_attachment_becomes_a_note_in_its_place(http, path, part, note):
    before, after = ({"type": "text", "text": text} for text in ("Before.", "After."))
    prompt = rendered(http, path, history(path, in_turn("user", before, part, after)))
    assert f"Before.\n[{note} {NOTE}: this model can only read text.]\nAfter." in prompt
    assert PIXELS not in prompt


def test_log_tells_of_notes_once(http, caplog):
    attached._unread.cache_clear()
    for path in DIALECTS:
        rendered(http, path, history(path, in_turn("user", {"type": "image"})))
    assert caplog.text.count("each image") == 1


def test_text_files_and_documents_are_read(http):
    data = "data:text/markdown;base64," + base64.b64encode("Crème".encode()).decode()
    file = {"type": "input_file", "filename": "a.md", "file_data": data}
    assert "a.md\nCrème" in rendered(http, RESPONSES, history(RESPONSES, in_turn("user", file)))
    document = {"type": "document", "title": "Menu", "source": {"type": "text", "data": "Crème"}}
    assert "Menu\nCrème" in rendered(http, MESSAGES, history(MESSAGES, in_turn("user", document)))


@pytest.mark.parametrize("path", DIALECTS)
def test_part_of_a_new_type_gives_its_text_or_nothing(http, path):
    parts = [{"type": "quote", "text": "Kept.", "id": 7}, {"type": "glow", "text": {"hue": 3}, "name": []}]
    plain = history(path, {"role": "user", "content": "Kept."})
    assert rendered(http, path, history(path, in_turn("user", *parts))) == rendered(http, path, plain)


def test_item_of_a_new_type_gives_its_text_or_nothing(http):
    items = [{"type": "acme:memo", "content": "Kept.", "role": 3}, {"type": "acme:trace", "tools": 5}]
    plain = history(RESPONSES, {"role": "user", "content": "Kept."})
    assert rendered(http, RESPONSES, history(RESPONSES, *items)) == rendered(http, RESPONSES, plain)


def test_stray_fields_of_a_known_item_are_ignored(http):
    plain = {"role": "assistant", "content": "Kept."}
    stray = plain | {"id": 7, "text": "Kept.", "reasoning": "Hm."}
    assert len({rendered(http, RESPONSES, history(RESPONSES, item)) for item in (plain, stray)}) == 1


def test_calls_of_every_other_kind_render_as_function_calls_do(http):
    function = {"name": "shell", "arguments": {"action": "ls"}}
    expected = history(
        CHAT,
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "a.txt"},
    )
    result = {"type": "code_execution_tool_result", "tool_use_id": "a", "content": {"stdout": "a.txt"}}
    use = {"type": "server_tool_use", "id": "a", "name": "shell", "input": {"action": "ls"}}
    for path, *entries in (
        (CHAT, {"role": "assistant", "function_call": function}, {"role": "function", "content": "a.txt"}),
        (MESSAGES, in_turn("assistant", use, result)),
        (RESPONSES, {"type": "mcp_call", "id": "a", "output": "a.txt", **function}),
        (
            RESPONSES,
            {"type": "shell_call", "call_id": "a", "action": "ls"},
            {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "a.txt"}]},
        ),
    ):
        assert rendered(http, path, history(path, *entries)) == rendered(http, CHAT, expected)


def test_system_turn_can_clear_itself(http):
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    body = history(MESSAGES, passing)
    assert "Hurry." not in rendered(http, MESSAGES, body)
    assert "Hurry." in rendered(http, MESSAGES, body | {"messages": body["messages"][:-1]})

import asyncio
import gzip
import json
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_fill.server.api.http.body import BodyReader, parse_json
from mlx_fill.server.api.http.limits import LIMITS
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, asking, refusal, rendered


def nested(depth, leaf=0):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def tools(count, **fields):
    return [{"function": {"name": f"t{i}"} | fields} for i in range(count)]


def padded(size, start="", filler=b" "):
    body = json.dumps(asking(CHAT, unknown=start)).encode()
    return body[:-2] + filler * (size - len(body)) + body[-2:]


def with_commas(count):
    bare = sum(map(json.dumps(asking(CHAT, unknown="")).count, ",[{"))
    return asking(CHAT, unknown="," * (count - bare))


OF_SIZE = {
    "body_bytes": lambda n: padded(n, "data:image/png;base64,", b"A"),
    "text_bytes": padded,
    "commas_and_brackets": with_commas,
    "objects": lambda n: asking(CHAT, unknown=[{}] * (n - 2)),
    "nesting": lambda n: asking(CHAT, tools=tools(1, parameters={"default": nested(n - 5)})),
    "messages": lambda n: {"messages": [{"role": "user", "content": "a"}] * n},
    "parts": lambda n: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * n}]},
    "tools": lambda n: asking(CHAT, tools=tools(n)),
    "tool_name_characters": lambda n: asking(CHAT, tools=tools(1, name="a" * n)),
    "schema_bytes": lambda n: asking(CHAT, tools=tools(1, parameters={"title": "a" * (n - 12)})),
    "documents": lambda n: asking(CHAT, documents=["a"] * n),
    "choices": lambda n: asking(CHAT, n=n),
    "stop_strings": lambda n: asking(CHAT, stop=[f"#{i}" for i in range(n)]),
    "stop_characters": lambda n: asking(CHAT, stop="#" * n),
    "logit_biases": lambda n: asking(CHAT, logit_bias=dict.fromkeys(range(n), 0)),
    "top_logprobs": lambda n: asking(CHAT, logprobs=True, top_logprobs=n),
}


@pytest.mark.parametrize("limit", OF_SIZE)
def test_limit_admits_its_size_and_names_itself_beyond(http, limit):
    most = getattr(LIMITS, limit)
    body = OF_SIZE[limit](most)
    at_limit = http.post(f"{CHAT}/render", content=body if isinstance(body, bytes) else json.dumps(body))
    assert "over the limit" not in at_limit.text
    if at_limit.status_code != 200:  # It passed the limit, and is too much for this model.
        assert re.search("context_length_exceeded|template", at_limit.text)
    for size in (most + 1,) if limit == "body_bytes" else (most + 1, most * 3):
        error = refusal(
            http, CHAT, OF_SIZE[limit](size), 413 if limit in ("body_bytes", "text_bytes") else 400
        )
        assert f"'{limit}' of {most}" in error["message"]


def test_compressed_body_is_refused_by_name(http):
    response = http.post(CHAT, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert (response.status_code, "'gzip'" in response.text) == (415, True)


def test_body_without_a_length_is_held_to_the_limit(http):
    assert (
        http.post(CHAT, content=(b" " * 2**20 for _ in range(LIMITS.body_bytes // 2**20 + 1))).status_code
        == 413
    )


@pytest.mark.parametrize("path", DIALECTS)
def test_long_history_of_screenshots_is_served(http, path):
    data = "iVBORw0KGgo+/A==" * 2**16
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }[path]
    body = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [image]}] * 20}
    assert rendered(http, path, body).count("The image was left out") == 20


def test_large_bodies_take_turns_and_a_small_one_passes_them():
    async def scenario():
        reader, held, done = BodyReader(), [], asyncio.Event()

        async def hold(size):
            async def stream():
                yield bytes(size)

            async with reader.read(SimpleNamespace(headers={}, stream=stream)) as data:
                held.append(len(data))
                await done.wait()

        large = LIMITS.text_bytes + 1
        tasks = asyncio.gather(*map(hold, (large, large, large, 1)))
        await asyncio.sleep(0.01)
        assert held == [large, large, 1]
        done.set()
        await tasks
        assert held == [large, large, 1, large]

    asyncio.run(scenario())


def test_long_text_is_not_tokenized(http):
    error = refusal(http, "/tokenize", {"prompt": "a" * (LIMITS.tokenize_characters + 1)})
    assert "tokenize_characters" in error["message"]


def test_docs_state_every_limit():
    page = (Path(__file__).parents[3] / "docs/limits.md").read_text()
    stated = {
        name: int(value.replace(",", "")) for name, value in re.findall(r"\| `(\w+)` \| ([\d,]+)", page)
    }
    assert stated == asdict(LIMITS)


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff{}", b'{"top_p": NaN}', b'{"a": 1e999}', b"[" * 10**5], ids=range(7)
)
def test_body_that_is_no_json_object_is_refused(http, path, data):
    assert "JSON" in refusal(http, path, data)["message"]


@pytest.mark.parametrize("path", DIALECTS)
def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_kept(http, path):
    body = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": "a\ud83d 🙂 \\ud83d"}]}
    assert "a\ufffd 🙂 \\ud83d" in rendered(http, path, body)


@pytest.mark.parametrize("path", DIALECTS)
def test_overlong_prompt_gets_the_error_that_agents_compact_on(http, path):
    error = refusal(
        http,
        path,
        {"input" if path == RESPONSES else "messages": [{"role": "user", "content": "a b " * 30_000}]},
    )
    if path == MESSAGES:
        assert error["message"].startswith("prompt is too long")
    else:
        assert error["code"] == "context_length_exceeded"


@given(st.lists(st.text('[]{}"\\a', max_size=12), min_size=1, max_size=4))
def test_brackets_in_strings_are_not_nesting(texts):
    deepest = [*texts, nested(LIMITS.nesting - 2, texts), *texts]
    assert parse_json(json.dumps(deepest).encode()) == deepest
    with pytest.raises(ValueError, match="nesting"):
        parse_json(json.dumps([deepest]).encode())

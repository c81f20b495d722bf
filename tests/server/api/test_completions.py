import pytest
from openai.types import Completion

from tests.server.api.support import CHAT, WEATHER, asking, call, refusal, rendered, streamed, whole

PATH = "/v1/completions"


def test_completion_is_raw_text_streamed_or_whole(http):
    prompt = rendered(http, CHAT, asking(CHAT, call(city="Oslo")))
    for echo in (False, True):
        body, expected = {"prompt": [prompt], "echo": echo}, prompt * echo + call(city="Oslo")
        assert Completion.model_validate(whole(http, PATH, body)).choices[0].text == expected
        assert "".join(chunk["choices"][0]["text"] for chunk in streamed(http, PATH, body)) == expected


def test_logprobs_locate_each_token(http):
    prompt = rendered(http, CHAT, asking(CHAT, "Olá, caro"))
    choice = Completion.model_validate(whole(http, PATH, {"prompt": prompt, "logprobs": 1})).choices[0]
    offset = choice.logprobs.text_offset[choice.logprobs.tokens.index(",")]
    assert (prompt + choice.text)[offset] == ","


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [1, 2]},
        {"prompt": ["a", "b"]},
        {"suffix": "b"},
        {"best_of": 3},
        {"echo": True, "logprobs": 1},
    ],
)
def test_what_cannot_be_honoured_is_named(http, fields):
    assert refusal(http, PATH, {"prompt": "a"} | fields)["param"] == next(iter(fields))


def test_render_tokenize_and_detokenize_agree(http):
    shown = whole(http, f"{CHAT}/render", asking(CHAT, tools=[WEATHER[CHAT]]))
    assert whole(http, "/tokenize", {"prompt": shown["prompt"]})["tokens"] == shown["tokens"]
    assert whole(http, "/detokenize", {"tokens": shown["tokens"]})["prompt"] == shown["prompt"]
    assert "999999" in refusal(http, "/detokenize", {"tokens": [999_999]})["message"]

import pytest
from openai.types import Completion

from tests.server.api.support import (
    CHAT,
    WEATHER,
    asking,
    call,
    client_for,
    refusal,
    rendered,
    streamed,
    whole,
)
from tests.support.cards import make_card
from tests.support.serving import scripted_server

PATH = "/v1/completions"
MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
LINE = "total = sum(item.price * item.count for item in basket.items if item.count > 0)"


@pytest.fixture(scope="module")
def coder():
    """Writes `LINE`, and then goes on into another file."""
    card = make_card(control=MARKERS)
    with (
        scripted_server(f"{LINE}<|file_sep|>other.py", card, opener="<|fim_middle|>") as served,
        client_for(served) as client,
    ):
        yield client


def texts(completion):
    return [choice["text"] for choice in completion["choices"]]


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
        {"prompt": [1, "a"]},
        {"prompt": [1, 999_999]},
        {"prompt": [[1], [-1]]},
        {"prompt": ["a", ""]},
        {"prompt": [[]]},
        {"prompt": ["a"] * 33, "n": 2},
        {"prompt": [1] * 40_000},
        {"guided_regex": "("},
        {"suffix": "b"},
        {"best_of": 3},
        {"echo": True, "logprobs": 1},
    ],
)
def test_what_cannot_be_honoured_is_named(http, fields):
    assert refusal(http, PATH, {"prompt": "a"} | fields)["param"] == next(iter(fields))


def test_each_prompt_gets_n_choices_and_counts_once(http):
    shown = [whole(http, f"{CHAT}/render", asking(CHAT, reply)) for reply in ("One.", "And two.")]
    expected = ["One.", "One.", "And two.", "And two."]
    for form in ("prompt", "tokens"):
        body = {"prompt": [each[form] for each in shown], "n": 2, "echo": True}
        echoed = [shown[index // 2]["prompt"] + text for index, text in enumerate(expected)]
        completion = whole(http, PATH, body)
        assert texts(completion) == echoed
        assert completion["usage"]["prompt_tokens"] == sum(each["count"] for each in shown)
        assert (
            http.get("/status").json()["recent"][0]["prompt_tokens"] == completion["usage"]["prompt_tokens"]
        )
        pieces = [chunk["choices"][0] for chunk in streamed(http, PATH, body)]
        assert ["".join(p["text"] for p in pieces if p["index"] == index) for index in range(4)] == echoed
    assert whole(http, f"{PATH}/render", {"prompt": [5, 0, 7]})["tokens"] == [5, 0, 7]
    assert refusal(http, f"{PATH}/render", {"prompt": ["a", "b"]})["param"] == "prompt"


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"max_tokens": -1}, "Hello there.", "stop"),
        ({"max_tokens": 0}, "", "length"),
        ({"guided_choice": ["Hello you", "Bye"]}, "Hello you", "stop"),
        ({"grammar": 'root ::= "Hello" "!"'}, "Hello!", "stop"),
        ({"json_schema": {"const": 7}}, "7", "stop"),
    ],
)
def test_limits_and_constraints_hold(http, fields, text, reason):
    prompt = rendered(http, CHAT, asking(CHAT, "Hello there."))
    [choice] = whole(http, PATH, {"prompt": prompt} | fields)["choices"]
    assert (choice["text"].strip(), choice["finish_reason"]) == (text, reason)


def test_middle_is_guessed_from_the_code_after_it_and_ends_with_its_file(coder):
    body = {"prompt": "def cost(basket):\n    ", "suffix": f"\n\ndef tax(basket):\n    {LINE}\n"}
    assert (
        rendered(coder, PATH, body) == f"{MARKERS[0]}{body['prompt']}{MARKERS[1]}{body['suffix']}{MARKERS[2]}"
    )
    completion = whole(coder, PATH, body)
    assert (texts(completion), completion["choices"][0]["finish_reason"]) == ([LINE], "stop")
    assert completion["usage"]["fill"]["accepted"] > completion["usage"]["completion_tokens"] / 3
    assert texts(whole(coder, PATH, body | {"prompt": "", "guided_regex": ".+"})) == [LINE]


def test_prompt_with_its_own_markers_ends_only_at_its_own_stop(coder):
    body = {"prompt": "<|fim_middle|>", "suffix": ""}
    assert texts(whole(coder, PATH, body)) == [f"{LINE}other.py"]
    assert texts(whole(coder, PATH, body | {"stop": "<|file_sep|>"})) == [LINE]


def test_suffix_needs_text_that_fits_the_context(coder):
    assert refusal(coder, PATH, {"prompt": [1], "suffix": "b"})["param"] == "suffix"
    halves = dict.fromkeys(("prompt", "suffix"), "a b " * 10_000)
    assert refusal(coder, PATH, halves)["code"] == "context_length_exceeded"


def test_render_tokenize_and_detokenize_agree(http):
    shown = whole(http, f"{CHAT}/render", asking(CHAT, tools=[WEATHER[CHAT]]))
    assert whole(http, "/tokenize", {"prompt": shown["prompt"]})["tokens"] == shown["tokens"]
    assert whole(http, "/detokenize", {"tokens": shown["tokens"]})["prompt"] == shown["prompt"]
    assert "999999" in refusal(http, "/detokenize", {"tokens": [999_999]})["message"]

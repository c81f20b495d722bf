"""Cohere's formats, against their maker's parser."""

import json
import random

import pytest
from cohere_melody import PyFilter, PyFilterOptions

from mlx_fill.parsers.events import Citation, CitedResult
from mlx_fill.parsers.message import ParsedMessage
from mlx_fill.parsers.tools import Tool
from tests.parsers.support import calls_of, read, written
from tests.parsers.test_round_trip import value

WORDS = ["tide", " ", "\n", "é潮🌊", "1 < 2", "a & b", "&lt;", '"', "\\", "{x}", "0071", "<b>"]
OPTIONS = {
    "cohere_cmd3": lambda options: options.cmd3(),
    "cohere_cmd4": lambda options: options.cmd4(),
    "cohere_cmd5": lambda options: options.cmd5(),
    "cohere_cmd5_strict": lambda options: options.cmd5().cofl_nested_xml(False).cofl_decode_xml_text(True),
    "cohere_cmd5_no_escape": lambda options: (
        options.cmd5().cofl_nested_xml(False).cofl_decode_xml_text(False)
    ),
    "cohere_legacy": lambda options: options.multi_hop().stream_tool_actions(),
}


def cited_text(chance, legacy):
    pieces = []
    for _ in range(chance.randint(1, 4)):
        words = "a" + "".join(chance.choices(WORDS, k=3)) + "z"
        sources = chance.choice(["0", "0,2"] if legacy else ["0:[1]", "0:[1,2],1:[0]"])
        opening = f"<co: {sources}>" if legacy else "<co>"
        span = words.replace("<", "")  # melody loses this character in a citation.
        pieces.append(chance.choice([words, f"{opening}{span}</co: {sources}>"]))
    return " ".join(pieces)


def by_melody(name, text):
    melody = PyFilter(OPTIONS[name](PyFilterOptions()))
    results = [*map(melody.write_decoded, text), melody.flush_partials()]
    calls = {}
    for call in (call for result in results for call in result.tool_calls):
        tool, arguments = calls.get(call.index, ("", ""))
        calls[call.index] = tool + call.name, arguments + call.arguments
    citations = tuple(
        Citation(
            c.start_index,
            c.end_index,
            c.text,
            tuple(CitedResult(s.tool_call_index, n) for s in c.sources for n in s.tool_result_indices),
            c.is_thinking,
        )
        for result in results
        for c in result.citations
    )
    content, reasoning = (
        "".join(getattr(r, part) or "" for r in results) for part in ("content", "reasoning")
    )
    return content, reasoning, citations, [(tool, json.loads(text or "{}")) for tool, text in calls.values()]


@pytest.mark.parametrize("name", OPTIONS)
def test_generated_outputs_agree_with_melody(name):
    chance, legacy = random.Random(name), name == "cohere_legacy"
    for _ in range(60):
        calls = [
            (tool, {key: value(chance, WORDS, [3, 2.5, True, None]) for key in "ab"[: chance.randint(0, 2)]})
            for tool in ("tide", "moon")[: chance.randint(0, 2)]
        ]
        content = "" if calls else cited_text(chance, legacy)
        text = written(
            name, *calls, content=content, reasoning="Hm." if legacy else cited_text(chance, legacy)
        )
        text = text.replace("Grounded answer: ", "Grounded answer:")  # melody keeps this space.
        ours = read(name, text, [Tool("tide"), Tool("moon")])
        assert (ours.content, ours.reasoning, ours.citations, calls_of(ours)) == by_melody(name, text), text


def test_text_after_the_answer_is_dropped():
    assert read("cohere_cmd4", "a<|START_RESPONSE|>b<|END_RESPONSE|>c", in_reasoning=True) == ParsedMessage(
        "b", "a"
    )


def test_an_unclosed_citation_keeps_its_text_and_ends_with_its_section():
    message = read("cohere_cmd3", "<|START_THINKING|><co>a<|END_THINKING|>b <co>c</co: 1:[2]> <co>d")
    assert message == ParsedMessage(
        "b c d", "a", citations=(Citation(2, 3, "c", (CitedResult(1, 2),), False),)
    )


def test_an_empty_json_leaf_is_null():
    text = (
        '<cofl:tool_call id="0" name="clock"><cofl:value name="k" type="json"></cofl:value></cofl:tool_call>'
    )
    assert calls_of(read("cohere_cmd5", text)) == [("clock", {"k": None})]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Relevant Documents: 0\nCited Documents: 0\nAnswer: a\nGrounded answer: Answer: b",
            ParsedMessage("Answer: b"),
        ),
        ("Relevant Documents: None\nAnswer: a", ParsedMessage("a")),
        ("Plan: a\nReflection: b\nGrounded answer: c", ParsedMessage("c", "a\nb")),
        ("My Plan: Action: none", ParsedMessage("My Plan: Action: none")),
        ("Search: ebb tide ||| flood\nCork|||", ParsedMessage(search_queries=("ebb tide", "flood", "Cork"))),
    ],
)
def test_legacy_sections_open_with_words(text, expected):
    assert read("cohere_legacy", text) == expected

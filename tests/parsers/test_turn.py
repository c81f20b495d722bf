"""Reasoning, content, the prompt's tail, control tokens and the position."""

import re
from dataclasses import replace
from functools import partial

import pytest

from mlx_fill.configs.format import ContentMarkers, Format
from mlx_fill.parsers import Parser, parse
from mlx_fill.parsers.detect.spans import TAG
from mlx_fill.parsers.events import Position, Section, Text
from mlx_fill.parsers.message import ParsedMessage, collect
from mlx_fill.parsers.read.syntax import strings_of
from tests.parsers.support import FORMATS, TOOLS, calls_of, read, stream, written

CORK = ("tide", {"port": "Cork"})
CALL = written("qwen_xml", CORK)
HEADER = "<|im_start|>assistant\n"


def position_after(text, name="qwen_xml", **options):
    parser = Parser(FORMATS[name], TOOLS, **options)
    for character in text:
        parser.feed(character)
    return parser.position


def test_only_what_could_begin_a_marker_is_held_back():
    parser = Parser(FORMATS["hermes"], TOOLS)
    assert parser.feed("a < b <tool") == [Text("a < b")]
    assert parser.feed("s <") == [Text(" <tools")]
    assert parser.finish() == [Text(" <")]
    assert parser.feed("late") == parser.finish() == []


def test_raw_text_is_left_as_it_is():
    assert read(None, f" <think>{CALL}\n") == ParsedMessage(f" <think>{CALL}\n")


def test_whitespace_is_kept_on_request():
    assert read("hermes", "<think>\na\n</think>\n\nb\n", trim=False) == ParsedMessage("\n\nb\n", "\na\n")


def test_text_on_both_sides_of_a_call_stays_apart():
    assert read("qwen_xml", f"Before.\n\n{CALL}\n\nAfter.\n").content == "Before.\n\nAfter."


@pytest.mark.parametrize("thought", [CALL, CALL + " Or not.", CALL[: CALL.index("rk")]])
def test_a_call_in_reasoning_that_closes_is_only_a_thought(thought):
    message = read("qwen_xml", f"<think>{thought}</think>{written('qwen_xml', ('save', {'path': 'a'}))}")
    assert (message.reasoning, calls_of(message)) == (thought, [("save", {"path": "a"})])


def test_calls_in_reasoning_are_real_only_if_the_model_ends_the_turn_there():
    text = f"Both.\n{CALL}\n{CALL}"
    assert calls_of(read("qwen_xml", text, in_reasoning=True)) == [CORK, CORK]
    assert read("qwen_xml", text, in_reasoning=True, truncated=True) == ParsedMessage(reasoning=text)


@pytest.mark.parametrize("text", [f"Like so:\n```xml\n{CALL}\n```", f"Write `{CALL}` for that."])
def test_a_call_in_code_is_an_example(text):
    assert read("qwen_xml", text) == ParsedMessage(text)


@pytest.mark.parametrize(
    ("name", "tail", "text", "expected"),
    [
        ("hermes", HEADER, "\n<think>a</think>b", ParsedMessage("b", "a")),
        ("hermes", HEADER + "<think>\n", "\na</think>b", ParsedMessage("b", "a")),
        ("hermes", HEADER + "<think>\n", "<think>a</think>b", ParsedMessage("b", "a")),
        ("hermes", HEADER + "<think>\n\n</think>\n\n", " a", ParsedMessage("a")),
        ("hermes", HEADER + "The tide is", " high", ParsedMessage(" high")),
        ("hermes", HEADER + "<think>a</think>def f():\n", "    pass", ParsedMessage("    pass")),
        ("hermes", HEADER + "<think>It is", " late</think> b", ParsedMessage("b", " late")),
        ("hermes", HEADER + "Write `<think>`", " first", ParsedMessage(" first")),
        ("llama3", "<|start_header_id|>assistant<|end_header_id|>\n\n", " a", ParsedMessage("a")),
        ("minimax", "]~b]ai\n", " a", ParsedMessage("a")),
        ("gemma4", "<|turn>model\n<|channel>thought\n", "a<channel|>b", ParsedMessage("b", "a")),
        (
            "kimi_k3",
            "<|open|>think<|sep|>",
            "a<|open|>response<|sep|>b<|close|>message<|sep|>c",
            ParsedMessage("b", "a"),
        ),
        (
            "kimi_k3",
            "<|open|>think<|sep|>a<|close|>think<|sep|><|open|>response<|sep|>b",
            " c",
            ParsedMessage(" c"),
        ),
        ("cohere_cmd4", "<|CHATBOT_TOKEN|><|START_THINKING|><|END_THINKING|>", "a", ParsedMessage("a")),
    ],
)
def test_the_prompts_tail_gives_the_starting_state(name, tail, text, expected):
    assert read(name, text, prompt_tail=tail) == expected


@pytest.mark.parametrize("cut", [len("<tool_call>"), CALL.index("rk")])
def test_a_call_that_the_prompt_began_is_reported_whole(cut):
    assert calls_of(read("qwen_xml", CALL[cut:], prompt_tail=HEADER + CALL[:cut])) == [CORK]


def test_a_marker_that_is_a_control_token_counts_only_as_that_token():
    special = frozenset({"<|tool_call>", "<tool_call|>", '<|"|>', "<pad>"})
    spelled = '<|tool_call>call:clock{}<tool_call|> <|"|>}'
    pieces = [spelled, "<pad>", "<|tool_call>", "call:tide{port:", '<|"|>', spelled, "<pad>", '<|"|>', "}"]
    message = collect(stream("gemma4", [*pieces, "<tool_call|>"], special=special))
    assert (message.content, calls_of(message)) == (spelled, [("tide", {"port": spelled + "<pad>"})])


@pytest.mark.parametrize("name", FORMATS)
def test_control_tokens_give_the_same_message_as_their_text(name):
    text = written(name, CORK, ("clock", {}), content="Looking.", reasoning="Which port?")
    pieces = re.split(f"({TAG})", text)
    special = frozenset(pieces[1::2]) & set(re.findall(TAG, " ".join(strings_of(FORMATS[name]))))
    assert collect(stream(name, pieces, special=special)) == read(name, text)


def test_a_marker_that_the_prompt_began_is_finished_by_the_reply():
    format = Format(name="", content=ContentMarkers(open=">>>all\n"))
    assert read(format, "all\nHello", prompt_tail=HEADER + ">>>").content == "Hello"
    assert read(format, "Hello", prompt_tail=HEADER + ">>>").content == "Hello"


def test_tag_names_between_control_tokens_stay_ordinary_words():
    special = frozenset({"<|open|>", "<|close|>", "<|sep|>"})
    pieces = ["I think", "<|close|>", "th", "ink", "<|sep|>", "tools <|close|>message<|sep|>"]
    events = stream("kimi_k3", pieces, special=special, prompt_tail="<|open|>think<|sep|>")
    assert collect(events) == ParsedMessage("tools <|close|>message<|sep|>", "I think")


def test_the_position_follows_a_call_character_by_character():
    text = written("qwen_xml", ("tide", {"port": "Cork", "days": 2}))
    changes = {}
    for length in range(len(text) + 1):
        changes.setdefault(position_after(text[:length]), text[:length][-11:])
    in_call = partial(Position, Section.CALL, True, opener="<tool_call>")
    assert changes == {
        Position(Section.CONTENT, True): "",
        in_call(): "<tool_call>",
        in_call(0, "tide"): "ction=tide>",
        in_call(0, "tide", (), "port"): "meter=port>",
        in_call(0, "tide", ("port",)): "<parameter=",
        in_call(0, "tide", ("port",), "days"): "meter=days>",
        in_call(1): "</function>",
        Position(Section.CONTENT, True, 1): "/tool_call>",
    }


@pytest.mark.parametrize("name", FORMATS)
def test_inside_a_value_the_position_names_the_tool_and_the_key(name):
    text = written(name, ("clock", {}), ("save", {"path": "a", "text": "Cork"}))
    position = position_after(text[: text.index("rk")], name)
    assert position.opener and position.opener in text
    assert replace(position, opener="") == Position(Section.CALL, True, 1, "save", ("path",), "text")


@pytest.mark.parametrize(
    "before", ["<think>", "```\n", "~~~\n", "Use `", 'Say "', "> ", "<tool_call>\n<function=tide>?\n"]
)
def test_nothing_is_proven_where_markup_may_be_quoted_or_has_failed(before):
    assert not any(position_after(before + CALL[:cut]).proven for cut in range(len(CALL)))


def test_a_closed_fence_proves_nothing_against_a_call():
    assert position_after("```\ncode\n```\n<tool_call>").proven


@pytest.mark.parametrize(
    ("name", "opener", "rest"),
    [("qwen_xml", "I will <tool_call>", "<function=tide>"), ("llama3", '{"name": ', '"tide"')],
)
def test_an_opener_that_may_be_prose_is_proven_by_the_name(name, opener, rest):
    before, after = (replace(position_after(text, name), opener="") for text in (opener, opener + rest))
    assert before == Position(Section.CALL, False)
    assert after == Position(Section.CALL, True, 0, "tide")


def test_a_whole_text_is_parsed_in_one_step():
    assert calls_of(parse(CALL, FORMATS["qwen_xml"], TOOLS)) == [CORK]


ENVELOPE = '{"name": "tide", "arguments": {"port": "Cork"}}'


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tail", ["```json\n", "Here:\n```json\n", "`"])
def test_json_in_code_that_the_prompt_opened_is_content(name, tail):
    assert read(name, ENVELOPE + "\n```", prompt_tail=HEADER + tail) == ParsedMessage(ENVELOPE + "\n```")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("language", ["json", ""])
def test_an_answer_that_is_one_fenced_json_call_is_that_call(name, language):
    message = read(name, written(name, content=f"```{language}\n{ENVELOPE}\n```\n", reasoning="Hm."))
    assert (message.content, calls_of(message)) == ("", [CORK])


@pytest.mark.parametrize(
    "text",
    [
        f"Like so:\n```json\n{ENVELOPE}\n```",
        f"```json\n{ENVELOPE}\n```\nThat is how.",
        f"```json\n{ENVELOPE}\n{ENVELOPE}\n```",
        f"```python\n{ENVELOPE}\n```",
        f"```json\n{ENVELOPE.replace('tide', 'moon')}\n```",
        '```json\n{"name": "tide"}\n```',
    ],
)
def test_any_other_fence_is_content(text):
    assert read("hermes", text) == ParsedMessage(text)


def test_a_fence_that_is_no_call_streams():
    assert Parser(FORMATS["hermes"], TOOLS).feed('```json\n{"port": 1') == [Text('```json\n{"port": 1')]

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import Text
from mlx_fill.parsers.message import collect
from tests.parsers.support import FORMATS, TOOLS, read, stream, written


@pytest.mark.parametrize(
    ("stop", "text", "before", "matched"),
    [
        (["world", "lo"], "hello world", "hel", "lo"),
        (["bc", "abcd"], "xabcde", "x", "abcd"),
        (["bc", "abcd"], "xabc", "xa", "bc"),
        (["aab"], "aaab", "a", "aab"),
        (["END"], "one \nEND two", "one \n", "END"),
        (["\n"], "one\ntwo", "one", "\n"),
        (["END", ""], "one EN", "one EN", ""),
    ],
)
@pytest.mark.parametrize("name", [None, "hermes"])
def test_the_earliest_stop_ends_the_text(name, stop, text, before, matched):
    assert read(name, text, stop=stop).content == before
    assert read(name, text, stop=stop, keep_stop=True).content == before + matched


def test_the_stop_is_reported_and_nothing_follows_it():
    parser = Parser(None, stop=["END"])
    assert (parser.feed("a E"), parser.stopped) == ([Text("a ")], None)
    assert (parser.feed("ND b"), parser.stopped) == ([], "END")
    assert parser.feed("c") == parser.finish() == []


def test_a_stop_cuts_a_call_off_unless_it_is_the_closing_marker():
    text = written("glm", ("tide", {"port": "Cork", "days": 2}))
    assert not read("glm", text, stop=["<arg_key>days"]).calls
    assert len(read("glm", text, stop=["</tool_call>"]).calls) == 1


def test_a_control_token_that_was_held_for_a_stop_is_still_a_marker():
    options = {"special": frozenset({"</think>"}), "stop": [">>"], "in_reasoning": True}
    assert collect(stream("hermes", ["a", "</think>", "b"], **options)).content == "b"


def test_nothing_is_proven_while_text_is_held_for_a_stop():
    parser = Parser(FORMATS["hermes"], TOOLS, stop=["`!"])
    parser.feed("`")
    assert not parser.position.proven


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "llama3"])
def test_a_stop_does_not_fire_inside_reasoning(name):
    message = read(name, written(name, content="High END low", reasoning="One END two"), stop=["END"])
    assert (message.reasoning, message.content) == ("One END two", "High ")


@pytest.mark.parametrize(
    ("name", "text", "stop"),
    [
        ("hermes", "<think>\na\nb\n</think>\n\nc\nd", "\n"),
        ("hermes", "<think>a\nb</think>c<d", "<"),
        ("hermes", "<think>a\nb</think>cthink", "think"),
        ("gemma4", "<|channel>thought\na\nb<channel|>c\nd", "\n"),
    ],
)
def test_a_stop_does_not_fire_in_the_markup_around_reasoning(name, text, stop):
    message = read(name, text, stop=[stop])
    assert (message.reasoning, message.content) == ("a\nb", "c")

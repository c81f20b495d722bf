"""What becomes of calls that are cut off, malformed, undeclared or only a little wrong."""

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, ValueDelta
from mlx_fill.parsers.tools import Tool
from tests.parsers.support import FORMATS, TOOLS, calls_of, read, stream, written

CORK = ("tide", {"port": "Cork"})
every_format = pytest.mark.parametrize("name", FORMATS)


def without_end(name, text):
    return text.removesuffix("".join(FORMATS[name].end[:1]))


@every_format
def test_reasoning_content_and_calls_are_told_apart(name):
    message = read(name, written(name, CORK, ("clock", {}), content="Looking.", reasoning="Which port?"))
    assert (message.content, calls_of(message)) == ("Looking.", [CORK, ("clock", {})])
    assert message.reasoning == ("" if name == "llama3" else "Which port?")


@every_format
def test_a_long_string_streams_as_it_is_written(name):
    text = written(name, ("save", {"text": "rope " * 100 + "END"}))
    events = Parser(FORMATS[name], TOOLS).feed(text[: text.index("END")])
    assert "".join(e.text for e in events if isinstance(e, ArgumentsDelta)) == '{"text": "' + "rope " * 100


@every_format
def test_a_call_cut_off_anywhere_is_whole_or_absent_and_never_an_answer(name):
    call = ("tide", {"port": "Cork", "days": 12})
    text = without_end(name, written(name, call))
    for cut in range(text.index("Cork"), len(text)):
        message = read(name, text[:cut], truncated=True)
        assert calls_of(message) in ([], [call] if cut > text.index("12") + 2 else [])
        assert message.content == ""


@every_format
def test_a_started_call_that_is_cut_off_ends_as_incomplete(name):
    text = written(name, CORK)
    assert stream(name, [text[: text.index("rk")]], truncated=True)[-1] == CallEnd(0, complete=False)


@every_format
@pytest.mark.parametrize("tools", [(), [Tool("other")]], ids=["no tools", "other tools"])
def test_a_call_to_no_declared_tool_is_content(name, tools):
    text = written(name, CORK)
    message = read(name, text, tools)
    assert not message.calls
    assert message.content == without_end(name, text).strip()


@every_format
def test_an_undeclared_call_does_not_take_its_neighbours_with_it(name):
    message = read(name, written(name, CORK, ("moon", {"phase": "full"}), ("clock", {})))
    assert calls_of(message) == [CORK, ("clock", {})]
    assert "moon" in message.content and "full" in message.content and "Cork" not in message.content


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"port": "Cork"}, "name": "tide"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": "{\\"port\\": \\"Cork\\"}"}</tool_call>'),
        ("hermes", "<tool_call>{'name': 'tide', 'parameters': {'port': 'Cork',},}</tool_call>"),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}}\n</tool_call>'),
        ("hermes", '<tool_call>[{"name": "tide", "arguments": {"port": "Cork"}}]</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}'),
        ("hermes", '{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'),
        ("llama3", '{"type": "function", "name": "tide", "parameters": {"port": "Cork"}}<|eom_id|>'),
        ("mistral", '[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Cork"}, "id": "a1b2c3d4e"}]'),
        ("mistral", '[TOOL_CALLS]tide{"port": "Cork"}'),
        ("harmony", '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Cork"}'),
        (
            "kimi_k2",
            '<|tool_call_begin|> tide:3 <|tool_call_argument_begin|> {"port": "Cork"} <|tool_call_end|>',
        ),
        ("qwen_xml", "<function=tide><parameter=port>Cork</parameter></function></tool_call>"),
        ("qwen_xml", "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</function>\n</tool_call>"),
        ("qwen_xml", "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n</tool_call>"),
        (
            "qwen_xml",
            "<tool_call>\r\n<function=tide>\r\n<parameter=port>\r\nCork\r\n</parameter>\r\n</function>",
        ),
        ("minimax", "<invoke name=tide><parameter name='port'>Cork</parameter></invoke>"),
        ("gemma4", "<|tool_call>call:tide{port: Cork}<tool_call|>"),
        ("gemma4", '<|tool_call>call:tide{"port": "Cork"}<tool_call|>'),
        ("pythonic", '[tide(port = """Cork""")]'),
        (
            "poolside",
            "<tool_call>tide\nso <arg_key>port</arg_key> is <arg_value>Cork</arg_value> ok</tool_call>",
        ),
        ("poolside", "<tool_call>tide<arg_key>a</arg_key><arg_key>port</arg_key><arg_value>Cork</arg_value>"),
        (
            "poolside",
            "<tool_call>tide<arg_value>x</arg_value><arg_key>port</arg_key><arg_value>Cork</arg_value>",
        ),
        (
            "glm",
            "<tool_call>tide<arg_key>port</arg_key><arg_value>Cork</arg_value><arg_key>a</arg_key></tool_call>",
        ),
    ],
)
def test_a_slip_that_leaves_no_doubt_is_still_the_call(name, text):
    message = read(name, text)
    assert (calls_of(message), message.content) == ([CORK], "")


def test_a_forgotten_closing_tag_is_supplied_at_the_next_declared_key():
    text = "<function=tide>\n<parameter=port>\nCork\n<parameter=days>\n2\n</parameter>\n</function>"
    assert calls_of(read("qwen_xml", text)) == [("tide", {"port": "Cork", "days": 2})]


def test_a_key_without_a_value_does_not_leak_into_the_next_call():
    text = "<tool_call>tide<arg_key>port</arg_key></tool_call>"
    text += "<tool_call>tide<arg_value>x</arg_value></tool_call>"
    assert calls_of(read("poolside", text)) == [("tide", {}), ("tide", {})]


def test_escaped_names_and_keys_are_unescaped():
    text = (
        '<|open|>call tool="a&amp;b"<|sep|><|open|>argument key="&quot;k"<|sep|>&amp;<|close|>argument<|sep|>'
    )
    assert calls_of(read("kimi_k3", text, [Tool("a&b")])) == [("a&b", {'"k': "&amp;"})]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": True, "b": None, "c": (1, .5)}', {"a": True, "b": None, "c": [1, 0.5]}),
        ('{"a": "raw\nline\t"}', {"a": "raw\nline\t"}),
        (r'{"a": "\d+ \' \u00e9 \ud83c\udf0a \ud83c \u12"}', {"a": "\\d+ ' é 🌊 \ufffd \\u12"}),
        ('{"a": 1e999}', {"a": "1e999"}),
        ("null", {}),
        ('""', {}),
    ],
)
def test_loose_json_is_made_valid(arguments, expected):
    assert calls_of(read("mistral", f"[TOOL_CALLS]clock[ARGS]{arguments}")) == [("clock", expected)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "tide", "arguments": {"port": "Co"rk"}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork'),
        ("hermes", '<tool_call>\n{"name": "tide", "port": "Cork"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "tide", "arguments": [1]}\n</tool_call>'),
        ("hermes", "Wrap calls in <tool_call> and </tool_call>, or end with <tool_"),
        ("hermes", 'One looks like\n{"name": "tide", "arguments": {}}'),
        ("llama3", '{"name": "tide", "height": 4}'),
        ("mistral", '[TOOL_CALLS]tide[ARGS]{"a": ' + "[" * 2000),
        ("qwen_xml", "<tool_call>\n<function=tide>\nCork, please\n</function>\n</tool_call>"),
        ("pythonic", "[tide(port=somewhere)]"),
        ("pythonic", "[tide tables](https://example.com)"),
    ],
)
def test_what_breaks_down_comes_back_as_text(name, text):
    message = read(name, text)
    assert (message.content, message.calls) == (text, ())


@every_format
def test_a_mention_of_the_opener_does_not_swallow_the_call_after_it(name):
    text = written(name, CORK)
    mention = f"I use {text[: text.index('tide')]} here and now.\n"
    assert calls_of(read(name, mention.replace('"', "").replace("`", "") + text)) == [CORK]


def test_a_good_call_after_a_broken_one_is_read():
    broken = '<tool_call>{"name": "tide", "arguments": {port}}</tool_call>'
    message = read("hermes", broken + written("hermes", CORK))
    assert (message.content, calls_of(message)) == (broken, [CORK])


def test_deltas_name_their_argument_on_request():
    text = written("qwen_xml", ("tide", {"port": "Cork", "days": 2}))
    values = {}
    for event in stream("qwen_xml", text, by_key=True):
        if isinstance(event, ValueDelta):
            values[event.key] = values.get(event.key, "") + event.text
    assert values == {"port": '"Cork"', "days": "2"}
    assert not any(isinstance(event, ValueDelta) for event in stream("qwen_xml", text))

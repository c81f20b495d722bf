"""A slip is mended only where it has one reading. Anything else arrives as written, or as text."""

import json

import pytest

from mlx_fill.parsers.tools import Tool
from tests.parsers.support import FORMATS, SHARED, STRING, calls_of, needs_shared, read, written

INTEGER = {"type": "integer"}
TYPED = [  # The schema, what the model writes, what the client gets.
    (STRING, 4417, "4417"),
    (STRING, 2.5, "2.5"),
    (INTEGER, "250", 250),
    ({"type": "number"}, "-3", -3),
    ({"type": "boolean"}, "true", True),
    ({"type": "array", "items": STRING}, '["a", 7]', ["a", "7"]),
    ({"type": "array", "items": INTEGER}, ["1", 2], [1, 2]),
    ({"type": "object", "properties": {"n": INTEGER}}, '{"n": "1"}', {"n": 1}),
    ({"type": "object", "properties": {"id": STRING}}, {"id": 7}, {"id": "7"}),
    (INTEGER | {"maximum": 100}, 250, 250),
    (INTEGER, 2.5, 2.5),
    (INTEGER, 10**400, 10**400),
    (INTEGER, "0071", "0071"),
    (INTEGER, "5%", "5%"),
    ({"type": "array"}, "Cork", "Cork"),
]


def hermes(arguments, name="save"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def one_key(schema):
    return [Tool("f", parameters={"properties": {"k": schema}})]


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_takes_its_schemas_type_only_where_that_loses_nothing(name):
    for schema, value, expected in TYPED:
        message = read(name, written(name, ("f", {"k": value})), one_key(schema))
        assert repr(calls_of(message)) == repr([("f", {"k": expected})])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "1.10", "1.10"),
        (STRING, "0071", "0071"),
        (STRING, "null", None),
        (STRING, '{"a": 1}', {"a": 1}),
        (INTEGER, '"2.5"', "2.5"),
        (INTEGER, '"null"', "null"),
        (INTEGER, '""', ""),
        ({"type": ["string", "integer"]}, '"7"', "7"),
        ({"type": ["string", "integer"]}, "7", 7),
    ],
)
def test_json_keeps_what_its_spelling_says(schema, text, expected):
    message = read("hermes", hermes(f'{{"k": {text}}}', "f"), one_key(schema))
    assert repr(calls_of(message)) == repr([("f", {"k": expected})])


@pytest.mark.parametrize(
    "envelope",
    [
        '{"arguments": {"port": 7, "days": "2"}, "name": "tide"}',
        '{"name": "tide", "arguments": "{\\"port\\": 7, \\"days\\": \\"2\\"}"}',
        '{"name": "tide", "arguments": {"port": 7}, "days": "2", "required": []}',
    ],
)
def test_arguments_are_typed_wherever_the_envelope_has_them(envelope):
    assert calls_of(read("hermes", f"<tool_call>{envelope}</tool_call>")) == [
        ("tide", {"port": "7", "days": 2})
    ]


def with_loose_quotes(name, text):
    """A call whose string has lost the backslashes before its quotes."""
    spelled = json.dumps(text).replace('\\"', '"')
    call = written(name, ("save", {"path": "a", "text": "TEXT"}))
    return call.replace('"TEXT"', spelled).replace("'TEXT'", spelled)


ESCAPING = ["hermes", "llama3", "mistral", "cohere_cmd3", "cohere_legacy", "kimi_k2", "harmony", "pythonic"]


@pytest.mark.parametrize("name", ESCAPING)
@pytest.mark.parametrize("text", ['print("ready")\nrun()', 'rm -r build/"old copy"', 'f("a", d["b"])'])
def test_a_pair_of_unescaped_quotes_is_part_of_the_string(name, text):
    assert calls_of(read(name, with_loose_quotes(name, text))) == [("save", {"path": "a", "text": text})]


@pytest.mark.parametrize("name", ESCAPING)
@pytest.mark.parametrize(
    "text",
    ['5" nails', 'echo "}" x', 'echo "}}" x', 'a"}}]\nb', 'f(")") x', 'x = {"a": "b"}', 'a", "b', 'a" + "b'],
)
def test_any_other_unescaped_quote_gives_text_and_never_a_shorter_string(name, text):
    message = read(name, with_loose_quotes(name, text))
    assert not message.calls and "save" in message.content


@pytest.mark.parametrize("arguments", ['{"path": "a/" "text": "b"}', '{"path": "a, "text": "b"}'])
def test_a_missing_comma_or_quote_does_not_join_two_arguments(arguments):
    assert not read("hermes", hermes(arguments)).calls


def test_a_second_set_of_arguments_is_not_dropped():
    assert not read("hermes", hermes('{"path": "a"}, "parameters": {"path": "b"}')).calls


# In pythonic, only the next call's whole name shows that a string in single quotes has ended.
@pytest.mark.parametrize("name", [name for name in ESCAPING if name != "pythonic"])
def test_a_call_stays_whole_wherever_the_next_is_cut_off(name):
    first = ("tide", {"port": "Cork"})
    text = written(name, first, ("save", {"path": "Zed"}))
    for cut in range(text.index("Cork") + len('Cork"}}'), text.index("Zed")):
        assert calls_of(read(name, text[:cut], truncated=True)) == [first], text[:cut]


def test_prose_after_a_call_with_no_closing_marker_leaves_it_whole():
    message = read("mistral", '[TOOL_CALLS]tide[ARGS]{"port": "Cork"}\nI asked for "Cork".')
    assert (calls_of(message), message.content) == ([("tide", {"port": "Cork"})], 'I asked for "Cork".')


@pytest.mark.parametrize(
    ("name", "close", "place"),
    [
        ("qwen_xml", "</parameter>\n", 1),
        ("qwen_xml", "</parameter>\n", 2),
        ("glm", "</arg_value>", 1),
        ("glm", "</arg_value>", 2),
        ("minicpm", "</param>", 2),
    ],
)
def test_a_missing_closing_tag_does_not_swallow_the_next_argument_or_call(name, close, place):
    calls = [("tide", {"days": 2, "port": "Cork"}), ("save", {"path": "a"})]
    parts = written(name, *calls).split(close)
    assert calls_of(read(name, close.join(parts[:place]) + close.join(parts[place:]))) == calls


@needs_shared
def test_reported_calls_keep_their_meaning():
    for case in map(json.loads, (SHARED / "cases/meaning.jsonl").read_text().splitlines()):
        format = {"qwen-2.5": "hermes", "qwen-3-coder": "qwen_xml", "openai-gpt-oss": "harmony"}[
            case["template"]
        ]
        message = read(format, case["output"], [Tool(**tool["function"]) for tool in case["tools"]])
        calls = [{"name": name, "arguments": arguments} for name, arguments in calls_of(message)]
        assert calls in case["right"] and (calls or message.content == case["output"]), case["id"]

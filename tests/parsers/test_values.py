import pytest

from mlx_fill.parsers import Parser
from mlx_fill.parsers.tools import Tool
from tests.parsers.support import FORMATS, calls_of, read

OPTIONAL = {"type": ["string", "null"]}


def tools(schema):
    return [Tool("f", parameters={"properties": {} if schema is None else {"k": schema}})]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "0071", "0071"),
        ({"type": "string"}, '"false"', '"false"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        (OPTIONAL, "4821", "4821"),
        (OPTIONAL, "None", None),
        ({"type": ["string", "number"]}, " 4 ", 4),
        ({"type": ["string", "number"]}, "4 knots", "4 knots"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (1, None), 2: 'it\\'s'}", {"a": [1, None], "2": "it's"}),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({}, "False", False),
        (None, "False", "False"),
        (None, "[1, 2]", [1, 2]),
        (None, "", ""),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_schema_gives_the_type(schema, text, expected):
    message = read(
        "glm", f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>", tools(schema)
    )
    assert repr(calls_of(message)) == repr([("f", {"k": expected})])


@pytest.mark.parametrize(
    ("schema", "word", "expected"),
    [
        (None, "true", "7"),
        (None, "false", 7),
        ({"type": "integer"}, "true", 7),
        ({"type": "string"}, "false", "7"),
    ],
)
def test_a_type_word_decides_only_where_the_schema_does_not(schema, word, expected):
    text = f'<｜DSML｜invoke name="f"><｜DSML｜parameter name="k" string="{word}">7</｜DSML｜parameter>'
    assert calls_of(read("deepseek_dsml", text, tools(schema))) == [("f", {"k": expected})]


@pytest.mark.parametrize("schema", [None, OPTIONAL])
def test_a_value_streams_once_it_can_only_be_a_string(schema):
    events = Parser(FORMATS["glm"], tools(schema)).feed(
        "<tool_call>f<arg_key>k</arg_key><arg_value>High water"
    )
    assert events[-1].text == '{"k": "High water'

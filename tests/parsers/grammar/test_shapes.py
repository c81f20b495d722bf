"""What a schema allows stays legal, what it forbids does not, and what cannot be enforced is named."""

import json
import random
from contextlib import nullcontext
from string import ascii_lowercase

import pytest

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.values.conversation import AnswerSchema, RequestError, ToolChoice
from tests.parsers.grammar.support import closed, rig
from tests.parsers.support import calls_of, written

KINDS = ["hermes", "qwen_xml", "glm", "gemma4", "pythonic", "cohere_cmd5", "cohere_cmd5_strict", "minimax_m3"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def takes(name, schema, arguments, strict=True):
    """A tool that is not strict is held to its schema only where the call is forced."""
    choice = ToolChoice("auto" if strict else "required")
    run = rig(name).start(tools=(Tool("act", parameters=schema, strict=strict),), tool_choice=choice)
    if not run.accepts(written(name, ("act", arguments)) + "<|im_end|>"):
        return False
    assert calls_of(run.message) == [("act", arguments)]
    return True


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGER, [0, -12], [1.5, "x", [1]]),
        ({"type": "number", "minimum": 2}, [2, 7.25], [1.5]),
        ({"type": "int"}, [3], ["x"]),
        ({"enum": ["on", "off", 3]}, ["on", 3], ["of", 4]),
        ({"enum": [1, 2, 3, "a", "bc"], "minimum": 2, "maxLength": 1}, [2, 3, "a"], [1, "bc"]),
        ({"enum": ["on", "off"], "format": "date"}, ["on", "off"], ["of"]),
        ({"anyOf": [{"enum": ["on"]}, {"type": "boolean"}]}, ["on", False], ["x"]),
        ({"type": "string", "pattern": "b/\\d"}, ["ab/1c"], ["b/"]),
        ({"type": "string", "maxLength": 3}, ["", "a\nb", '"&<', "🌊é"], ["four"]),
        ({"type": ["string", "integer"]}, ["0071", 71, "{a"], []),
        (
            {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
            [[1, 2], [1, 2, 3]],
            [[1], [1] * 4],
        ),
        ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1, "b": 2}], [{"a": "x"}]),
        (closed(["a"], a=INTEGER, b=STRING), [{"a": 1}, {"b": "x", "a": 1}], [{"b": "x"}, {"a": 1, "c": 2}]),
        ({}, ["x", 1, {"a": [1, {"b": "c"}]}], []),
    ],
)
def test_a_value_is_legal_exactly_if_its_schema_has_it(name, schema, good, bad):
    # No grammar can close a tag with an undeclared key, so a strict tool has none in that format.
    strict = not (name == "minimax_m3" and (not schema or schema.get("additionalProperties")))
    verdicts = [takes(name, closed(v=schema), {"v": value}, strict) for value in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("name", KINDS)
def test_undeclared_keys_are_legal_where_the_schema_allows_them_and_stand_in_for_no_other(name):
    schema = {"properties": {"path": STRING, "line": INTEGER}, "required": ["path"]}
    assert takes(name, schema, {"path": "a", "pat": "x", "paths": "y"}, strict=False)
    assert not takes(name, schema, {"pat": "x", "path": "a"})
    assert not takes(name, schema, {"pat": "x"})
    assert not takes(name, schema, {"path": "a", "line": "x"})
    assert not takes(name, schema | {"additionalProperties": False}, {"path": "a", "more": "x"})


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize("count", [20, 64, 100])
def test_many_required_keys_come_in_any_order(name, count):
    keys = [f"key{number}" for number in range(count)]
    schema, shuffled = closed(**dict.fromkeys(keys, STRING)), random.Random(0).sample(keys, count)
    assert takes(name, schema, dict.fromkeys(shuffled, "x"), strict=False)
    for strict in (False, True):
        assert takes(name, schema, dict.fromkeys(keys, "x"), strict)
        assert not takes(name, schema, dict.fromkeys(keys[1:], "x"), strict)
        assert not takes(name, schema, dict.fromkeys(keys[:-1], "x"), strict)


@pytest.mark.parametrize("name", ["qwen_xml", "minimax", "cohere_cmd5_no_escape"])
@pytest.mark.parametrize("around", ["a{}", "{}{}b", "x\n{}\ny", "  {}\n<b>"])
def test_a_raw_string_may_hold_its_closing_tag(name, around):
    text = around.replace("{}", rig(name).format.calls[0].arguments.close[0].strip())
    for arguments in ({"text": text, "path": "a"}, {"path": "a", "text": text}):
        assert takes(name, closed(path=STRING, text=STRING), arguments)


@pytest.mark.parametrize(
    ("given", "turn", "instead"),
    [("path", "</", "<parameter=line>"), ("line>\n1\n</parameter>\n<parameter=path", "<p", "</function>")],
)
def test_a_model_is_turned_at_the_first_token_of_markup_that_the_schema_forbids(given, turn, instead):
    def begun():
        run = rig("qwen_xml").start(
            tools=(Tool("act", parameters=closed(path=STRING, line=INTEGER), strict=True),)
        )
        assert run.accepts(f"<tool_call>\n<function=act>\n<parameter={given}>\na\n</parameter>\n")
        return run

    assert not begun().accepts(turn)
    assert begun().accepts(instead)


BEYOND = [
    ("not", {"type": "integer", "not": {"const": 1}}, 1),
    ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1]),
    ("pattern", {"type": "string", "pattern": "(?=a)b", "maxLength": 3}, "x"),
    ("format", {"type": "string", "format": "sonnet", "maxLength": 3}, "x"),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1),
    ("multipleOf", {"type": "integer", "multipleOf": 10**9 + 7}, 1),
    ("pattern", STRING | {"maxLength": 7, "allOf": [{"pattern": f"[1{c}]"} for c in ascii_lowercase]}, "1"),
    ("$ref", {"type": "integer", "$ref": "#/$defs/Gone"}, 1),
    ("maximum", {"type": "integer", "minimum": 3, "maximum": 1}, 3),
]


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(
    ("keyword", "schema", "loose"), BEYOND, ids=lambda value: value if isinstance(value, str) else ""
)
def test_a_keyword_beyond_grammars_is_named_if_strict_and_otherwise_loosened_alone(
    name, keyword, schema, loose
):
    whole = closed(v=schema, n=INTEGER)
    for param, fields in (
        ("tools", {"tools": (Tool("act", parameters=whole, strict=True),)}),
        ("response_format", {"answer": AnswerSchema(whole, strict=True)}),
    ):
        with pytest.raises(RequestError) as refusal:
            rig(name).start(**fields)
        assert (refusal.value.param, repr(keyword) in str(refusal.value)) == (param, True)
    for arguments, legal in (
        ({"v": loose, "n": 1}, True),
        ({"v": "too long", "n": 1}, False),
        ({"v": loose}, False),
    ):
        assert (
            rig(name).start(answer=AnswerSchema(whole)).accepts(json.dumps(arguments) + "<|im_end|>") == legal
        )


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "cohere_cmd5"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
        {"type": "array"},
        {"properties": [], "required": "v", "additionalProperties": 3},
        {"properties": {"v": False, "w": 3, "": {"enum": []}}, "required": ["v", 1]},
        {"properties": {"v": {"type": "array", "items": False, "minItems": 2, "maxItems": 2**60}}},
        {"properties": {"v": {"type": "string", "minLength": 5, "maxLength": -1, "pattern": "/(\n"}}},
        {"properties": {"v": {"type": "number", "exclusiveMinimum": True, "multipleOf": 0}}},
        {"properties": {'a"/\\\n%': {"enum": ["/\n\\", ""]}}},
        {"allOf": [{"properties": {f"k{n}": STRING}} for n in range(3000)]},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
    ],
)
def test_an_odd_schema_still_gives_a_grammar(name, schema):
    run = rig(name).start(
        tools=(Tool("act", parameters=schema),), tool_choice=ToolChoice("required"), effort="none"
    )
    assert run.ramble(0, limit=80).bound


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)} | {str(length): STRING}
    return closed(v={"$ref": "#/$defs/0"}) | {"$defs": definitions}


@pytest.mark.parametrize(
    "schema",
    [
        chain(1900, lambda onward: onward),
        chain(900, lambda onward: {"type": "array", "items": onward}),
        chain(2000, lambda onward: {"properties": {"a": onward}}),
        closed(v={"type": "array", "prefixItems": [STRING] * 10_000}),
    ],
    ids=["references", "arrays", "objects", "items"],
)
def test_a_long_chain_of_rules_does_not_overflow_the_compilers_stack(schema):
    assert rig("hermes").start(answer=AnswerSchema(schema)).accepts('{"v":')
    assert not takes("hermes", schema, {}, strict=False)


@pytest.mark.parametrize(
    ("branches", "exclusive"),
    [
        ([closed(kind={"const": f"k{n}"}) for n in range(300)], True),
        ([closed(a=STRING), closed(b=STRING)], True),
        ([{"const": "a"}, {"const": "b"}, INTEGER], True),
        ([closed(kind={"const": 1}), closed(kind={"enum": [2, 1.0]})], False),
        ([closed(a=STRING), {"properties": {"b": STRING}}], False),
    ],
)
def test_a_strict_one_of_needs_branches_that_no_value_shares(branches, exclusive):
    tools = (Tool("act", parameters=closed(v={"oneOf": branches}), strict=True),)
    with nullcontext() if exclusive else pytest.raises(RequestError, match="oneOf"):
        assert rig("hermes").start(tools=tools).constraint

import pytest

from mlx_fill.parsers.schema import Keys, argument_keys, enum_values, value_types

DEFINITIONS = {
    "a/b": {"type": "integer"},
    "loop": {"$ref": "#/$defs/loop"},
    "tide": {"enum": ["ebb", "flood"]},
}


def with_argument(schema):
    return {"properties": {"k": schema}, "$defs": DEFINITIONS}


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"$ref": "#/$defs/a~1b"}, {"integer"}),
        ({"oneOf": [{"$ref": "#/$defs/tide"}, {"type": "null"}]}, {"string", "null"}),
        ({"allOf": [{"type": ["number", "string"]}, {"type": "integer"}]}, {"integer"}),
        ({"type": "string", "nullable": True}, {"string", "null"}),
        ({"items": {}}, {"array"}),
        ({"anyOf": [{"type": "string"}, {}]}, set()),
        ({"$ref": "#/$defs/loop"}, set()),
        ({"$ref": "https://example.com/s.json"}, set()),
        ({"type": {"bad": 1}, "anyOf": 3, "enum": "x"}, set()),
        (True, set()),
    ],
)
def test_types_are_found_through_references_and_combinators(schema, types):
    assert value_types(with_argument(schema), "k") == types


def test_references_that_fan_out_are_followed_once():
    steps = {f"s{n}": {"anyOf": [{"$ref": f"#/$defs/s{n + 1}"} for _ in "ab"]} for n in range(25)}
    schema = {"$ref": "#/$defs/s0", "$defs": steps | {"s25": with_argument({"type": "string"})}}
    assert value_types(schema, "k") == {"string"}


def test_values_are_listed_only_if_every_branch_lists_them():
    tide = {"$ref": "#/$defs/tide"}
    assert enum_values(with_argument({"anyOf": [tide, {"const": 1}]}), "k") == ("ebb", "flood", 1)
    assert enum_values(with_argument({"allOf": [tide, {"const": "ebb"}]}), "k") == ("ebb",)
    assert enum_values(with_argument({"anyOf": [tide, {"type": "string"}]}), "k") == ()


CLOSED = {"properties": {"a": {}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        ({}, Keys()),
        (CLOSED, Keys(("a",), frozenset("a"), True)),
        (CLOSED | {"patternProperties": {"^x": {}}}, Keys(("a",), frozenset("a"), False)),
        ({"$ref": "#/$defs/c", "$defs": {"c": CLOSED}}, Keys(("a",), frozenset("a"), True)),
        ({"anyOf": [CLOSED, {"properties": {"b": {}}}]}, Keys(("a", "b"), frozenset(), False)),
    ],
)
def test_keys_are_closed_only_when_no_other_is_legal(schema, keys):
    assert argument_keys(schema) == keys

"""Every look-up in a tool's JSON schema: through `$ref`, `allOf`, unions and type lists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar

from mlx_fill.parsers.schema_walk import Node, Walk, keyword_value

T = TypeVar("T")

_JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
# Names that tools written by hand use in place of JSON Schema's.
_SYNONYMS = (
    ("str", "string"),
    ("text", "string"),
    ("int", "integer"),
    ("float", "number"),
    ("bool", "boolean"),
    ("dict", "object"),
    ("list", "array"),
)


@dataclass(frozen=True, slots=True)
class Keys:
    declared: tuple[str, ...] = ()
    required: frozenset[str] = frozenset()
    closed: bool = False  # Whether no key beyond the declared ones is legal.


def value_types(tool_parameters: Node, key: str) -> frozenset[str]:
    """The JSON Schema types that an argument may have. Empty when unknown."""
    return Schema.of(tool_parameters).member(key).types()


def enum_values(tool_parameters: Node, key: str) -> tuple[object, ...]:
    """The only values that an argument may have. Empty when they are not listed."""
    return Schema.of(tool_parameters).member(key).values()


def argument_keys(tool_parameters: Node) -> Keys:
    return Schema.of(tool_parameters).keys()


def admits(types: frozenset[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def type_of(value: object) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
    return kinds.get(type(value), "null")


@dataclass(frozen=True, slots=True)
class Schema:
    """A place in a schema. `node` is None where the schema has no entry."""

    root: Node
    node: object

    @classmethod
    def of(cls, root: Node) -> "Schema":
        return cls(root, root)

    def member(self, key: str) -> "Schema":
        def own(node: Node) -> object:
            # A client's patterns are not run, since one could take any time; nor is their outcome guessed.
            others = (
                None
                if node.get("patternProperties")
                else keyword_value(node, "additionalProperties", Mapping)
            )
            return (keyword_value(node, "properties", Mapping) or {}).get(key, others)

        return self._inner(own)

    def item(self, index: int) -> "Schema":
        def own(node: Node) -> object:
            leading = keyword_value(node, "prefixItems", list) or keyword_value(node, "items", list) or ()
            return leading[index] if index < len(leading) else keyword_value(node, "items", Mapping)

        return self._inner(own)

    def types(self) -> frozenset[str]:
        if self.node is None:
            return frozenset()

        declared = self._fold(_declared_types, _types_of_both, _types_of_either)
        return declared or self._fold(_implied_types, _types_of_both, _types_of_either)

    def first_type(self) -> Any:
        """The first `type` other than null that any branch has or suggests, as it is written. Else None."""
        return self._fold(_suggested_type, lambda a, b: a or b, lambda a, b: a or b)

    def values(self) -> tuple[object, ...]:
        return self._fold(
            _listed_values,
            lambda a, b: tuple(value for value in a if value in b) if a and b else a + b,
            lambda a, b: a + tuple(value for value in b if value not in a) if a and b else (),
        )

    def keys(self) -> Keys:
        def own(node: Node) -> Keys:
            return Keys(
                tuple(keyword_value(node, "properties", Mapping) or ()),
                frozenset(key for key in keyword_value(node, "required", list) or () if isinstance(key, str)),
                node.get("additionalProperties") is False and not node.get("patternProperties"),
            )

        def declared(a: Keys, b: Keys) -> tuple[str, ...]:
            return tuple(dict.fromkeys(a.declared + b.declared))

        return self._fold(
            own,
            lambda a, b: Keys(declared(a, b), a.required | b.required, a.closed or b.closed),
            lambda a, b: Keys(declared(a, b), a.required & b.required, a.closed and b.closed),
        )

    def _inner(self, own: Callable[[Node], object]) -> "Schema":
        """The schema of a member or an item, where `own` finds it in one node."""
        if self.node is None:
            return self

        def join(keyword: str, a: object, b: object) -> object:
            if a is None or a is b:
                return b
            return a if b is None else {keyword: [a, b]}

        return Schema(self.root, self._fold(own, partial(join, "allOf"), partial(join, "anyOf")))

    def _fold(self, own: Callable[[Node], T], both: Callable[[T, T], T], either: Callable[[T, T], T]) -> T:
        return _Fold(self.root, own, both, either).visit(self.node)


NO_SCHEMA = Schema({}, None)


class _Fold(Walk[T]):
    """A walk made of three functions. A cycle or a dangling reference says nothing."""

    def __init__(
        self, root: Node, own: Callable[[Node], T], both: Callable[[T, T], T], either: Callable[[T, T], T]
    ) -> None:
        super().__init__(root)
        self._own, self._both, self._either = own, both, either

    def own(self, node: Node) -> T:
        return self._own(node)

    def both(self, first: T, second: T, keyword: str) -> T:
        return self._both(first, second)

    def either(self, branches: list[T]) -> T:
        return reduce(self._either, branches)


def _types_of_both(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
    """An empty set allows any type. What is both a number and an integer is an integer."""
    if not (a and b):
        return a | b
    return (a & b) | {"integer"} if {"number", "integer"} <= a | b else a & b


def _types_of_either(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
    return a | b if a and b else frozenset()


def _suggested_type(node: Node) -> Any:
    if node.get("type") not in (None, "null"):
        return node["type"]
    listed = [node["const"]] if "const" in node else keyword_value(node, "enum", list) or ()
    kinds = [type_of(value) for value in listed if value is not None]
    return next(iter(kinds + _container_types(node)), None)


def _container_types(node: Node) -> list[str]:
    return [kind for keyword, kind in (("properties", "object"), ("items", "array")) if keyword in node]


def _listed_values(node: Node) -> tuple[object, ...]:
    if "const" in node:
        return (node["const"],)
    return (None,) if node.get("type") == "null" else tuple(keyword_value(node, "enum", list) or ())


def _declared_types(node: Node) -> frozenset[str]:
    names = [str(name).lower() for name in keyword_value(node, "type", list) or [node.get("type")]]
    types = _JSON_TYPES.intersection(dict(_SYNONYMS).get(name, name) for name in names)
    types = types or frozenset(map(type_of, _listed_values(node)))
    return types | {"null"} if types and node.get("nullable") is True else types


def _implied_types(node: Node) -> frozenset[str]:
    return _declared_types(node) or frozenset(_container_types(node))

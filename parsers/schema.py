"""Every look-up in a tool's JSON schema: through `$ref`, `allOf`, unions and type lists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
Node = Mapping[str, Any]

_MAX_DEPTH = 64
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
            others = None if node.get("patternProperties") else _get(node, "additionalProperties", Mapping)
            return (_get(node, "properties", Mapping) or {}).get(key, others)

        return self._inner(own)

    def item(self, index: int) -> "Schema":
        def own(node: Node) -> object:
            leading = _get(node, "prefixItems", list) or _get(node, "items", list) or ()
            return leading[index] if index < len(leading) else _get(node, "items", Mapping)

        return self._inner(own)

    def types(self) -> frozenset[str]:
        if self.node is None:
            return frozenset()

        def both(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
            integers = {"integer"} if "number" in a | b and "integer" in a | b else set()
            return (a & b) | integers if a and b else a | b

        declared = self._fold(_declared_types, both, lambda a, b: a | b if a and b else frozenset())
        return declared or self._fold(_implied_types, both, lambda a, b: a | b if a and b else frozenset())

    def values(self) -> tuple[object, ...]:
        return self._fold(
            _listed_values,
            lambda a, b: tuple(value for value in a if value in b) if a and b else a + b,
            lambda a, b: a + tuple(value for value in b if value not in a) if a and b else (),
        )

    def keys(self) -> Keys:
        def own(node: Node) -> Keys:
            return Keys(
                tuple(_get(node, "properties", Mapping) or ()),
                frozenset(key for key in _get(node, "required", list) or () if isinstance(key, str)),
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
        if self.node is None:
            return self

        def join(keyword: str) -> Callable[[object, object], object]:
            return lambda a, b: b if a is None or a is b else a if b is None else {keyword: [a, b]}

        return Schema(self.root, self._fold(own, join("allOf"), join("anyOf")))

    def _fold(self, own: Callable[[Node], T], both: Callable[[T, T], T], either: Callable[[T, T], T]) -> T:
        """Combine what each node says for itself. A cycle or a dangling reference says nothing."""
        seen: dict[int, T] = {}

        def visit(node: object, depth: int) -> T:
            if not isinstance(node, Mapping) or depth > _MAX_DEPTH:
                return own({})
            if id(node) not in seen:
                seen[id(node)] = own({})
                parts = list(_get(node, "allOf", list) or ())
                if reference := _get(node, "$ref", str):
                    parts.append(self.resolve(reference))
                results = [own(node), *(visit(part, depth + 1) for part in parts)]
                for keyword in ("anyOf", "oneOf"):
                    if branches := _get(node, keyword, list):
                        results.append(reduce(either, (visit(branch, depth + 1) for branch in branches)))
                seen[id(node)] = reduce(both, results)
            return seen[id(node)]

        return visit(self.node, 0)

    def resolve(self, reference: str) -> object:
        document, *steps = unquote(reference).split("/")
        node: object = self.root if document == "#" else None
        for step in steps:
            members = (
                {str(place): item for place, item in enumerate(node)} if isinstance(node, list) else node
            )
            key = step.replace("~1", "/").replace("~0", "~")
            node = members.get(key) if isinstance(members, Mapping) else None
        return node


NO_SCHEMA = Schema({}, None)


def _get(node: Node, keyword: str, kind: type) -> Any:
    """A keyword's value, unless the client sent one of the wrong type."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else None


def _listed_values(node: Node) -> tuple[object, ...]:
    if "const" in node:
        return (node["const"],)
    return (None,) if node.get("type") == "null" else tuple(_get(node, "enum", list) or ())


def _declared_types(node: Node) -> frozenset[str]:
    names = [str(name).lower() for name in _get(node, "type", list) or [node.get("type")]]
    types = _JSON_TYPES.intersection(dict(_SYNONYMS).get(name, name) for name in names)
    types = types or frozenset(map(type_of, _listed_values(node)))
    return types | {"null"} if types and node.get("nullable") is True else types


def _implied_types(node: Node) -> frozenset[str]:
    implied = {kind for keyword, kind in (("properties", "object"), ("items", "array")) if keyword in node}
    return _declared_types(node) or frozenset(implied)

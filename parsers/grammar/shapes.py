"""Flattens a place in a schema into its alternatives, each of one type and free of references."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

from mlx_fill.parsers.grammar.compiler import compiles
from mlx_fill.parsers.grammar.lark import Unenforceable
from mlx_fill.parsers.schema import Keys, Schema, admits, type_of
from mlx_fill.parsers.schema_walk import Node, Walk, keyword_value

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
}
_ENFORCED = frozenset({"type", "nullable", "enum", "const"}.union(*_KEYWORDS.values()))
_VALUE_LIMITS = frozenset({"enum", "const", "minItems", "maxItems", *_BOUNDS, *_KEYWORDS["string"]})
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_WITHOUT_EFFECT = (("uniqueItems", False), ("minProperties", 0))
_MAX_BRANCHES = 1024
_MAX_COMBINATIONS = 32  # Of several unions that hold at once.
_MAX_PARTS = 32  # Schemas that hold for one value at once. Each of its keys is looked up in every one.
_UNDECLARED = "\ud800"  # No text holds a lone surrogate, so no schema declares this key.
_MAX_COUNT = 1_000_000  # No reply is this long, so a greater maximum holds by itself.

# A value fits if it satisfies every node of one alternative. These nodes hold no references or unions.
_Alternatives = list[tuple[Node, ...]]


@dataclass(frozen=True, slots=True)
class Shape:
    """Values of one type that satisfy all of `parts`: any such value, or only the `listed` ones."""

    kind: str
    parts: tuple[Node, ...] = ()
    listed: tuple[Any, ...] = ()

    @property
    def keywords(self) -> list[tuple[str, Any]]:
        return [(word, part[word]) for part in self.parts for word in _KEYWORDS[self.kind] if word in part]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The least and the most `Items` or `Length`."""
        limits = [(word, int(n)) for word, n in self.keywords if type(n) in (int, float) and n >= 0]
        most = [n for word, n in limits if word == f"max{noun}" and n < _MAX_COUNT]
        return max((n for word, n in limits if word == f"min{noun}"), default=0), min(most, default=None)


@dataclass(frozen=True, slots=True)
class _Traits:
    """What can tell one shape's values from another's: the type, listed values, and required keys."""

    kind: str
    listed: frozenset[str]
    keys: Keys
    values: Mapping[str, frozenset[str]]  # Those listed for each declared key.

    def overlaps(self, other: Self) -> bool:
        if self.kind != other.kind:
            return {self.kind, other.kind} == {"integer", "number"}
        return not (_apart(self.listed, other.listed) or self._excludes(other) or other._excludes(self))

    def _excludes(self, other: Self) -> bool:
        return any(
            _apart(self.values.get(key), other.values[key]) if key in other.values else other.keys.closed
            for key in self.keys.required
        )


def _apart(ours: frozenset[str] | None, theirs: frozenset[str]) -> bool:
    return bool(ours and theirs and ours.isdisjoint(theirs))


class Shapes(Walk[_Alternatives]):
    """Reads one schema. What cannot be enforced raises if `strict`, and is otherwise left out.

    With `types_only`, a value keeps only its type and an object its keys, and an optional key may be null.
    """

    def __init__(self, root: Node, strict: bool, title: str, types_only: bool = False) -> None:
        super().__init__(root)
        self.strict = strict
        self._title = title
        self._types_only = types_only

    def own(self, node: Node) -> _Alternatives:
        for keyword in _UNENFORCEABLE:
            if keyword in node and (keyword, node[keyword]) not in _WITHOUT_EFFECT:
                self.give_up(keyword)
        part = self._enforced(node)
        return [(part,) if part else ()]

    def never(self) -> _Alternatives:
        return []

    def either(self, branches: list[_Alternatives]) -> _Alternatives:
        return [parts for branch in branches for parts in branch]

    def both(self, first: _Alternatives, second: _Alternatives, keyword: str) -> _Alternatives:
        """Each of the first alternatives with each of the second, unless that makes too many."""
        most = _MAX_COMBINATIONS if min(len(first), len(second)) > 1 else _MAX_BRANCHES
        if len(first) * len(second) > most:
            self.give_up(keyword, f" with more than {most} alternatives")
            return first
        if max(map(len, first), default=0) + max(map(len, second), default=0) > _MAX_PARTS:
            self.give_up(keyword, f" to apply more than {_MAX_PARTS} schemas to one value")
            return first
        return [(*a, *(part for part in b if part not in a)) for a in first for b in second]

    def visited(self, node: Node) -> None:
        """A grammar reads `oneOf` as `anyOf`, which is the same only if no value fits two branches."""
        if not self.strict or not (branches := keyword_value(node, "oneOf", list)):
            return
        traits = [self._traits({"allOf": [self._enforced(node), branch]}) for branch in branches]
        if any(a.overlaps(b) for one, other in combinations(traits, 2) for a in one for b in other):
            self.give_up("oneOf", " with branches that one value could both match")

    def give_up(self, keyword: str, why: str = "") -> None:
        if self.strict:
            raise Unenforceable(f"{self._title} uses {keyword!r}{why}")

    def identity(self, shape: Shape) -> Hashable:
        """Equal for shapes that can share a rule. Keywords may hold references, which depend on the root."""
        return self if shape.keywords else self.strict, shape.kind, json.dumps([shape.parts, shape.listed])

    def of(self, node: object) -> list[Shape]:
        """Empty if no value fits."""
        return [shape for parts in self.visit(node) for shape in self._typed(parts)]

    def whole(self, kind: str = "") -> list[Shape]:
        """The shapes of the schema's root, or only those of one kind. Any object, if there are none."""
        if not (shapes := [shape for shape in self.of(self.root) if kind in ("", shape.kind)]):
            self.give_up("type", " in a way that no value satisfies")
        return shapes or [Shape("object")]

    def members(self, shape: Shape) -> list[tuple[str | None, list[Shape], bool]]:
        """An object's keys, with their shapes and whether they are required. None is any other key."""
        keys = self._schema(shape).keys()
        members = []
        for key in (*self.declared(shape), None):
            shapes = self.of({"allOf": [self._member(part, key) for part in shape.parts]})
            if not shapes and key in keys.required:
                self.give_up("required", f" for {key!r}, which no value satisfies")
                shapes = self.of(True)
            if shapes and self._types_only and key not in keys.required:
                shapes.append(Shape("null"))
            if shapes:
                members.append((key, shapes, key in keys.required))
        return members

    def declared(self, shape: Shape) -> tuple[str, ...]:
        keys = self._schema(shape).keys()
        return tuple(dict.fromkeys([*keys.declared, *sorted(keys.required)]))

    def items(self, shape: Shape) -> tuple[list[list[Shape]], int, int | None]:
        """An array's items, of which the last stands for the rest, and their least and greatest number."""
        least, most = shape.counts("Items")
        leading = max((len(value) for _, value in shape.keywords if isinstance(value, list)), default=0)
        items = []
        for place in range(leading + 1):
            if not (item := self.of({"allOf": [self._item(part, place) for part in shape.parts]})):
                most = place if most is None else min(most, place)
                break
            items.append(item)
        if least > (_MAX_COUNT if most is None else most):
            self.give_up("minItems", " in a way that no array satisfies")
            least = 0
        return items, least, most

    def _enforced(self, node: Node) -> Node:
        kept = {word: value for word, value in node.items() if word in _ENFORCED}
        return _type_and_keys(kept) if self._types_only else kept

    def _schema(self, shape: Shape) -> Schema:
        return Schema(self.root, {"allOf": list(shape.parts)})

    def _member(self, part: Node, key: str | None) -> object:
        node = Schema(self.root, part).member(_UNDECLARED if key is None else key).node
        is_open = part.get("additionalProperties") is not False or "patternProperties" in part
        return is_open if node is None else node

    def _item(self, part: Node, place: int) -> object:
        node = Schema(self.root, part).item(place).node
        rest = part.get("additionalItems" if isinstance(part.get("items"), list) else "items")
        return rest if node is None else node

    def _typed(self, parts: tuple[Node, ...]) -> list[Shape]:
        kinds, values = list(_KEYWORDS), None
        for part in parts:
            schema = Schema(self.root, part)
            if types := schema.types():
                kinds = [kind for kind in kinds if admits(types, kind)]
            if listed := schema.values():
                values = listed if values is None else tuple(value for value in values if value in listed)
        if values is None:
            return [Shape(kind, parts) for kind in kinds if kind != "integer" or "number" not in kinds]
        shapes = []
        for kind in kinds:
            listed = tuple(value for value in values if type_of(value) == kind)
            if kind in ("object", "array"):
                shapes += [Shape(kind, (_exactly(value), *parts)) for value in listed]
            elif fitting := listed and _fitting(Shape(kind, parts, listed)):
                shapes.append(Shape(kind, (), fitting))
        return shapes

    def _traits(self, node: object) -> list[_Traits]:
        traits = []
        for shape in self.of(node):
            keys = (schema := self._schema(shape)).keys() if shape.kind == "object" else Keys()
            values = {key: _spelled(schema.member(key).values()) for key in keys.declared}
            traits.append(_Traits(shape.kind, _spelled(shape.listed), keys, values))
        return traits


def _type_and_keys(node: Node) -> dict[str, Any]:
    kept = {word: value for word, value in node.items() if word not in _VALUE_LIMITS}
    types = sorted(Schema.of(node).types())  # Listed values may be all that says so.
    return kept | {"type": types} if types else kept


def _fitting(shape: Shape) -> tuple[Any, ...]:
    """The listed values that the shape's other keywords allow, as far as llguidance knows those."""

    def is_possible(*parts: Node) -> bool:
        return compiles("%json " + json.dumps({"type": shape.kind, "allOf": parts}))

    # To most validators `format` is only a note, so it rules out no value that the schema itself lists.
    limits = [{word: n} for word, n in shape.keywords if word != "format" and is_possible({word: n})]
    return tuple(value for value in shape.listed if not limits or is_possible({"const": value}, *limits))


def _spelled(values: Iterable[object]) -> frozenset[str]:
    """Equal for values that JSON Schema takes as equal, such as 1 and 1.0."""
    return frozenset(json.dumps(json.loads(json.dumps(v), parse_int=float), sort_keys=True) for v in values)


def _exactly(value: Any) -> Node:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": inner} for key, inner in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}

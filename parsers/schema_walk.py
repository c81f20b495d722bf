"""The one walk of JSON Schema: which nodes apply to a value, and where a node holds other nodes.

Schemas come from clients, so a keyword whose value has the wrong type is taken as absent.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
Node = Mapping[str, Any]

_MAX_DEPTH = 64
_UNIONS = ("anyOf", "oneOf")
_HOLD_ONE_NODE = ("items", "additionalProperties")
_HOLD_A_LIST = (*_UNIONS, "allOf", "prefixItems")
_HOLD_A_MAP = ("properties", "patternProperties", "$defs", "definitions")


class Walk(ABC, Generic[T]):
    """Answers a question about one value, through `allOf`, `$ref`, `anyOf` and `oneOf`.

    A subclass says what one node answers by itself, and how answers combine. Each node is visited once,
    however many references lead to it.
    """

    def __init__(self, root: Node) -> None:
        self.root = root
        # By the node's id. The node is kept too, or a new one could be given the same id.
        self._answers: dict[int, tuple[Node, T]] = {}
        self._under_way: set[int] = set()

    @abstractmethod
    def own(self, node: Node) -> T:
        """What the node's other keywords say. `own({})` is the answer that allows anything."""

    @abstractmethod
    def both(self, first: T, second: T, keyword: str) -> T:
        """Two answers that hold at once. `keyword` brought in the second."""

    @abstractmethod
    def either(self, branches: list[T]) -> T:
        """The answers of a union's branches, of which there is at least one."""

    def never(self) -> T:
        """The answer for the schema `false`, which no value satisfies."""
        return self.own({})

    def give_up(self, keyword: str, why: str = "") -> None:
        """Hears of a keyword that cannot be followed. Unless this raises, the walk goes on without it."""

    def visited(self, node: Node) -> None:
        """Hears of each node once its answer is known."""

    def visit(self, node: object, depth: int = 0) -> T:
        if not isinstance(node, Mapping):
            return self.never() if node is False else self.own({})
        if id(node) in self._answers:
            return self._answers[id(node)][1]
        if id(node) in self._under_way or depth > _MAX_DEPTH:
            self.give_up("$ref", f" in a cycle, or nests more than {_MAX_DEPTH} unions")
            return self.own({})
        self._under_way.add(id(node))
        answer = self.own(node)
        for keyword, other in self._applied(node, depth + 1):
            answer = self.both(answer, other, keyword)
        self._under_way.remove(id(node))
        self._answers[id(node)] = node, answer
        self.visited(node)
        return answer

    def _applied(self, node: Node, depth: int) -> list[tuple[str, T]]:
        """The answers of the schemas that hold together with this node, each with its keyword."""
        answers = [("allOf", self.visit(part, depth)) for part in keyword_value(node, "allOf", list) or ()]
        if (reference := keyword_value(node, "$ref", str)) is not None:
            if (target := _resolve(self.root, reference)) is None:
                self.give_up("$ref", f" to {reference!r}, which is not in the schema")
            answers.append(("$ref", self.visit(target, depth)))
        for keyword in _UNIONS:
            if branches := keyword_value(node, keyword, list):
                answers.append((keyword, self.either([self.visit(branch, depth) for branch in branches])))
        return answers


def with_children(node: Node, change: Callable[[object], object]) -> dict[str, Any]:
    """A copy of the node, in which each schema that it holds directly has been through `change`."""
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _HOLD_A_MAP and isinstance(value, Mapping):
            copy[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in _HOLD_A_LIST and isinstance(value, list):
            copy[keyword] = [change(child) for child in value]
        elif keyword in _HOLD_ONE_NODE and isinstance(value, Mapping):
            copy[keyword] = change(value)
    return copy


def keyword_value(node: Node, keyword: str, kind: type) -> Any:
    """None if the keyword is absent, or its value is not of this kind."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else None


def _resolve(root: Node, reference: str) -> object:
    """Follows a JSON pointer. None if it leads nowhere, or to another document."""
    document, *steps = unquote(reference).split("/")
    node: object = root if document == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(place): item for place, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, Mapping) else None
    return node

"""Tools as templates read them. The request's own schemas, which type the arguments, never change."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from mlx_fill.parsers.schema import Schema
from mlx_fill.parsers.schema_walk import with_children
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.prompt.template.quirks import Json


class Detail(IntEnum):
    """How much is added to a schema. A template that raises at one level is tried at the next."""

    AS_SENT = 0
    TYPED = 1  # Every node has a type.
    PADDED = 2  # Every node has one plain type, and the keys that templates take for granted.


def declare(tools: Sequence[Tool], detail: Detail) -> list[Json]:
    declared = []
    for tool in tools:
        parameters: Any = dict(tool.parameters) or {"type": "object", "properties": {}}
        if detail is not Detail.AS_SENT:
            parameters = {"type": "object", "properties": {}} | parameters
            parameters = _typed(parameters, parameters, detail)
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        declared.append({"type": "function", "function": function})
    return declared


def _typed(node: Any, root: Json, detail: Detail) -> Any:
    if not isinstance(node, Mapping):
        return _typed({}, root, detail) if detail is Detail.PADDED else node
    copy = with_children(node, lambda child: _typed(child, root, detail))
    copy["type"] = node.get("type") or Schema(root, node).first_type() or "string"
    if detail is Detail.PADDED:
        if isinstance(copy["type"], list):
            copy["type"] = next((kind for kind in copy["type"] if kind != "null"), "null")
        copy.setdefault("description", "")
        anything = {"type": "string", "description": ""}
        if copy["type"] == "object":
            copy = {"properties": {}, "required": []} | copy
            if node is not root and not isinstance(copy.get("additionalProperties"), Mapping):
                copy["additionalProperties"] = anything
        if copy["type"] == "array" and not isinstance(copy.get("items"), Mapping):
            copy["items"] = anything
    return copy

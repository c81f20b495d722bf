"""Tools as templates read them. The request's own schemas, which type the arguments, never change."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from mlx_fill.parsers.schema import Schema, type_of
from mlx_fill.parsers.tools import Tool
from mlx_fill.server.prompt.template.quirks import Json

_UNIONS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


class Detail(IntEnum):
    AS_SENT = 0
    TYPED = 1  # Every node has a type.
    PADDED = 2  # Every node has one plain type, and the keys that templates take for granted.


def declare(tools: Sequence[Tool], detail: Detail) -> list[Json]:
    declared = []
    for tool in tools:
        parameters: Any = dict(tool.parameters) or {"type": "object", "properties": {}}
        if detail:
            parameters = {"type": "object", "properties": {}} | parameters
            parameters = _typed(parameters, parameters, detail)
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        declared.append({"type": "function", "function": function})
    return declared


def _typed(node: Any, root: Json, detail: Detail) -> Any:
    if not isinstance(node, Mapping):
        return _typed({}, root, detail) if detail is Detail.PADDED else node
    copy = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            copy[key] = {name: _typed(child, root, detail) for name, child in value.items()}
        elif key in (*_UNIONS, "prefixItems") and isinstance(value, list):
            copy[key] = [_typed(child, root, detail) for child in value]
        elif key in ("items", "additionalProperties") and isinstance(value, Mapping):
            copy[key] = _typed(value, root, detail)
    copy["type"] = node.get("type") or _infer(node, root) or "string"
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


def _infer(node: Any, root: Json) -> Any:
    """The first type that the node, its references or its branches suggest."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        if node.get("type") not in (None, "null"):
            return node["type"]
        listed = [node["const"]] if "const" in node else node.get("enum")
        for value in listed if isinstance(listed, list) else ():
            if value is not None:
                return type_of(value)
        if "properties" in node or "items" in node:
            return "object" if "properties" in node else "array"
        pending += [
            branch for key in _UNIONS if isinstance(node.get(key), list) for branch in node[key][::-1]
        ]
        if isinstance(node.get("$ref"), str):
            pending.append(Schema.of(root).resolve(node["$ref"]))
    return None

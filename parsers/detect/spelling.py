"""Writes calls in a format, for a model whose template cannot, and finds that format from the vocabulary."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from mlx_fill.configs.format import Calls, Envelope, Format, Literals, Tags
from mlx_fill.parsers.detect.spans import TAG
from mlx_fill.parsers.read.call_writer import quoted
from mlx_fill.parsers.read.markers import SLOT
from mlx_fill.parsers.schema import type_of
from mlx_fill.parsers.tools import ToolCall


def format_of_tokens(tokens: Collection[str], formats: Sequence[Format]) -> Format | None:
    """The format whose call markers are all among these tokens. Of several, the one with the most."""
    fitting = [format for format in formats if format.calls and _tags(format.calls[0]) <= set(tokens)]
    best = max(fitting, key=lambda format: len(_tags(format.calls[0])), default=None)
    return best if best and _tags(best.calls[0]) else None


def spell_calls(form: Calls, calls: Sequence[ToolCall]) -> str:
    """The calls as the format's first spellings have them."""
    texts = [_call(form, call, number) for number, call in enumerate(calls)]
    opening, closing = _first(form.section.open), _first(form.section.close)
    if form.section.per_call:
        return form.separator.join(opening + text + closing for text in texts)
    body = form.separator.join(texts)
    return opening + (f"[{body}]" if form.listed else body) + closing


def _tags(form: Calls) -> set[str]:
    markers = [form.section.open, form.section.close, form.open, form.close]
    if isinstance(form.arguments, Tags):
        markers += form.arguments.key, form.arguments.open, form.arguments.close
    return {tag for marker in markers for tag in re.findall(TAG, _first(marker))}


def _first(marker: tuple[str, ...], **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[1], ""), marker[0]) if marker else ""


def _call(form: Calls, call: ToolCall, number: int) -> str:
    reader, arguments = form.arguments, call.arguments
    if isinstance(reader, Envelope):
        named = {reader.name_key[0]: call.name, reader.arguments_key[0]: arguments}
        numbered = {reader.id_key: str(number)} if reader.id_key else {}
        return quoted(numbered | named if reader.id_first else named | numbered)
    if isinstance(reader, Literals):
        comma = ", " if reader.assign == "=" else ","
        members = comma.join(
            f"{key}{reader.assign}{_literal(value, reader)}" for key, value in arguments.items()
        )
        body = reader.brackets[0] + members + reader.brackets[1]
    elif isinstance(reader, Tags):
        body = reader.separator.join(_tagged(key, value, reader) for key, value in arguments.items())
    else:
        body = quoted(arguments)
    return _first(form.open, name=call.name, id=str(number)) + body + _first(form.close)


def _literal(value: Any, syntax: Literals) -> str:
    is_python = syntax.quote in ("'", '"')
    if isinstance(value, str):
        return quoted(value) if is_python else syntax.quote + value + syntax.quote
    comma, colon = (", ", ": ") if is_python else (",", ":")
    if isinstance(value, list):
        return "[" + comma.join(_literal(item, syntax) for item in value) + "]"
    if isinstance(value, dict):
        members = (f"{quoted(k) if is_python else k}{colon}{_literal(v, syntax)}" for k, v in value.items())
        return "{" + comma.join(members) + "}"
    return repr(value) if is_python else json.dumps(value)


def _tagged(key: str, value: Any, tags: Tags) -> str:
    word = tags.types.for_type(type_of(value)) if tags.types else ""
    opening = _first(tags.key, key=key, type=word) + _first(tags.open)
    text = value if isinstance(value, str) and not tags.quoted else quoted(value)
    return opening + tags.framing[0] + text + tags.framing[1] + _first(tags.close, key=key)

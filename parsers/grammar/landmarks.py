"""The markup that ends values and begins keys, as grammars spell it, for finding a way back into one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlx_fill.configs.format import Calls, Literals, Tags
from mlx_fill.parsers.grammar.lark import marked
from mlx_fill.parsers.read.markers import SLOT, opener

_BRACKETS = (b"}", b"]", b")")


@dataclass(frozen=True, slots=True)
class Landmarks:
    tagged: bool  # Whether values are raw text between tags, and not literals.
    flat: bool  # Whether a key that is not in JSON's quotes is always one of the call's own.
    value_closes: tuple[bytes, ...]
    object_closes: tuple[bytes, ...]
    stops: tuple[bytes, ...]  # What closes a call, its section and the turn.
    after_value: tuple[bytes, ...]  # In tags: a value's closing tag, and then the call's or the next key's.
    after_number: tuple[bytes, ...]
    # Each of these matches at the end of a text. The group `name` is the key.
    markup_tail: re.Pattern[bytes]
    key_tail: re.Pattern[bytes]
    whole_key: re.Pattern[bytes]


def find_landmarks(calls: Calls | None, ends: Sequence[str]) -> Landmarks:
    """`calls` is None for an answer in JSON."""
    stops = _spelled([*calls.close, *calls.section.close, *ends] if calls else ends)
    arguments = calls.arguments if calls else None
    if calls and isinstance(arguments, Tags):
        return _of_tags(arguments, _spelled(calls.close or calls.section.close)[:1], stops)
    own = arguments if isinstance(arguments, Literals) else None
    key = rb""",\s{0,64}["']?(?P<name>(?<=["'])[^"'\n\\]{0,64}|\w{0,64})["']?\s{0,8}"""
    return Landmarks(
        tagged=False,
        flat=bool(own and own.assign == "="),
        value_closes=(*_spelled([own.quote] if own else []), b'"'),
        object_closes=(b"}", b")"),
        stops=stops,
        after_value=(),
        after_number=(b",", *_BRACKETS),
        markup_tail=_tail([*_BRACKETS, *stops]),
        key_tail=re.compile(key + rb"\Z"),
        whole_key=re.compile(key + rb"[:=][^,]{0,16}\Z"),
    )


def _of_tags(tags: Tags, call_close: tuple[bytes, ...], stops: tuple[bytes, ...]) -> Landmarks:
    keys = _spelled(tags.key)
    # A closing tag that repeats its key cannot be written without knowing that key.
    closes = _spelled(marker for marker in tags.close if not SLOT.search(marker))
    gap = tags.close[0][len(tags.close[0].rstrip()) :].encode()
    key = rb"(?:%b)(?P<name>[^\n<>\"'\x00-\x1f]{0,64})" % b"|".join(map(re.escape, keys))
    return Landmarks(
        tagged=True,
        flat=not tags.item,
        value_closes=closes,
        object_closes=call_close,
        stops=stops,
        after_value=tuple(close + gap + then for close in closes[:1] for then in (*call_close, *keys[:1])),
        after_number=(b",", *_BRACKETS, *_spelled(tags.close)),
        markup_tail=_tail([*_spelled(tags.close), *keys, *stops]),
        key_tail=re.compile(key + rb"\Z"),
        whole_key=re.compile(key + rb"[<>\"'\x01-\x08\x0e-\x1f][^<]{0,16}\Z"),
    )


def _spelled(markers: Iterable[str]) -> tuple[bytes, ...]:
    """Each marker up to its first slot."""
    return tuple(dict.fromkeys(filter(None, (marked(opener(m).strip()).encode() for m in markers))))


def _tail(markers: Sequence[bytes]) -> re.Pattern[bytes]:
    """Any of these markers and whitespace, of which the last marker may be unfinished."""
    whole = b"|".join(map(re.escape, markers))
    begun = b"|".join({re.escape(marker[:size]) for marker in markers for size in range(len(marker))})
    return re.compile(rb"(?=[\s\S])\s{0,64}(?:(?:%b)\s{0,64}){0,8}(?:%b)\Z" % (whole, begun))

"""Writes llguidance's dialect of Lark: regular expressions, rules, lists, and keys in any order."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from mlx_fill.configs.errors import UserError
from mlx_fill.parsers.read.markers import CONTROL

ANY = "(?s:.*)"
SPACE = r"[ \t]{0,4}(\r?\n[ \t]{0,32}){0,3}"  # Enough for indented JSON, and too little to loop in.
EMPTY = '""'
CODES = r"\x01-\x08\x0e-\x1a\x1c-\x1f"  # For a character class: what stands for control tokens.

_CONTROL = re.compile(f"[{CONTROL}]")
_CODES = "".join(re.findall(f"[{CODES}]", bytes(range(32)).decode()))
_PUNCTUATION = re.compile(r"[^0-9A-Za-z_\x80-\U0010ffff]")
_MAX_RULES = 50_000
_BITS = 64  # Of a rule's parameter.
_COUNTER_BITS = 16


class Unenforceable(Exception):
    """A schema asks for something that no grammar here can hold a model to."""


def marked(text: str) -> str:
    """The parser's code for a control token becomes one unprintable byte, which no other token may spell.

    llguidance's own special tokens cannot stand inside a lexeme, as those in a string must.
    """
    try:
        return _CONTROL.sub(lambda code: _CODES[ord(code[0]) - 0xD800], text)
    except IndexError:
        raise UserError(f"a format's markers may hold at most {len(_CODES)} control tokens") from None


def literal(text: str) -> str:
    """A regular expression for this text, in a syntax that Python and llguidance share."""
    return _PUNCTUATION.sub(lambda mark: f"\\x{ord(mark[0]):02x}", marked(text))


def either(options: Iterable[str]) -> str:
    """Alternatives, of rules or of regular expressions. Empty if there are none."""
    kept = list(dict.fromkeys(filter(None, options)))
    return f"({'|'.join(kept)})" if kept else ""


@dataclass(frozen=True, slots=True)
class Member:
    """A key with its value, as Lark expressions."""

    closed: str  # The ways to write it whose end is certain.
    text: str = ""  # The ways that end in a closing tag which may prove to be part of the value.
    required: bool = False
    repeats: bool = False

    def whole(self, resumed: str) -> str:
        """Either way to write the member. `resumed` is more text after a closing tag that did not end it."""
        more = f"{resumed}*" if resumed else ""
        return either([self.closed, f"{self.text} {more}" if self.text else ""])


class Rules:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._waiting: deque[tuple[str, Callable[[], str]]] = deque()

    def text(self, start: str) -> str:
        while self._waiting:
            name, make = self._waiting.popleft()
            self._lines.append(f"{name}: {make()}")
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, key: Hashable, make: Callable[[], str]) -> str:
        """The name of a rule. `make` runs later and once, so that schemas may be deep or recursive."""
        if key not in self._names:
            self._waiting.append((self._name(key, "r"), make))
        return self._names[key]

    def named(self, expression: str) -> str:
        return self.rule(expression, lambda: expression)

    def terminal(self, expression: str) -> str:
        if ("terminal", expression) not in self._names:
            self._lines.append(f"{self._name(('terminal', expression), 'T')}: {expression}")
        return self._names["terminal", expression]

    def lexeme(self, regex: str, *, unless: Iterable[str] = ()) -> str:
        return self.terminal(" & ~".join(f"/{part}/" for part in (regex, *unless))) if regex else ""

    def spaced(self, regex: str) -> str:
        """A lexeme that may begin with whitespace. Empty for an empty regex."""
        return self.lexeme(SPACE + regex) if regex else ""

    def gap(self) -> str:
        """Whitespace before something that cannot take it into its own lexeme."""
        return self.terminal(f"/{SPACE}/ & /(?s:.+)/") + "?"

    def sequence(self, items: Sequence[str], least: int, most: int | None, separator: str) -> str:
        """`least` to `most` items, of which the last stands for all that follow."""
        if most == 0:
            return EMPTY
        fixed = min(max(len(items) - 1, 1), most or len(items))
        rest = ""
        if most is None or most > fixed:
            rest = f"({separator} {items[-1]}){{{max(least - fixed, 0)},{most - fixed if most else ''}}}"
        for place in reversed(range(fixed)):
            rest = self.named(f"{separator if place else ''} {items[place]} {rest}")
            if place >= least:
                rest += "?"
        return rest

    def any_order(
        self, members: Sequence[Member], separator: str, strict: bool, resumed: tuple[str, str] = ("", "")
    ) -> str:
        """Each member at most once, and every required one. The rules' parameter has a bit for each.

        One that repeats waits for the required ones. Otherwise a model that has other names for those, and
        may not close the object without them, would add key after key.

        `resumed` goes on with a member's text: where more members may follow, and where none need.
        """
        if all(member.repeats for member in members):
            item = either(member.whole(either(resumed)) for member in members)
            return self.sequence([item], 0, None, separator) if item else EMPTY
        members = sorted(members, key=lambda member: (not member.required, member.repeats))
        required = sum(member.required for member in members)
        bits = _BITS if required <= _BITS else _BITS - _COUNTER_BITS
        counter = f"[{bits}:{_BITS}]"
        first, after, after_text = (self._name(object(), "r") for _ in range(3))
        done, full = (f"is_ones([0:{min(count, bits)}])" for count in (required, len(members)))
        if required > bits:
            done = full = f"and({done}, ge({counter}, {required - bits}))"
        if_done = f"%if {done}" if required else ""
        choices, endless = [], False
        for place, member in enumerate(members):
            if place < bits and not member.repeats:
                step = f"set_bit({place}) %if bit_clear({place})"
            elif member.required:
                # A count cannot tell one key from another, unless they keep their order.
                test = f"eq({counter}, {place - bits})" if strict else f"lt({counter}, {required - bits})"
                step = f"incr({counter}) %if {test}"
            else:
                step, endless = f"_ {if_done if member.repeats else ''}", True
            ways = ((member.closed, after), (member.text, after_text if resumed[0] else after))
            choices += [f"{way} {then}::{step}" for way, then in ways if way]
        if_room = "" if endless else f"%if not({full})"
        self._lines.append(f"{first}::_: {' | '.join(choices)}")
        self._lines.append(f"{after}::_: {separator} {first}::_ {if_room} | {EMPTY} {if_done}")
        if resumed[0]:
            more, last = (f"{rest} {after_text}::_" for rest in resumed)
            self._lines.append(f"{after_text}::_: {after}::_ | {more} {if_room} | {last} {if_done}")
        start = self.named(f"{first}::0x0")
        return start if required else f"{start}?"

    def _name(self, key: Hashable, prefix: str) -> str:
        if len(self._names) > _MAX_RULES:
            raise Unenforceable(f"it needs more than {_MAX_RULES} grammar rules")
        self._names[key] = f"{prefix}{len(self._names)}"
        return self._names[key]

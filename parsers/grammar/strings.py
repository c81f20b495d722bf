"""Strings: how each kind of quote spells one, and the keywords that limit one."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from mlx_fill.parsers.grammar.compiler import compiles
from mlx_fill.parsers.grammar.lark import ANY, either, literal
from mlx_fill.parsers.grammar.shapes import Shape, Shapes
from mlx_fill.parsers.read.tag_reader import entities

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = r"[0-9A-Za-z]+([.-][0-9A-Za-z]+)*"
_GROUP = r"[0-9a-fA-F]{1,4}"
# Eight groups, or fewer on the two sides of `::`.
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{7}}{_GROUP}",
        *(
            ":".join([_GROUP] * left) + "::" + (f"({_GROUP}(:{_GROUP}){{0,{6 - left}}})?" if left < 7 else "")
            for left in range(8)
        ),
    ]
)
_DURATION_TIME = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION_DATE = r"[0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D"
_URI_CHARACTER = r"([0-9A-Za-z._~!$&()*+,;=:@?\x2f-]|%[0-9a-fA-F]{2})"
# llguidance keeps its own for JSON strings.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "duration": f"P(({_DURATION_DATE})({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "uri": rf"[A-Za-z][0-9A-Za-z+.-]*:{_URI_CHARACTER}*(\x23{_URI_CHARACTER}*)?",
    "hostname": _HOST,
    "email": rf"[0-9A-Za-z_%+-]+(\.[0-9A-Za-z_%+-]+)*@{_HOST}",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Quote:
    """One way to quote a string. `plain`, `escape` and `slip` are regular expressions."""

    mark: str
    plain: str  # A character that stands for itself.
    escape: str = ""  # The proper spelling of any other character.
    slip: str = ""  # Improper spellings that the parser reads all the same.
    spell: Callable[[str], str] = str

    def around(self, regex: str) -> str:
        return literal(self.mark) + regex + literal(self.mark)

    def exactly(self, text: str) -> str:
        return self.around(literal(self.spell(text)))

    @property
    def free(self) -> str:
        return either([self.plain, self.escape, self.slip]) + "*"


def escape(text: str, escaped: str) -> str:
    return text.translate({ord(mark): entity for entity, mark in reversed(entities(escaped).items())})


def backslashed(mark: str, forgiving: bool = True, escaped: str = "") -> Quote:
    """A quote of JSON or Python, in text where the `escaped` characters may be written as entities."""

    def spell(text: str) -> str:
        body = json.dumps(text, ensure_ascii=False)[1:-1]
        return escape(body if mark[0] == '"' else body.replace('\\"', '"').replace("'", "\\'"), escaped)

    own = literal(f"{mark[0]}&" if escaped else mark[0])
    others = [literal(entity) for entity, character in entities(escaped).items() if character != mark]
    spelled = literal(escape(mark[0], escaped))
    pair = r"[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    escapes = (
        rf"\\({spelled}|[\\\x2fbfnrt]|u([0-9a-ce-fA-CE-F][0-9a-fA-F]{{3}}|[dD][0-7][0-9a-fA-F]{{2}}|{pair}))"
    )
    slips = rf"({spelled}){{0,{len(mark) - 1}}}([^{own}\\]|\\[^&]|\\&{'quot;' if escaped else ''})"
    plain = rf"[^{own}\\\x00-\x1f]"
    return Quote(escape(mark, escaped), plain, either([escapes, *others]), slips if forgiving else "", spell)


def limits(shape: Shape, quote: Quote, shapes: Shapes) -> str:
    """A terminal for what may stand between the quotes. Empty if the schema leaves the string free."""
    if shape.listed:
        return f"/{either(f'({literal(quote.spell(text))})' for text in shape.listed)}/"
    least, most = shape.counts("Length")
    length = f"{either([quote.plain, quote.escape])}{{{least},{'' if most is None else most}}}"
    wanted = [("minLength", length)] if least or most is not None else []
    for keyword, value in shape.keywords:
        if keyword in ("pattern", "format"):
            regex = _searched(str(value)) if keyword == "pattern" else _FORMATS.get(str(value))
            characters = quote.plain if keyword == "pattern" else f"({quote.plain}|&amp;)"  # As in a URI.
            # An unknown format gets a regex that does not compile, and so is given up like any other.
            wanted.append((keyword, f"{characters}*/ & /{regex or '('}"))
    return " & ".join(enforceable([(word, f"/{regex}/") for word, regex in wanted], " & ".join, shapes))


def enforceable(
    wanted: Sequence[tuple[str, str]], join: Callable[[list[str]], str], shapes: Shapes
) -> list[str]:
    """Of the (keyword, clause) pairs, the clauses that llguidance takes together."""
    clauses = [clause for _, clause in wanted]
    if len(clauses) > 1 and compiles(join(clauses)):
        return clauses
    kept: list[str] = []
    for keyword, clause in wanted:
        if compiles(join([*kept, clause])):
            kept.append(clause)
        else:
            shapes.give_up(keyword, " with a value that no grammar here can follow")
    return kept


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless a branch of it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += {"(": 1, ")": -1}.get(piece, 0)
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    whole = []
    for pieces in branches:
        before = after = ANY
        if pieces[:1] == ["^"]:
            before, pieces = "", pieces[1:]
        if pieces[-1:] == ["$"]:
            after, pieces = "", pieces[:-1]
        body = regex_to_lark("".join(pieces), "dw")  # `\d` and `\w` are ASCII only, as in JSON Schema.
        whole.append(f"{before}({body}){after}")
    return either(whole)

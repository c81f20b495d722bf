"""The grammar of values in JSON and its relatives."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlx_fill.configs.format import Literals
from mlx_fill.parsers.grammar.lark import ANY, CODES, EMPTY, SPACE, Member, Rules, either, literal
from mlx_fill.parsers.grammar.shapes import Shape, Shapes
from mlx_fill.parsers.grammar.strings import Quote, backslashed, enforceable, limits

# Digits are bounded so that a number ends, and fits a float.
_INTEGER = r"-?(0|[1-9][0-9]{0,39})"
_FRACTION = r"(\.[0-9]{1,40})?"
_NUMBER = rf"({_INTEGER}{_FRACTION}|-?(0|[1-9][0-9]{{0,7}}){_FRACTION}[eE][-+]?[0-2]?[0-9]{{1,2}})"
_WORD = r"[\w.+-]{1,256}"
_KEY_CHARACTER = rf"""[^:,{{}}()\[\]"'<\s{CODES}]"""


@dataclass(frozen=True, slots=True)
class LiteralStyle:
    quotes: tuple[Quote, ...]
    forgiving: bool = True  # Whether Python's constants and a trailing comma are legal.
    bare_key: str = ""  # What a key without quotes may be.
    brackets: str = "{}"
    assign: str = ":"
    inner: "LiteralStyle | None" = None  # For what is nested in a value, where that differs.


JSON = LiteralStyle((backslashed('"', forgiving=False),), forgiving=False)
FORGIVING = LiteralStyle((backslashed('"'), backslashed("'")))


def style_of(literals: Literals) -> LiteralStyle:
    words = f"{_KEY_CHARACTER}{{1,64}}( {_KEY_CHARACTER}{{1,64}}){{0,8}}"
    inner = replace(FORGIVING, bare_key=words if literals.assign == ":" else "")
    outer = inner.quotes
    if literals.quote == "'":
        double, single = inner.quotes
        triple = (backslashed('"""'), backslashed("'''"))
        inner = replace(inner, quotes=(double, single, *triple))
        # Such templates leave an apostrophe in an argument as it is.
        outer = (double, replace(single, slip=rf"{single.slip}|'\w"), *triple)
    elif literals.quote != '"':
        outer = (Quote(literals.quote, f"[^{CODES}]", slip=f"[{CODES}]"), backslashed('"'))
        inner = replace(inner, quotes=outer)
    return LiteralStyle(outer, True, inner.bare_key or _WORD, literals.brackets, literals.assign, inner)


def scalar(shape: Shape, python: bool = True) -> str:
    """A regular expression for a number, boolean or null, leaving its bounds aside."""
    values = shape.listed or {"boolean": (True, False), "null": (None,)}.get(shape.kind)
    if not values:
        return _INTEGER if shape.kind == "integer" else _NUMBER
    spellings = (json.dumps, str) if python else (json.dumps,)
    return either(literal(spell(value)) for value in values for spell in spellings)


class LiteralGrammar:
    def __init__(self, rules: Rules, shapes: Shapes, style: LiteralStyle) -> None:
        self._rules = rules
        self._shapes = shapes
        self._style = style
        self._comma = rules.spaced(",")
        self._gap = rules.gap()

    def value(self, shapes: Sequence[Shape]) -> str:
        """Any of the shapes, after some whitespace."""
        inner = self._style.inner
        nested = LiteralGrammar(self._rules, self._shapes, inner) if inner else self
        names = [(nested if shape.kind in ("object", "array") else self)._rule(shape) for shape in shapes]
        return self._rules.named(f"{self._gap} {either(names)}")

    def arguments(self) -> str:
        return f"{self._gap} {either(map(self._rule, self._shapes.whole('object')))}"

    def key(self, names: Sequence[str]) -> str:
        return self._rules.spaced(self._key(names) + self._assign)

    def object(self, members: Sequence[Member]) -> str:
        return self._bracketed(
            self._style.brackets, self._rules.any_order(members, self._comma, self._shapes.strict)
        )

    @property
    def _assign(self) -> str:
        return " ?" + literal(self._style.assign)

    @property
    def _key_quotes(self) -> tuple[Quote, ...]:
        return self._style.quotes[:2] if self._style.assign == ":" else ()

    def _rule(self, shape: Shape) -> str:
        make = {"object": self._object, "array": self._array, "string": self._string}.get(
            shape.kind, self._scalar
        )
        return self._rules.rule((self._style, self._shapes.identity(shape)), lambda: make(shape))

    def _key(self, names: Sequence[str]) -> str:
        spellings = [quote.exactly(name) for name in names for quote in self._key_quotes]
        if bare := self._style.bare_key:
            spellings += [literal(name) for name in names if re.fullmatch(bare, name) or not self._key_quotes]
        return either(spellings)

    def _object(self, shape: Shape) -> str:
        found, members = self._shapes.members(shape), []
        declared = self._key(self._shapes.declared(shape))
        for name, shapes, required in found:
            if name is not None:
                members.append(Member(f"{self.key([name])} {self.value(shapes)}", required=required))
                continue
            # With an escape, another key could spell a declared one.
            quoted = [
                self._quoted(quote, f"/{quote.plain}*/" if declared else "") for quote in self._key_quotes
            ]
            others = either([*quoted, self._style.bare_key and f"/{self._style.bare_key}/"])
            if declared:
                others += f" & ~/{declared}/"
            key = f"/{SPACE}/ ({others}) /{self._assign}/"
            members.append(Member(f"{self._rules.terminal(key)} {self.value(shapes)}", repeats=True))
        return self.object(members)

    def _array(self, shape: Shape) -> str:
        items, least, most = self._shapes.items(shape)
        return self._bracketed(
            "[]", self._rules.sequence([*map(self.value, items)], least, most, self._comma)
        )

    def _bracketed(self, brackets: str, body: str) -> str:
        if self._style.forgiving and body != EMPTY:
            # A trailing comma may follow the last member, but may not stand alone.
            with_comma = f"({body.removesuffix('?')} {self._comma}?)"
            body = f"{with_comma}?" if body.endswith("?") else with_comma
        return f"{self._rules.lexeme(literal(brackets[0]))} {body} {self._rules.spaced(literal(brackets[1]))}"

    def _string(self, shape: Shape) -> str:
        quotes = self._style.quotes
        if shape.keywords and quotes[0].mark == '"' and not self._style.bare_key:
            return self._by_llguidance(shape) or self._string(Shape("string"))
        return self._rules.terminal(either(self._quoted(q, limits(shape, q, self._shapes)) for q in quotes))

    def _quoted(self, quote: Quote, body: str) -> str:
        mark = literal(quote.mark)
        body = body or f"/{quote.free}/"
        return f"/{mark}/ ({body}{'' if quote.escape else f' & ~/{ANY}{mark}{ANY}/'}) /{mark}/"

    def _scalar(self, shape: Shape) -> str:
        return self._by_llguidance(shape) or self._rules.lexeme(scalar(shape, self._style.forgiving))

    def _by_llguidance(self, shape: Shape) -> str:
        def join(clauses: list[str]) -> str:
            options = '{"whitespace_flexible": false, "json_allow_general_unicode_escapes": true}'
            return (
                f'%json {{"type": "{shape.kind}", "allOf": [{", ".join(clauses)}], "x-guidance": {options}}}'
            )

        wanted = [(keyword, json.dumps({keyword: value})) for keyword, value in shape.keywords]
        return join(kept) if (kept := enforceable(wanted, join, self._shapes)) else ""

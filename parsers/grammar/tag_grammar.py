"""The grammar of arguments that are written as tags, flat or nested."""

from collections.abc import Sequence
from functools import partial
from os.path import commonprefix

from mlx_fill.configs.format import Calls, Tags
from mlx_fill.parsers.grammar.lark import ANY, CODES, SPACE, Member, Rules, either, literal
from mlx_fill.parsers.grammar.literal_grammar import FORGIVING, LiteralGrammar, LiteralStyle, scalar
from mlx_fill.parsers.grammar.markup import pattern
from mlx_fill.parsers.grammar.shapes import Shape, Shapes
from mlx_fill.parsers.grammar.strings import Quote, backslashed, escape, limits
from mlx_fill.parsers.read.alphabet import has_control
from mlx_fill.parsers.read.markers import opener
from mlx_fill.parsers.read.tag_reader import entities

_IN_KEY = rf"""[^\n<>"'&{CODES}]"""
_AT_EDGE = rf"""[^\s<>"'&{CODES}]"""
_KEY = rf"([{_AT_EDGE}&&[^\x2f]]({_IN_KEY}{{0,126}}{_AT_EDGE})?)"
_STARTS = {"object": r"\{", "array": r"[\[(]", "number": r"[-+.0-9]", "integer": r"[-+.0-9]"}
_MEMBER_STARTS = {
    "object": r"""\s*["'}0-9-]""",
    "array": r"""\s*(["'\[\]{()+.0-9-]|[Tt]rue|[Ff]alse|null|None)""",
}
_NUMERAL = r"[-+.0-9][-+.0-9_]*"
_NUMBER = r"[-+]?((0|[1-9](_?[0-9])*)(\.[0-9]*)?|\.[0-9]+)"  # All that the reader takes for one.
_CONTAINERS = ("object", "array")


class TagGrammar:
    def __init__(self, rules: Rules, shapes: Shapes, calls: Calls, ends: Sequence[str]) -> None:
        tags = calls.arguments
        assert isinstance(tags, Tags)
        self._rules = rules
        self._shapes = shapes
        self._tags = tags
        self._escaped = calls.escaped
        self._stops = (*calls.close, *calls.section.close, *ends)
        self._keys = [opener(marker) for marker in (*tags.key, *tags.item)]
        self._separator = rules.spaced(pattern([tags.separator]))
        self._any_close = pattern(tags.close, key=_KEY)
        self._named_close = any("{key}" in marker for marker in tags.close)
        self._resumes = not self._named_close and all(map(str.strip, self._keys))
        self._quote = Quote(
            "",
            f"[^&{CODES}]" if tags.escaped else f"[^{CODES}]",
            either(map(literal, entities(tags.escaped))),
            spell=lambda text: escape(text, tags.escaped),
        )
        quotes = (
            (backslashed('"', escaped=tags.escaped), *FORGIVING.quotes) if tags.escaped else FORGIVING.quotes
        )
        self._json = LiteralGrammar(rules, shapes, LiteralStyle(quotes))

    def arguments(self) -> str:
        resumed = (self._resumed(self._stops, self._keys), self._resumed(self._keys, self._stops))
        return either(self._object(shape, resumed) for shape in self._shapes.whole("object"))

    def _object(self, shape: Shape, resumed: tuple[str, str]) -> str:
        members = []
        declared = either(f"({literal(escape(key, self._escaped))})" for key in self._shapes.declared(shape))
        for name, shapes, required in self._shapes.members(shape):
            if name is not None:
                closed, text = self._tag(self._tags.key, literal(escape(name, self._escaped)), shapes)
                members.append(Member(closed, text, required))
            elif not (self._named_close and self._shapes.strict):  # No grammar can match an unknown name.
                members.append(Member(*self._tag(self._tags.key, _KEY, shapes, declared), repeats=True))
        return self._rules.any_order(members, self._separator, self._shapes.strict, resumed)

    def _container(self, shape: Shape) -> str:
        resumed = self._resumed(nested=True)
        if shape.kind == "object":
            return self._object(shape, (resumed, resumed))
        items, least, most = self._shapes.items(shape)
        tags = [Member(*self._tag(self._tags.item, "item", item)).whole(resumed) for item in items]
        return self._rules.sequence(tags, least, most, self._separator)

    def _tag(
        self, markers: Sequence[str], key: str, shapes: Sequence[Shape], taken: str = ""
    ) -> tuple[str, str]:
        """The ways to write one tag: those that its closing tag surely ends, and those that are free text."""
        rules, tags, words = self._rules, self._tags, self._tags.types
        close = pattern(tags.close, key=key)
        groups: dict[str, list[Shape]] = {}
        for shape in shapes:
            groups.setdefault(self._word(shape) if words and words.binding else "", []).append(shape)
        if len(groups) > 1:  # Then only the word tells them apart.
            markers = [marker for marker in markers if "{type}" in marker] or markers
        closed, free = [], []
        for group in groups.values():
            word = f"({either(literal(self._word(shape)) for shape in group)})"
            others = [SPACE + pattern(markers, key=taken, type=word)] if taken else []
            head = rules.lexeme(SPACE + pattern(markers, key=key, type=word), unless=others)
            head += " " + rules.spaced(pattern(tags.open))
            values, texts = self._values(group, close)
            closed += [f"{head} {value}" for value in values]
            free += [f"{head} {text}" for text in texts]
        return either(closed), either(free)

    def _word(self, shape: Shape) -> str:
        words = self._tags.types
        return words.for_type(shape.kind) if words else ""

    def _values(self, shapes: list[Shape], close: str) -> tuple[list[str], list[str]]:
        """The ways to write a value through its closing tag: those whose end is certain, and free text.

        `rivals` gathers the beginnings of the first kind, which free text must avoid.
        """
        rules, tags = self._rules, self._tags
        strings = [shape for shape in shapes if shape.kind == "string" and not tags.quoted]
        nested = [shape for shape in shapes if shape.kind in _CONTAINERS and tags.item]
        others = [shape for shape in shapes if shape not in strings and shape not in nested]
        closed, rivals = [], [literal(tags.verbatim[0])] if tags.verbatim else []
        for shape in nested:
            key = ("tags", self._shapes.identity(shape))
            closed.append(f"{rules.rule(key, partial(self._container, shape))} {rules.spaced(close)}")
            rivals.append(rf"\s*{pattern(self._keys)}")
        bodies = [limits(shape, self._quote, self._shapes) for shape in strings]
        if strings:
            # The reader takes text that spells another of the value's types as that type. So text may
            # spell one that has no limits. It may begin like one that has, but must then part from it.
            limited = [
                shape
                for shape in others
                if shape.kind in _STARTS
                and (shape.keywords or shape.listed or (all(bodies) and shape.kind in _CONTAINERS))
            ]
            plain = [shape for shape in others if shape not in limited and shape.kind not in _CONTAINERS]
            closed += [rules.spaced(f"{scalar(shape)}{SPACE}{close}") for shape in plain if all(bodies)]
            rivals += [rf"\s*{_STARTS[shape.kind]}" for shape in limited]
            others = limited
        if others:
            closed.append(f"{self._json.value(others)} {rules.spaced(close)}")
        for shape, body in zip(strings, bodies, strict=True):
            if tags.verbatim:
                start, end = map(literal, tags.verbatim)
                closed.append(self._framed(start, body or f"/{ANY}/", end + close, end + close))
            if body:
                optional = "?" if shape.listed else ""
                before, after = (f"({literal(frame)}){optional}" for frame in tags.framing)
                closed.append(
                    self._framed(before, body, after + close, self._any_close, [] if shape.listed else rivals)
                )
        if all(bodies):
            return closed, []
        return closed, [self._text(close, rivals), *self._lookalikes(others, close)]

    def _lookalikes(self, shapes: Sequence[Shape], close: str) -> list[str]:
        """Text that begins like a value of these shapes and is none, such as `3f2a9c` or `[WIP] Fix it`.

        Its first lexeme ends where that of the value would, so that the lexer loses neither.
        """
        rules, kinds, ways = self._rules, {shape.kind for shape in shapes}, []
        ends = rf"\s*{self._any_close}"
        if kinds & {"integer", "number"}:
            numeral = rules.lexeme(_NUMERAL)
            ways.append(f"{numeral} {self._text(close, [ends, f'[eE][-+]?[0-9]+{ends}'])}")
            ways.append(f"{rules.lexeme(_NUMERAL, unless=[_NUMBER])} {self._text(close, [])}")
        for kind in sorted(kinds.intersection(_CONTAINERS)):
            bracket = rules.lexeme(_STARTS[kind])
            ways.append(f"{bracket} {self._text(close, [_MEMBER_STARTS[kind]])}")
        ways = [f"{rules.gap()} {way}" for way in ways]
        if containers := [shape for shape in shapes if shape.kind in _CONTAINERS]:
            ways.append(f"{self._json.value(containers)} {self._text(close, [ends])}")
        return ways

    def _framed(self, start: str, body: str, end: str, closer: str, rivals: Sequence[str] = ()) -> str:
        unlike = "".join(f" & ~/{rival}{ANY}/" for rival in rivals)
        return self._rules.terminal(f"/{start}/ ({body}{unlike} & ~/{ANY}{closer}{ANY}/) /{end}/")

    def _text(self, close: str, rivals: Sequence[str], nested: bool = False) -> str:
        """Text that begins like none of the rivals, up to a closing tag in the template's own framing."""

        def piece(ending: str, starts: Sequence[str], *unless: str) -> str:
            shunned = [f"{ANY}{self._any_close}(?s:.+)", *(start + ANY for start in starts), *unless]
            # The reader takes such a line for the next argument, after a closing tag that was forgotten.
            shunned.append(f"{ANY}\\n{pattern(self._tags.key, key=_KEY)}{ANY}")
            return self._rules.lexeme(ANY + ending, unless=shunned)

        if not (self._tags.framing[1] and self._resumes):
            return piece(close, rivals)
        framed, structure = literal(self._tags.framing[1]) + close, [self._structure(nested)]
        unframed = f"{piece(close, rivals, ANY + framed)} {piece(close, structure, ANY + framed)}*"
        return self._rules.named(f"{piece(framed, rivals)} | {unframed} {piece(framed, structure)}?")

    def _structure(self, nested: bool) -> str:
        """What shows the reader that a closing tag did end its value."""
        tags = self._tags
        following = (*(tags.close if nested else (*self._stops, *tags.open)), *self._keys, tags.separator)
        stray = f"|{ANY}{pattern(tags.open)}" if tags.stray_text and tags.open else ""
        return rf"(\s*{pattern(following)}|\s{{64}}{stray})"

    def _resumed(self, illegal: Sequence[str] = (), legal: Sequence[str] = (), nested: bool = False) -> str:
        """More text after a closing tag.

        A model that is about to write `illegal` markup must be turned at its first token. Stopped at its
        last, it would be left inside a string that it believes it has closed.
        """
        if not self._resumes:
            return ""
        tags, rivals = self._tags, [self._structure(nested)]
        close = tags.close[0]
        gap = close[len(close.rstrip()) :]
        if not (gap or tags.framing[1] or tags.verbatim or "<" in tags.escaped or has_control(close)):
            legal = [*legal, close]  # Nothing else lets a string end with its own closing tag.
        for marker in map(str.strip, illegal[:1]):
            shared = max(len(commonprefix([marker, other.strip()])) for other in legal)
            rivals.append(literal(gap + marker[: shared + 1]))
        return self._text(self._any_close, rivals, nested)

"""The grammars of a turn's parts: its calls, its answer, and the opening of its reasoning."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from os.path import commonprefix

from mlx_fill.configs.format import Calls, Envelope, Format, Literals, Tags
from mlx_fill.parsers.grammar.compiler import compiles
from mlx_fill.parsers.grammar.given import Notation, given_grammar
from mlx_fill.parsers.grammar.landmarks import find_landmarks
from mlx_fill.parsers.grammar.lark import ANY, CODES, SPACE, Member, Rules, either, literal, marked
from mlx_fill.parsers.grammar.literal_grammar import FORGIVING, JSON, LiteralGrammar, style_of
from mlx_fill.parsers.grammar.markup import pattern
from mlx_fill.parsers.grammar.shapes import Shape, Shapes
from mlx_fill.parsers.grammar.strings import escape
from mlx_fill.parsers.grammar.tag_grammar import TagGrammar
from mlx_fill.parsers.read.alphabet import has_control
from mlx_fill.parsers.read.markers import CONTROL, opener
from mlx_fill.parsers.read.syntax import compile_syntax
from mlx_fill.parsers.schema_walk import Node
from mlx_fill.parsers.tools import Tool

# With one spelling for each separator, the structure between two values is forced.
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NEWLINE = literal("\n")
_NAME = rf"""[^\s<>"'(){{}}\[\],=:\\{CODES}]{{1,256}}"""
_FIRST_CONTROL = re.compile(f"[{CONTROL}]")


class TurnGrammar:
    """One format under one tokenizer. `control` and `eos` are the texts of those tokens.

    Methods that take a schema raise `Unenforceable` where it is strict.
    """

    def __init__(self, format: Format, control: frozenset[str], eos: Iterable[str]) -> None:
        self._syntax = syntax = compile_syntax(format, control, True)
        self._format = syntax.format
        codes = syntax.alphabet.codes
        self._eos = re.compile("|".join(codes[text] for text in eos if text in codes) or "(?!)")
        self._openers = [marker for form in syntax.forms for marker in form.openers if marker.strip()]
        # How the grammars spell the control tokens that the format's markers hold.
        self.spellings = {text: marked(code) for text, code in codes.items()}
        self.answer_marks = find_landmarks(None, self._format.end)
        self.call_marks = find_landmarks(next(iter(self._format.calls), None), self._format.end)

    def spell(self, text: str) -> str:
        return marked(self._syntax.alphabet.encode(text))

    def calls(self, tools: Sequence[Tool], forced: bool) -> list[str]:
        """A grammar for each way to write calls.

        A `forced` call opens the way that the template does. Otherwise a call may also have any other name,
        with any arguments, so that it is never turned into a call to one of `tools`.
        """
        grammars = []
        for form in self._syntax.forms[:1] if forced else self._syntax.forms:
            rules, calls, content = Rules(), form.calls, self._format.content
            lead = self._optional(rules, self._format.skip, content.open, content.close)
            ways = [self._call(rules, calls, tool, forced) for tool in tools]
            call = rules.named(either([*ways, "" if forced else self._other_call(rules, calls, tools)]))
            separator = rules.spaced(pattern([calls.separator]) or ("," if calls.listed else ""))
            body = self._repeated(rules, call, calls.close, separator, many=not calls.section.per_call)
            if calls.listed:
                body = f"{rules.spaced(literal('['))} {body} {rules.spaced(literal(']'))}"
            sections = []
            if wrapper := rules.spaced(pattern(calls.section.open)):
                wrapped, many = f"{wrapper} {body}", calls.section.per_call
                sections.append(self._repeated(rules, wrapped, calls.section.close, separator, many))
            if form.unwrapped and (form.bare_is_usual or not forced):
                sections.append(f"{body} {self._optional(rules, calls.section.close)}")
            end = self._optional(rules, self._format.end)
            grammars.append(rules.text(f"{lead} {either(sections)} {end} {rules.gap()}"))
        return grammars

    def answer(self, schema: Node, strict: bool, fixed: bool = True) -> str:
        """JSON of a schema. Where it is `fixed`, keys keep their order and separators have one spelling."""
        rules = Rules()
        value = "%json " + json.dumps({**schema, "x-guidance": _FIXED})
        if fixed and compiles(value):
            value = f"{rules.gap()} {rules.named(value)}"
        else:
            shapes = Shapes(schema, strict, "the schema")
            value = LiteralGrammar(rules, shapes, JSON).value(shapes.whole())
        return rules.text(f"{self._as_content(rules, value)} {rules.lexeme(_NEWLINE)}?")

    def given(self, notation: Notation, texts: Sequence[str], in_turn: bool) -> str:
        """An answer in a client's own grammar. `in_turn` allows the format's markup around it."""
        rules = Rules()
        value = rules.named(given_grammar(notation, texts))
        return rules.text(self._as_content(rules, f"{rules.gap()} {value}") if in_turn else value)

    def reasoning(self) -> str:
        """The opening of reasoning and whatever follows. It is never complete, so no turn ends by it."""
        rules = Rules()
        opening = rules.spaced(pattern(self._format.reasoning.open) + ANY + r"\x00")
        return rules.text(f"{self._optional(rules, self._format.skip)} {opening}")

    def call_starts(self) -> str:
        """A regular expression that ends wherever a call may begin."""
        return f"(?={pattern([*self._openers, *(form.bare for form in self._syntax.forms)]) or '(?!)'})"

    def reasoning_ends(self) -> str:
        """A regular expression that ends wherever the text after reasoning may begin."""
        others = pattern([*self._openers, *map(opener, self._format.content.open)])
        return either([pattern(self._format.reasoning.close), others and f"(?={others})"]) or "(?!)"

    def reasoning_exits(self, into_grammar: bool) -> str:
        """A regular expression for what ends the turn, and for a close after which no grammar could begin."""
        close = pattern(self._format.reasoning.close) if into_grammar else ""
        return either([pattern(self._format.end), close and close + r"(\n{0,3}[^\n]|\n{4})"]) or "(?!)"

    def any_call_opener(self) -> str:
        return pattern(self._openers) or "(?!)"

    def call_end(self) -> str:
        """A regular expression that is found in the last few bytes of a call."""
        closes = [marker for calls in self._format.calls for marker in (*calls.close, *calls.section.close)]
        return either([pattern(closes), r"[}\])]\s*\Z"])

    def call_openers(self) -> str:
        """A regular expression for enough of each opener that holds a control token to know it by."""
        format = self._format
        others = [*format.skip, *format.end, *format.reasoning.open, *format.content.open, ""]
        starts = []
        for marker in filter(has_control, map(str.strip, self._openers)):
            shared = max(len(commonprefix([marker, other])) for other in others)
            starts.append(literal(marker[: max(shared, len(_FIRST_CONTROL.split(marker)[0])) + 1]))
        return either(starts)

    def _call(self, rules: Rules, calls: Calls, tool: Tool, forced: bool) -> str:
        title = f"tool {tool.name!r}"
        shapes = Shapes(tool.parameters, tool.strict, title, types_only=not tool.strict)
        return self._named_call(rules, calls, shapes, literal(escape(tool.name, calls.escaped)), "", forced)

    def _other_call(self, rules: Rules, calls: Calls, tools: Sequence[Tool]) -> str:
        taken = either(f"({literal(escape(tool.name, calls.escaped))})" for tool in tools)
        return self._named_call(rules, calls, Shapes({}, False, ""), _NAME, taken, forced=False)

    def _named_call(
        self, rules: Rules, calls: Calls, shapes: Shapes, name: str, taken: str, forced: bool
    ) -> str:
        """A call whose name matches the regular expression `name`, and not `taken`."""
        arguments = calls.arguments

        def spelled(spell: Callable[[str], str]) -> str:
            return rules.lexeme(SPACE + spell(name), unless=[SPACE + spell(taken)] if taken else [])

        if not isinstance(arguments, Envelope):
            head = spelled(lambda regex: pattern(calls.open, name=regex))
            if isinstance(arguments, Tags):
                return f"{head} {TagGrammar(rules, shapes, calls, self._format.end).arguments()}"
            style = style_of(arguments) if isinstance(arguments, Literals) else FORGIVING
            return f"{head} {LiteralGrammar(rules, shapes, style).arguments()}"

        values = LiteralGrammar(rules, shapes, FORGIVING)
        quoted_name = spelled(lambda regex: either(quote.around(regex) for quote in FORGIVING.quotes))
        named = f"{values.key(arguments.name_key)} {quoted_name}"
        given = f"{values.key(arguments.arguments_key)} {values.arguments()}"
        if forced:
            members = [Member(named, required=True), Member(given, required=True)]
        else:  # The name comes first, since it says whether the arguments are the model's own.
            function = values.value([Shape("string", listed=("function",))])
            members = [
                Member(f"{named} {rules.spaced(',')} {given}", required=True),
                Member(f"{values.key(['type'])} {function}"),
            ]
        if arguments.id_key:
            identifier = values.value([Shape("string", ({"maxLength": 40},)), Shape("integer")])
            members.append(Member(f"{values.key([arguments.id_key])} {identifier}"))
        return f"{rules.gap()} {values.object(members)}"

    def _repeated(self, rules: Rules, item: str, close: Sequence[str], separator: str, many: bool) -> str:
        closing = rules.spaced(pattern(marker for marker in close if not self._eos.search(marker)))
        more = f"({closing} {separator} {item})*" if many and (closing or not close) else ""
        last = self._until_eos(close)
        ending = rules.spaced(pattern(last))
        if ending and not all(map(str.strip, last)):  # One spelling is nothing but the EOS.
            ending += "?"
        return rules.named(f"{item} {more} {ending}")

    def _as_content(self, rules: Rules, value: str) -> str:
        format = self._format
        lead = self._optional(rules, format.skip, format.content.open)
        return f"{lead} {value} {self._optional(rules, format.content.close, format.end)}"

    def _optional(self, rules: Rules, *markers: Sequence[str]) -> str:
        return " ".join(f"{name}?" for m in markers if (name := rules.spaced(pattern(self._until_eos(m)))))

    def _until_eos(self, spellings: Sequence[str]) -> list[str]:
        """A reply stops at an EOS token, so the grammar is complete just before one."""
        return [self._eos.split(spelling)[0] for spelling in spellings]

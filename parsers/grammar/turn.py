"""The grammars of a turn's parts: its calls, its answer, and the opening of its reasoning."""

import json
import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix

from mlx_fill.configs.format import Calls, Envelope, Format, Literals, Tags
from mlx_fill.parsers.alphabet import has_control
from mlx_fill.parsers.grammar.compiler import compiles
from mlx_fill.parsers.grammar.lark import ANY, Member, Rules, either, literal, marked
from mlx_fill.parsers.grammar.literals import FORGIVING, JSON, LiteralGrammar, dialect_of
from mlx_fill.parsers.grammar.markup import pattern
from mlx_fill.parsers.grammar.shapes import Shape, Shapes
from mlx_fill.parsers.grammar.strings import escape
from mlx_fill.parsers.grammar.tags import TagGrammar
from mlx_fill.parsers.markers import CONTROL, opener
from mlx_fill.parsers.schema import Node
from mlx_fill.parsers.syntax import compile_syntax
from mlx_fill.parsers.tools import Tool

# With one spelling for each separator, the structure between two values is forced.
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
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

    def spell(self, text: str) -> str:
        return marked(self._syntax.alphabet.encode(text))

    def calls(self, tools: Sequence[Tool], parallel: bool, forced: bool) -> list[str]:
        """A grammar for each way to write calls. A `forced` call opens the way that the template does."""
        grammars = []
        for form in self._syntax.forms[: 1 if forced else None]:
            rules, calls, content = Rules(), form.calls, self._format.content
            lead = self._optional(rules, self._format.skip, content.open, content.close)
            call = rules.named(either(self._call(rules, calls, tool, forced) for tool in tools))
            separator = rules.spaced(pattern([calls.separator]) or "," * calls.listed)
            in_one = parallel and not calls.section.per_call
            body = self._repeated(rules, call, calls.close, separator, in_one)
            if calls.listed:
                body = f"{rules.spaced(literal('['))} {body} {rules.spaced(literal(']'))}"
            sections = []
            if wrapper := rules.spaced(pattern(calls.section.open)):
                wrapped = f"{wrapper} {body}"
                sections.append(
                    self._repeated(rules, wrapped, calls.section.close, separator, parallel and not in_one)
                )
            if form.unwrapped and (form.bare_is_usual or not forced):
                sections.append(f"{body} {self._optional(rules, calls.section.close)}")
            end = self._optional(rules, self._format.end)
            grammars.append(rules.text(f"{lead} {either(sections)} {end} {rules.gap()}"))
        return grammars

    def answer(self, schema: Node, strict: bool, fixed: bool = True) -> str:
        """JSON of a schema. Where it is `fixed`, keys keep their order and separators have one spelling."""
        rules, format = Rules(), self._format
        value = "%json " + json.dumps({**schema, "x-guidance": _FIXED})
        if fixed and compiles(value):
            value = f"{rules.gap()} {rules.named(value)}"
        else:
            shapes = Shapes(schema, strict, "the schema")
            value = LiteralGrammar(rules, shapes, JSON).value(shapes.whole())
        lead = self._optional(rules, format.skip, format.content.open)
        end, newline = self._optional(rules, format.content.close, format.end), rules.lexeme(literal("\n"))
        return rules.text(f"{lead} {value} {end} {newline}?")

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

    def escapes(self) -> str:
        """A regular expression for a token's ways out of reasoning that no grammar could take up."""
        close = pattern(self._format.reasoning.close)
        return either([pattern(self._format.end), close and close + r"(\n{0,3}[^\n]|\n{4})"]) or "(?!)"

    def left_open(self) -> str:
        """A regular expression for the end of a reply that closes its call, but not its last tag."""
        forms = [form.calls for form in self._syntax.forms if isinstance(form.calls.arguments, Tags)]
        ends = [f"{pattern(calls.close)}\\s*{pattern(calls.section.close)}" for calls in forms]
        return (either(ends) or "(?!)") + r"\s*\Z"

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
        shapes, arguments = Shapes(tool.parameters, tool.strict, f"tool {tool.name!r}"), calls.arguments
        head = rules.spaced(pattern(calls.open, name=literal(escape(tool.name, calls.escaped))))
        if isinstance(arguments, Tags):
            return f"{head} {TagGrammar(rules, shapes, calls, self._format.end).arguments()}"
        values = LiteralGrammar(
            rules, shapes, dialect_of(arguments) if isinstance(arguments, Literals) else FORGIVING
        )
        if not isinstance(arguments, Envelope):
            return f"{head} {values.arguments()}"

        def member(keys: Sequence[str], *shapes: Shape, required: bool = False) -> Member:
            value = values.value(shapes) if shapes else values.arguments()
            return Member(f"{values.key(keys)} {value}", required=required)

        members = [
            member(arguments.name_key, Shape("string", listed=(tool.name,)), required=True),
            member(arguments.arguments_key, required=True),
        ]
        if arguments.id_key:
            members.append(
                member([arguments.id_key], Shape("string", ({"maxLength": 40},)), Shape("integer"))
            )
        if not forced:
            members.append(member(["type"], Shape("string", listed=("function",))))
        return f"{rules.gap()} {values.object(members)}"

    def _repeated(self, rules: Rules, item: str, close: Sequence[str], separator: str, many: bool) -> str:
        closing = rules.spaced(pattern(marker for marker in close if not self._eos.search(marker)))
        more = f"({closing} {separator} {item})*" if many and (closing or not close) else ""
        last = self._until_eos(close)
        ending = rules.spaced(pattern(last))
        return rules.named(f"{item} {more} {ending}{'?' * bool(ending and not all(map(str.strip, last)))}")

    def _optional(self, rules: Rules, *markers: Sequence[str]) -> str:
        return " ".join(f"{name}?" for m in markers if (name := rules.spaced(pattern(self._until_eos(m)))))

    def _until_eos(self, spellings: Sequence[str]) -> list[str]:
        """A reply stops at an EOS token, so the grammar is complete just before one."""
        return [self._eos.split(spelling)[0] for spelling in spellings]

"""A format compiled for one tokenizer: the markers to look for in each state."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from mlx_fill.configs.format import Calls, Envelope, Format, Literals, Tags, Wrapper
from mlx_fill.parsers.read.alphabet import Alphabet
from mlx_fill.parsers.read.literal_reader import JSON, LiteralSyntax
from mlx_fill.parsers.read.markers import Markers, opener, through
from mlx_fill.parsers.read.tag_reader import TagSyntax


class ProseMode(Enum):
    FRESH = auto()  # Content, before its first word.
    CONTENT = auto()
    REASONING = auto()
    FALLBACK = auto()
    SEARCH = auto()
    DROPPED = auto()


# What a model of any format may write in place of its own markup.
_FENCED = Calls(section=Wrapper(open=("``` json", "``` JSON", "```"), close=("```",)), arguments=Envelope())


class CallForm:
    """One way to write calls."""

    def __init__(self, calls: Calls, ends: Iterable[str], others: Iterable[str] = ()) -> None:
        """`others` are the markers of the turn's other parts."""
        section, arguments = calls.section, calls.arguments
        heads = [opener(marker) for marker in calls.open]
        self.calls = calls
        # Whether a call may stand without the section's opening marker.
        self.unwrapped = not section.open or not all(map(str.strip, section.open))
        # Markers that announce a call; a bare call has none, and begins with a bracket.
        self.openers = [*map(opener, section.open), *(heads if self.unwrapped and not calls.listed else ())]
        # Any word could begin these, so they are looked for only where no answer has begun.
        self.named_openers = [marker for marker in section.open if marker.startswith("{name}")]
        bracket = "[" if calls.listed else "{" if isinstance(arguments, Envelope) else ""
        self.bare = bracket if self.unwrapped else ""
        self.bare_is_usual = not (section.open and section.open[0].strip())
        self.section_open = Markers(open=section.open)
        self.section_close = Markers(close=section.close)
        self.separator = Markers(separator=[calls.separator])
        self.name = Markers(name=[through(marker, "{name}") for marker in calls.open])
        self.open = Markers(open=calls.open)
        self.close = Markers(close=calls.close)
        starts = [head if head.strip() else marker for head, marker in zip(heads, calls.open, strict=True)]
        self.start = Markers(start=starts or ["{"])
        after = [*section.close, *ends]
        self.after = Markers(after=[*after, *self.openers, *heads])
        # After a call with no closing marker: more markup, or a second end for a string that seemed over.
        keys = (*arguments.name_key, arguments.id_key, "type") if isinstance(arguments, Envelope) else ()
        next_call = [f'{{ "{key}"' for key in keys if key] + [
            f"{calls.separator} {marker}" for marker in calls.open if calls.separator and not opener(marker)
        ]
        brackets = "}]" + (arguments.brackets[1] if isinstance(arguments, Literals) else "")
        self.aftermath = Markers(
            markup=[*after, *self.openers, *heads, *next_call, *others],
            string_end=[f'" {bracket}' for bracket in brackets] + ["' }"],
        )
        self.reader: TagSyntax | LiteralSyntax
        if isinstance(arguments, Tags):
            self.reader = TagSyntax(arguments, calls, after)
        elif isinstance(arguments, Literals):
            self.reader = LiteralSyntax(arguments, [*calls.close, *after])
        else:
            self.reader = JSON


class Syntax:
    def __init__(self, format: Format, special: frozenset[str], has_tools: bool) -> None:
        self.alphabet = Alphabet(strings_of(format), special)
        self.format = format = self._encoded(format)
        reasoning, content, cite, search = format.reasoning, format.content, format.citations, format.search
        parts = [*format.skip, *reasoning.open, *reasoning.close, *content.open]
        self.forms = [CallForm(calls, format.end, parts) for calls in format.calls if has_tools]
        self.fenced = CallForm(_FENCED, format.end)

        openers = [marker for form in self.forms for marker in form.openers]
        named = [marker for form in self.forms for marker in form.named_openers]
        always = {"end": format.end, "skip": format.skip, "content": content.open, "call": openers}
        thinking = {"reasoning": reasoning.open, "reasoning_end": reasoning.close}
        others = {"drop": format.drop, "fallback": content.fallback, "search": search.open if search else ()}
        cited = {"cite": cite.open, "cite_end": cite.close} if cite else {}
        answer = {"content_end": content.close, "bare": [form.bare for form in self.forms], **cited}
        in_content = always | answer | (thinking if reasoning.anywhere else {})
        between = always | thinking | others
        by_mode: dict[ProseMode, dict[str, Any]] = {
            ProseMode.FRESH: between | answer | {"call": [*openers, *named]},
            ProseMode.CONTENT: in_content,
            ProseMode.REASONING: between | cited,
            ProseMode.FALLBACK: between,
            ProseMode.SEARCH: between | {"separator": search.separator if search else ()},
            ProseMode.DROPPED: between,
        }
        self.prose = {mode: Markers(**kinds) for mode, kinds in by_mode.items()}
        self.turn = Markers(end=format.end, call=openers)
        self.openers = Markers(call=openers)
        self.ends = Markers(end=format.end)
        closers = [marker for calls in format.calls for marker in (*calls.close, *calls.section.close)]
        self.closers = Markers(close=[*closers, *format.end])
        self.answer_end = Markers(end=[*format.end, *content.close])
        self.reasoning_start = Markers(open=reasoning.open)
        self.reasoning_end = Markers(close=reasoning.close)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, BaseModel):
            return value.model_copy(update={key: self._encoded(inner) for key, inner in value})
        if isinstance(value, tuple):
            return tuple(map(self._encoded, value))
        return self.alphabet.encode(value) if isinstance(value, str) else value


def strings_of(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, BaseModel | tuple):
        for inner in dict(value).values() if isinstance(value, BaseModel) else value:
            yield from strings_of(inner)


@lru_cache(maxsize=128)
def compile_syntax(format: Format, special: frozenset[str], has_tools: bool) -> Syntax:
    return Syntax(format, special, has_tools)

"""Finds a template's format by what the template does: it writes probe calls, and a format reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from mlx_fill.configs.format import Calls, Format, Tags
from mlx_fill.parsers.detect.derive_calls import derive_calls
from mlx_fill.parsers.detect.derive_prose import derive_prose
from mlx_fill.parsers.detect.probes import PERFECT, Probes
from mlx_fill.parsers.oracle import Oracle
from mlx_fill.parsers.read.markers import Markers, opener
from mlx_fill.parsers.sentinels import (
    NAME,
    VALUE,
)


@dataclass(frozen=True, slots=True)
class Detection:
    format: Format  # Right for reasoning and content, even when calls cannot be read.
    reads_calls: bool
    derived: bool  # Whether the calls' markers were learned from the template.
    reason: str = ""  # Why calls cannot be read.

    @classmethod
    def given(cls, format: Format) -> Self:
        """For a format that the user names."""
        reason = "" if format.calls else f"the format {format.name!r} has no [[calls]] table"
        return cls(format, not reason, False, reason)


def detect_format(oracle: Oracle, formats: Sequence[Format]) -> Detection:
    probes = Probes(oracle)
    learned = derive_prose(probes)
    seen = probes.prompt + probes.plain + probes.thinking + probes.thinking_call + probes.one
    formats = sorted(formats, key=lambda format: -_resemblance(format, seen))
    # A known description of the same reasoning markers has the spellings that the template does not show.
    known = [format.reasoning for format in formats if _shows_reasoning(format, seen)]
    proposals = (learned.model_copy(update={"reasoning": reasoning}) for reasoning in dict.fromkeys(known))
    prose = next(filter(probes.reads_prose, proposals), learned)

    def candidates() -> Iterator[tuple[Format, bool]]:
        for format in formats:
            if any(_may_write(calls, probes.one) for calls in format.calls):
                yield _fit(format, prose, probes, seen), False
        for calls in derive_calls(probes, prose):
            yield prose.model_copy(update={"calls": (calls,)}), True

    best, best_score = Detection(prose.model_copy(update={"name": "text"}), False, False, _reason(probes)), -1
    for format, derived in candidates():
        if (score := probes.score(format)) is not None and score > best_score:
            best, best_score = Detection(format, True, derived), score
        if best_score == PERFECT:
            break
    return best


def _reason(probes: Probes) -> str:
    if NAME not in probes.one or VALUE not in probes.one:
        return "the template does not write a call's name and arguments"
    return f"no format reads back the template's calls, which look like {probes.one.strip()[:200]!r}"


def _shows(marker: tuple[str, ...], text: str) -> bool:
    return any((start := opener(spelling).strip()) and start in text for spelling in marker)


def _shows_reasoning(format: Format, seen: str) -> bool:
    return _shows(format.reasoning.open + format.reasoning.close, seen)


def _resemblance(format: Format, seen: str) -> int:
    """Decides between formats that read the same calls: markers that the template has, less the others."""
    markers = [format.end, format.content.open, format.content.close]
    for calls in format.calls[:1]:
        markers += calls.section.open, calls.section.close, calls.open, calls.close
        markers += [calls.arguments.key] if isinstance(calls.arguments, Tags) else []
    return sum(1 if _shows(m[:1], seen) else -1 for m in markers if m and opener(m[0]).strip())


def _may_write(calls: Calls, reply: str) -> bool:
    """A quick test that saves compiling most formats."""
    starts = [opener(marker).split() for marker in calls.section.open[:1] or calls.open]
    others = calls.section.open[1:] + calls.open
    return any(not words or words[0] in reply for words in starts) or _shows(others, reply)


def _fit(format: Format, prose: Format, probes: Probes, seen: str) -> Format:
    """A named format as this template uses it, with the template's own form and spellings first."""
    taken = format.model_dump_json()
    fitted = format.model_copy(
        update={"end": format.end + tuple(end for end in prose.end if end not in taken)}
    )
    foreign_reasoning = _shows_reasoning(prose, seen) and not _shows_reasoning(format, seen)
    if foreign_reasoning or not probes.reads_prose(fitted):
        parts = {"reasoning": prose.reasoning, "content": prose.content, "skip": format.skip or prose.skip}
        fitted = fitted.model_copy(update=parts)

    def ordered(marker: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(marker, key=lambda m: not Markers(m=[m]).whole.search(probes.one)))

    def respelled(calls: Calls) -> Calls:
        section = calls.section
        section = section.model_copy(update={"open": ordered(section.open), "close": ordered(section.close)})
        return calls.model_copy(update={"section": section, "open": ordered(calls.open)})

    def is_unused(calls: Calls) -> bool:
        return probes.score(fitted.model_copy(update={"calls": (calls,)})) is None

    forms = sorted(format.calls, key=is_unused) if len(format.calls) > 1 else format.calls
    return fitted.model_copy(update={"calls": tuple(map(respelled, forms))})

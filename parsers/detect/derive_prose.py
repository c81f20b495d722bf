"""Learns from a template the markers of reasoning, of content and of the turn's end."""

import re

from mlx_fill.configs.format import ContentMarkers, Format, ReasoningMarkers
from mlx_fill.parsers.detect.probes import Probes
from mlx_fill.parsers.detect.spans import TAG, atoms, between, shared_start
from mlx_fill.parsers.sentinels import (
    CONTENT,
    NAME,
    OTHER_VALUE,
    REASONING,
)

_OPEN_THOUGHT = re.compile(r"([<\[◁]\|?)([\w:]*(?:think|thought|reason)\w*\|?[>\]▷])\s*$", re.IGNORECASE)


def derive_prose(probes: Probes) -> Format:
    """A format with no calls. Where the template shows no reasoning, it has the usual markers for that."""
    if in_messages := _turn_of_messages(probes):
        return in_messages
    reasoning = _reasoning(probes) or Format(name="").reasoning
    lead, _, tail = probes.plain.partition(CONTENT)
    lead = without_markers(lead, reasoning.open + reasoning.close).lstrip()
    if lead[:1].isalnum():  # The prompt has begun the marker.
        lead = re.split(r"[\s\w]", probes.prompt)[-1] + lead
    closers = _markers_of(tail)
    after_call = probes.one.partition(OTHER_VALUE)[2]
    # The first marker after an answer closes the content, and not the turn, if calls do without it.
    closes_content = bool(lead) and len(closers) > 1 and closers[0] not in after_call
    close, rest = (closers[:1], closers[1:]) if closes_content else ((), closers)
    content = ContentMarkers(open=(lead,) if lead else (), close=close)
    # A template may go on to open the next turn, and after a call it may do only that.
    end = tuple(marker for marker in rest[:2] if marker not in reasoning.open)
    return Format(name="derived", reasoning=reasoning, content=content, end=end)


def _turn_of_messages(probes: Probes) -> Format | None:
    """For a turn made of messages: each has the prompt's header, a marker of its kind, and one close."""
    lead, _, tail = probes.plain.partition(CONTENT)
    opening, thinks, _ = probes.thinking.partition(REASONING)
    close, *ends = re.findall(TAG, tail) or [""]
    joint = between(probes.thinking, REASONING, CONTENT).lstrip()
    header = joint.removeprefix(close).removesuffix(lead).strip()
    if not (thinks and opening.strip() and lead.strip() and close and joint.startswith(close) and header):
        return None
    if not probes.prompt.rstrip().endswith(header):
        return None
    if not ends:  # Then only a marker that no message has, or the user's header, shows that the turn is over.
        ends = [
            tag for tag in re.findall(TAG, probes.one)[-1:] if tag != close and probes.two.count(tag) == 1
        ]
        if "assistant" in header:
            ends.append(header.replace("assistant", "user"))
    return Format(
        name="derived",
        reasoning=ReasoningMarkers(open=(opening.strip(),), close=(close,), anywhere=True),
        content=ContentMarkers(open=(lead.strip(),), close=(close,)),
        skip=(header,),
        end=tuple(ends),
    )


def without_markers(text: str, markers: tuple[str, ...]) -> str:
    """`text` less any of these markers at its start."""
    spellings = "|".join(re.escape(marker.strip()) for marker in markers) or "(?!)"
    return re.sub(rf"^(?:\s*(?:{spellings}))*", "", text)


def _markers_of(tail: str) -> tuple[str, ...]:
    """The markers that a text begins with."""
    words = tail.split()
    if words and not re.match(TAG, words[0]):
        return (words[0],) if re.search(r"[^\w#]", words[0]) and len(words[0]) > 3 else ()
    pieces = [piece for piece in atoms(tail) if not piece.isspace()][:3]
    return tuple(piece for piece in pieces if re.match(TAG, piece))


def _reasoning(probes: Probes) -> ReasoningMarkers | None:
    shown = [reply for reply in (probes.thinking, probes.thinking_call) if REASONING in reply]
    if not shown:
        opened = _OPEN_THOUGHT.search(probes.prompt)
        return opened and ReasoningMarkers(open=(opened[0].strip(),), close=(f"{opened[1]}/{opened[2]}",))
    # The close is what follows reasoning whatever comes next, less what opens that when there is none.
    follows = [between(reply, REASONING, CONTENT if CONTENT in reply else NAME) for reply in shown]
    close = shared_start(follows[0], follows[-1]).strip()
    content_open = probes.plain.partition(CONTENT)[0].strip()
    first = _markers_of(close)[:1]
    if len(shown) == 1 or (first and first[0] in content_open):
        close = first[0] if first else close
    elif content_open and follows[0].strip().endswith(content_open):
        close = follows[0].strip().removesuffix(content_open).strip()
    opening = shown[0].partition(REASONING)[0].lstrip()
    if not opening:
        pieces = atoms(probes.prompt.rstrip().removesuffix(close))
        starts = [place for place, piece in enumerate(pieces) if re.match(TAG, piece)]
        opening = "".join(pieces[starts[-1] :]) if starts else "".join(probes.prompt.split()[-1:])
    if not opening.rstrip()[-1:].isalnum():  # Whitespace matters only where it ends a word.
        opening = opening.rstrip()
    is_bounded = opening.strip() and (close or content_open)
    return ReasoningMarkers(open=(opening,), close=(close,) if close else ()) if is_bounded else None

"""What a request cost and how likely its tokens were, in the shapes that the dialects share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.values.generation import Tally, Token

Key = TypeVar("Key")

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry.


def total(*prompts: Sequence[Tally]) -> Tally:
    """Each argument holds the choices of one prompt. They share it, so it counts once."""
    tallies = [tally for choices in prompts for tally in choices]
    return Tally(
        prompt_tokens=sum(choices[0].prompt_tokens for choices in prompts),
        cached_tokens=sum(min(tally.cached_tokens for tally in choices) for choices in prompts),
        completion_tokens=sum(tally.completion_tokens for tally in tallies),
        reasoning_tokens=sum(tally.reasoning_tokens for tally in tallies),
        asserted=sum(tally.asserted for tally in tallies),
        overruled=sum(tally.overruled for tally in tallies),
        guessed=_added(tally.guessed for tally in tallies),
        accepted=_added(tally.accepted for tally in tallies),
        passes=_added(tally.passes for tally in tallies),
    )


def _added(counts: Iterable[Mapping[Key, int]]) -> dict[Key, int]:
    return dict(sum(map(Counter, counts), Counter[Key]()))


def fill_usage(tally: Tally) -> Json:
    return {
        "fill": {
            "asserted": tally.asserted,
            "guessed": sum(tally.guessed.values()),
            "accepted": sum(tally.accepted.values()),
            "overruled": tally.overruled,
            "forward_passes": sum(tally.passes.values()),
        },
        "fill_details": {
            "passes_by_width": {str(width): count for width, count in sorted(tally.passes.items())},
            "sources": {
                source: {"guessed": count, "accepted": tally.accepted.get(source, 0)}
                for source, count in tally.guessed.items()
            },
        },
    }


def logprob_entries(tokens: Iterable[Token]) -> list[Json]:
    return [
        _entry(token.piece, token.logprob) | {"top_logprobs": [_entry(t.piece, t.logprob) for t in token.top]}
        for token in tokens
        if token.logprob is not None
    ]


def _entry(piece: bytes, logprob: float) -> Json:
    return {
        "token": piece.decode(errors="replace"),
        "logprob": max(LOWEST_LOGPROB, logprob),
        "bytes": list(piece),
    }

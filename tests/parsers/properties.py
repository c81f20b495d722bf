"""What must hold of any text at all. The property test and the fuzzer both check it."""

import re

from mlx_fill.parsers.message import collect
from mlx_fill.parsers.read.markers import SLOT
from mlx_fill.parsers.read.syntax import strings_of
from tests.parsers.support import random_split, stream, written

_ODDS = [*"\n \"'\\{}[](),:=<>`&é🌊", "```", "\\u", "d83c", "tide", "port", "null", "1e999", "0:[1]", "&amp;"]


def fragments(format):
    """Pieces from which to build text that is nearly, but seldom quite, well formed."""
    calls = ("tide", {"port": "Cork", "days": 2}), ("save", {"x": [1, {"y": None}]})
    sample = written(format.name, *calls, content="Aye.", reasoning="Hm.")
    markers = [piece for marker in strings_of(format) for piece in SLOT.split(marker)[::2] if piece]
    cuts = [match.start() for match in re.finditer(r'[<{"]|$', sample)]
    halves = [half for cut in cuts[::3] for half in (sample[:cut], sample[cut:])]
    return [*_ODDS, *dict.fromkeys(markers), written(format.name, calls[0]), sample, *halves]


def check(format, text, seed, prompt_tail=""):
    options = {
        "truncated": bool(seed & 1),
        "in_reasoning": seed & 6 == 6,
        "stop": [["Hm", "k\n"], ["\n", "ay"], ["<", "e."]][seed % 3] * (seed % 7 == 0),
        "prompt_tail": prompt_tail,
    }
    whole = collect(stream(format, [text], **options))
    assert collect(stream(format, text, **options)) == whole
    assert collect(stream(format, random_split(text, seed), **options)) == whole
    for citation in () if prompt_tail else whole.citations:
        section = whole.reasoning if citation.in_reasoning else whole.content
        assert section[citation.start : citation.end] == citation.text

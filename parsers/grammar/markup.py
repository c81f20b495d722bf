"""A format's markers as regular expressions, which match no more than the parser reads."""

import re
from collections.abc import Iterable

from mlx_fill.parsers.grammar.lark import either, literal
from mlx_fill.parsers.read.markers import SLOT

_WORD = r"[0-9A-Za-z_-]{0,32}"
_ID = r"[0-9A-Za-z_-]{0,40}"
_PIECE = re.compile(r"(?<=\}) \{any\}|" + SLOT.pattern + r"|\s+|.")
_BETWEEN_WORDS = re.compile(r"(?<=[\w}])\s+[\w{]")


def pattern(spellings: Iterable[str], **slots: str) -> str:
    """Any of the spellings, less the whitespace around them. Empty if all of them are blank."""
    return either(_spelled(spelling, {"any": _WORD, "id": _ID, **slots}) for spelling in spellings)


def _spelled(spelling: str, slots: dict[str, str]) -> str:
    text, regex = spelling.strip(), ""
    for piece in _PIECE.finditer(text):
        if piece[1]:
            regex += slots.get(piece[1], _WORD)
        elif piece[0] == " {any}":
            regex += f"( {_WORD})?"
        elif piece[0].isspace() and not _BETWEEN_WORDS.match(text, piece.start()):
            regex += f"({literal(piece[0])}|\\x20?)"
        else:
            regex += literal(piece[0])
    ends_in_word = text[-1:].isalnum() or text.endswith("{name}")
    trailing_space = spelling.removeprefix(spelling.rstrip())
    # After a word, the first whitespace character is what shows the word to be over.
    return regex + literal(trailing_space[:1]) if ends_in_word else regex

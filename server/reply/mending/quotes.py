"""Tells the quote that ends a string from one that the model forgot to escape."""

import re

from mlx_fill.server.reply.matcher import Matchers

ANY_TEXT = b"#"  # A grammar that accepts this next is inside a string.

_QUOTE = re.compile(rb"""["']""")
_STRING_BYTES = 2000  # How far back a string is read for open quotes and brackets.
# After a closing quote: punctuation, and then the next key short of its colon.
_UNDECIDED = re.compile(rb"""[\s,}\])]{0,64}(?:["'][^"']{0,200}["']?\s{0,8})?|\s{0,8},\s{0,64}\w{1,64}""")
# How JSON goes on after a string, whether or not the schema allows it there.
_STRUCTURE = re.compile(rb"""\s*(?:\Z|,(?!\s*["'][^\w$@])|[}\])\x01-\x08\x0e-\x1f]|\n\s*["'])""")
# A quote where a quotation may begin, and too little after it to tell, as in `split(","`.
_TOO_SOON = re.compile(rb"""(?:(?<=[(\[{=, "'])["'] ?,? ?["']?|["'] )\Z""")
_OPENERS = {b"}": b"{", b"]": b"[", b")": b"("}


def closing_quotes(grammars: Matchers, text: bytes) -> list[int]:
    """The places in `text` of quotes that end a value, where an escaped one could also stand."""

    def closes(at: int) -> bool:
        before, quote = text[:at], text[at : at + 1]
        return (
            grammars.accepts(before + b"\\" + quote)
            and not grammars.accepts(before + quote + ANY_TEXT)
            and not grammars.accepts(before + quote + b":")
        )

    return [found.start() for found in _QUOTE.finditer(text) if closes(found.start())]


def undecided_from(grammars: Matchers, text: bytes) -> int:
    """The place of a closing quote that later text could yet show to be part of its string."""
    places = (at for at in closing_quotes(grammars, text) if _UNDECIDED.fullmatch(text, at + 1))
    return next(places, len(text))


def is_too_soon(grammars: Matchers, text: bytes) -> bool:
    """Whether `text` has left the grammars after a quote, but could still be going on with its string."""
    last = bytes(grammars.text[-1:])
    return any(_TOO_SOON.match(last + text, len(last) + at) for at in closing_quotes(grammars, text))


def escaped(grammars: Matchers, text: bytes) -> bytes:
    """`text` with a backslash before each quote that its string goes on after."""
    earlier = bytes(grammars.text[-_STRING_BYTES:])
    while not grammars.accepts(text):
        inner = (
            at
            for at in closing_quotes(grammars, text)
            if _is_inner(earlier + text[:at], text[at : at + 1], text[at + 1 :])
        )
        if (at := next(inner, None)) is None:
            break
        text = text[:at] + b"\\" + text[at:]
    return text


def ends_quotation(grammars: Matchers, text: bytes) -> bool:
    """Whether a closing quote in `text` would also pair with an escaped one in its string."""
    earlier = bytes(grammars.text[-_STRING_BYTES:])
    quotes = ((text[at : at + 1], earlier + text[:at]) for at in closing_quotes(grammars, text))
    return any(_string_so_far(before, quote).count(quote) % 2 for quote, before in quotes)


def _string_so_far(before: bytes, quote: bytes) -> bytes:
    return re.split(rb"(?<!\\)" + quote, before)[-1]


def _is_inner(before: bytes, quote: bytes, after: bytes) -> bool:
    if not _STRUCTURE.match(after):
        return True
    string = _string_so_far(before, quote)
    if string.count(quote) % 2 == 0:
        return False
    # A quotation is open, and this ends it, unless a bracket follows that the string has not opened.
    bracket = after.lstrip()[:1]
    return bracket not in _OPENERS or string.count(_OPENERS[bracket]) > string.count(bracket)

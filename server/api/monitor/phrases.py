"""What the log and the page say about a request. None of it is a message's text."""

import re

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.values.attachment import ImageError
from mlx_fill.server.values.generation import CacheMiss

_MOST_CHARACTERS = 600
# A quotation may have been cut short, and so have no end.
_QUOTATION = re.compile(r"""(?<!\w)b?(['"`])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)
_NAME = re.compile(r"""(['"`])[\w./:-]{1,100}\1""")
# What follows these is the name of a limit, tool or model, or one of the values that a field takes.
_BEFORE_NAMES = ("limit ", "named ", "names ", "tool ", "set ", " be ", " of ", " or ", "', ", '", ')
_FIGURES = (
    ("finish_reason", "finish={}"),
    ("prompt_tokens", "prompt={}"),
    ("cached_share", "cached={:.0%}"),
    ("output_tokens", "output={}"),
    ("filled_share", "filled={:.0%}"),
    ("overruled_tokens", "overruled={}"),
    ("queue_seconds", "queue={:.2f}s"),
    ("first_token_seconds", "first_token={:.2f}s"),
    ("tokens_per_second", "speed={:.1f}tok/s"),
    ("model", "model={}"),
)


def cause_of(error: ApiError) -> str:
    """The error in our own words. Only the client is told what it quotes."""
    message = str(error)[:_MOST_CHARACTERS]
    # What a template, a grammar's compiler or a library says follows a colon, and may repeat anything.
    if error.__cause__ and not isinstance(error.__cause__, ImageError) and ": " in message:
        message = f"{message.partition(': ')[0]}. The client was told more."

    def unless_a_name(quotation: re.Match[str]) -> str:
        is_name = message.endswith(_BEFORE_NAMES, 0, quotation.start()) and _NAME.fullmatch(quotation[0])
        return quotation[0] if is_name else "'...'"

    return _QUOTATION.sub(unless_a_name, message)


def describe_miss(miss: CacheMiss, cached_tokens: int) -> str:
    if miss.cause == "new":
        return "Nothing like this prompt was cached."
    if miss.cause == "evicted":
        return "This conversation was answered before, but its cache has been evicted."
    where = f"token {miss.token}" + (f", in {miss.place}" if miss.place else "")
    if miss.cause == "diverged":
        return f"The prompt diverged from the cache at {where}."
    return (
        f"The prompt matched the cache up to {where}, "
        f"but this model's last checkpoint before that is at token {cached_tokens}."
    )


def log_line(summary: Json) -> str:
    """One line, whatever a path or a tool's name holds."""
    words = [summary["endpoint"], summary["id"], summary["outcome"]]
    if error := summary["error"]:
        words += [str(error["status"]), error["code"]]
    words += [shape.format(summary[key]) for key, shape in _FIGURES if summary[key] is not None]
    words += [f"| {note['message']}" for note in (error, summary["cache_miss"]) if note]
    line = " ".join(filter(None, words))
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)

"""Every limit on a request but those on images, which are `ImageLimits`. docs/limits.md states them."""

from dataclasses import dataclass
from typing import Any

from pydantic import AfterValidator, BeforeValidator


@dataclass(frozen=True, slots=True)
class RequestLimits:
    body_bytes: int = 128 * 2**20
    text_bytes: int = 16 * 2**20  # The body without its attachments' base64.
    large_bodies: int = 2  # Those over `text_bytes` that are held at once. Others wait.
    body_seconds: int = 60
    # Counted in strings too, since call arguments are JSON inside a string.
    commas_and_brackets: int = 1_000_000
    objects: int = 100_000
    nesting: int = 64
    messages: int = 20_000
    parts: int = 2048
    tools: int = 1024
    tool_name_characters: int = 256
    schema_bytes: int = 256 * 2**10
    answer_choices: int = 4096
    documents: int = 1024
    texts: int = 2048  # To embed, or to rerank.
    choices: int = 16
    completions: int = 64
    stop_strings: int = 64
    stop_characters: int = 1024
    logit_biases: int = 4096
    top_logprobs: int = 20
    tokenize_characters: int = 1_000_000
    unread_steps: int = 8192
    unread_seconds: int = 120
    stored_responses: int = 1024
    stored_bytes: int = 64 * 2**20
    stored_item_bytes: int = 32 * 2**20
    stored_image_bytes: int = 256 * 2**20


LIMITS = RequestLimits()


def enforce(limit: str, size: int) -> None:
    """Raise `ValueError` if `size` is over the limit of that name."""
    if size > (most := getattr(LIMITS, limit)):
        raise ValueError(f"{size} is over the limit '{limit}' of {most}")


def at_most(limit: str) -> BeforeValidator:
    """Holds a field's length to a limit, before any time goes into its items."""

    def check(value: Any) -> Any:
        if isinstance(value, list | dict | str):
            enforce(limit, len(value))
        return value

    return BeforeValidator(check)


def no_more_than(limit: str) -> AfterValidator:
    """Holds a number to a limit."""

    def check(number: int) -> int:
        enforce(limit, number)
        return number

    return AfterValidator(check)

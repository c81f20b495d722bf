"""Shortens a conversation that has outgrown the context, for the requests that allow it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from mlx_fill.server.values.attachment import MARK
from mlx_fill.server.values.conversation import Conversation, Message, RequestError

Fits = Callable[[Conversation], bool]

DROPPED_AT_ONCE = 8  # The cut then stays put for some turns, and the prompt stays cached.
LEAST_CLIPPED_CHARACTERS = 2000


def within(tokens: int, count: Callable[[Conversation], int]) -> Fits:
    def fits(conversation: Conversation) -> bool:
        try:
            return count(conversation) <= tokens
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    return fits


def without_oldest(conversation: Conversation, fits: Fits) -> Conversation:
    """Instructions, loaded tools and the last message stay, whether they fit or not."""
    if fits(conversation):
        return conversation
    messages = conversation.messages
    opening = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))

    def from_message(first: int) -> Conversation:
        loads = (
            Message("system", loads=message.loads) for message in messages[opening:first] if message.loads
        )
        return replace(conversation, messages=(*messages[:opening], *loads, *messages[first:]))

    cuts = range(opening, len(messages))
    if not cuts:
        return conversation
    least = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda first: fits(from_message(first)))
    rounded = math.ceil(least / DROPPED_AT_ONCE) * DROPPED_AT_ONCE
    # Rounding up must not cost more than half of the messages that would have fitted.
    is_cheap = rounded - least < (len(cuts) - least) / 2
    return from_message(cuts[rounded if is_cheap else least])


def clipped(conversation: Conversation, fits: Fits) -> Conversation:
    """The longest messages, mostly tools' results, lose their middles."""
    most = max((len(m.content) for m in conversation.messages if m.role != "system"), default=0)
    shorter = conversation
    while (most := most * 2 // 3) >= LEAST_CLIPPED_CHARACTERS and not fits(shorter):
        shorter = replace(conversation, messages=tuple(_clip(m, most) for m in conversation.messages))
    return shorter


def _clip(message: Message, most: int) -> Message:
    text = message.content
    if message.role == "system" or len(text) <= most:
        return message
    head, tail = most // 2, len(text) - most // 2
    for mark in MARK.finditer(text):  # An attachment stays whole or goes whole.
        head, tail = (mark.start() if mark.start() < cut < mark.end() else cut for cut in (head, tail))
    return replace(message, content=f"{text[:head]}\n[…]\n{text[tail:]}")

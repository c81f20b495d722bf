"""Decides what becomes of each attachment: an image that the model sees, a note, or a refusal."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol

from mlx_fill.server.prompt.encoder import TooLongError
from mlx_fill.server.values.attachment import IMAGE_LIMITS, MARK, Attachment, ImageError
from mlx_fill.server.values.conversation import Message, RequestError
from mlx_fill.server.values.input import Image

logger = logging.getLogger(__name__)

_DROPPED_AT_ONCE = 32  # The cut then stays put for some turns, and the prompt stays cached.
_BLIND = "this model's vision weights cannot be loaded"
_OVER_LIMIT = f"over the limit 'images' of {IMAGE_LIMITS.images}"


class ImageReader(Protocol):
    @property
    def markup(self) -> str:
        """What the model's chat template writes for an image."""

    @property
    def slot_token(self) -> str: ...

    @property
    def blind(self) -> bool:
        """Whether the model's vision weights have failed to load."""

    def read(self, attachment: Attachment) -> Image:
        """Raises `ImageError`."""


ImageOrNote = Image | str  # The string is a note.


def outcomes(
    messages: Sequence[Message], reader: ImageReader | None, limit: int
) -> list[dict[str, ImageOrNote]]:
    """For each message, by mark. Raises `RequestError`, or `TooLongError` past `limit` tokens of images.

    Only the newest message is ever refused: a client sends its history again with every turn.
    """
    if reader and reader.blind:
        return [{each.mark: each.note(_BLIND) for each in message.attachments} for message in messages]
    results: list[dict[str, ImageOrNote]] = [{} for _ in messages]
    newest, tokens = _newest(messages), 0
    counts = [len(_visible(message)) if reader else 0 for message in messages]
    room, fresh = _most_shown(sum(counts)), sum(counts[newest:])
    if fresh > IMAGE_LIMITS.images:
        raise RequestError(f"The last message has {fresh} images, which is {_OVER_LIMIT}.", "messages")
    room = max(room, fresh)
    for at, message in reversed(list(enumerate(messages))):  # So that a refusal waits for no old image.
        results[at] = {each.mark: each.note(_unread(each.kind, bool(reader))) for each in message.attachments}
        if not (reader and counts[at]):
            continue
        room -= counts[at]
        for number, attachment in enumerate(_visible(message), 1):
            try:
                if room < 0:
                    raise ImageError(f"the conversation is {_OVER_LIMIT}")
                results[at][attachment.mark] = image = reader.read(attachment)
            except ImageError as error:
                if at >= newest:
                    raise _refusal(message, number, attachment, error) from error
                results[at][attachment.mark] = attachment.note(str(error))
            else:
                if (tokens := tokens + sum(image.layout.runs)) > limit:
                    raise TooLongError(tokens)
    return results


def written_out(
    message: Message, results: Mapping[str, ImageOrNote], label: Callable[[Image], str]
) -> Message:
    """The message with a note, or an image's label, in place of each attachment's mark."""
    if not results:
        return message
    texts = {mark: result if isinstance(result, str) else label(result) for mark, result in results.items()}
    content, reasoning = (
        MARK.sub(lambda hit: texts.get(hit[0], hit[0]), text) for text in (message.content, message.reasoning)
    )
    return replace(message, content=content, reasoning=reasoning, attachments=())


def _visible(message: Message) -> list[Attachment]:
    """Models are trained on images from users and tools. A shortened message may have lost some."""
    if message.role not in ("user", "tool") or not message.attachments:
        return []
    marks = set(MARK.findall(message.content))
    return [each for each in message.attachments if each.kind == "image" and each.mark in marks]


def _newest(messages: Sequence[Message]) -> int:
    """Where the last message begins. The results of parallel calls count as one."""
    at = max((at for at, message in enumerate(messages) if message.role != "system"), default=0)
    while at and messages[at].role == messages[at - 1].role == "tool":
        at -= 1
    return at


def _most_shown(images: int) -> int:
    excess = max(images - IMAGE_LIMITS.images, 0)
    return images - math.ceil(excess / _DROPPED_AT_ONCE) * _DROPPED_AT_ONCE


def _refusal(message: Message, number: int, attachment: Attachment, error: ImageError) -> RequestError:
    name = f" ({attachment.name!r})" if attachment.name else ""
    place = f"the result of call {message.call_id!r:.80}" if message.role == "tool" else "the last message"
    return RequestError(
        f"Image {number}{name} in {place} cannot be read: {error}.", "messages", "invalid_image"
    )


@cache
def _unread(kind: str, sees: bool) -> str:
    """Why the model gets only a note. It is cached so that the log says it once."""
    if sees and kind == "image":
        return "only a user's message or a tool's result can hold one"
    reason = f"this model can only read text{' and images' if sees else ''}"
    logger.warning("%s, so each %s in a request reaches it as a short note.", reason.capitalize(), kind)
    return reason

"""Compaction: the model sums a history up, and the client carries the summary in place of it."""

import base64
from collections.abc import Sequence
from dataclasses import replace

from mlx_fill.server.api.http.body import parse_json
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.responses.history import ITEMS, as_json, lost
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.shared.content import as_summary, attachments_of, text_of
from mlx_fill.server.values.conversation import Conversation, Message, ToolChoice
from mlx_fill.server.values.generation import Limits

SEAL = "mlx-fill.1."  # Tells our items from those that only OpenAI can read.
IMAGE_CHARACTERS = 4000  # Text of about as many tokens as a screenshot.
REQUEST = (
    "Stop here and write a summary that will replace the conversation above. Give the goal, the user's "
    "wishes, what has been done and found, exact names, paths and values that are still needed, and what "
    "is left to do. Write only the summary."
)


def summarising(conversation: Conversation, tokens: int) -> Conversation:
    """Asks for a summary of this many tokens at most. The tools stay, so that the prompt stays cached."""
    return replace(
        conversation,
        messages=(*conversation.messages, Message("user", REQUEST)),
        tool_choice=ToolChoice("auto" if conversation.shown_tools else "none"),
        withdrawn=frozenset(tool.name for tool in conversation.shown_tools),
        answer=None,
        grammar=None,
        effort=conversation.effort or "none",
        thinking_budget=tokens // 4,
        limits=Limits(tokens),
    )


def sealed(summary: str, history: Sequence[InputItem]) -> Json:
    """The compaction item. It carries all that it stands for, and so outlives the server's memory."""
    said = {"role": "user", "content": as_summary(summary)}
    settings = [
        item.model_copy(update={"type": "additional_tools"}) if item.tools else item
        for item in history
        if item.tools or item.type == "configuration_update"
    ]
    content = base64.b64encode(as_json([*settings, InputItem.model_validate(said)])).decode()
    return {"type": "compaction", "id": new_id("cmp_"), "encrypted_content": SEAL + content}


def unsealed(history: Sequence[InputItem], kept_characters: int) -> list[InputItem]:
    """The last compaction item takes the place of all before it that is not `retained`."""
    start, opening = 0, []
    for at, item in reversed(list(enumerate(history))):
        if item.type == "compaction" and (contents := _contents(item.encrypted_content)):
            start, opening = at + 1, [*retained(history[:at], kept_characters), *contents]
            break
    unreadable = lost("The summary of the conversation so far")
    return opening + [unreadable if item.type == "compaction" else item for item in history[start:]]


def _contents(content: str) -> list[InputItem]:
    if not content.startswith(SEAL):
        return []
    try:
        return ITEMS.validate_python(parse_json(base64.b64decode(content.removeprefix(SEAL))))
    except ValueError:
        return []


def retained(history: Sequence[InputItem], characters: int) -> list[InputItem]:
    """What stays word for word beside a summary: instructions, and the user's newest messages that fit."""
    kept = []
    for item in reversed(history):
        if item.type != "message" or item.role == "assistant":
            continue
        if item.role == "user":
            images = sum(bool(attachment.source) for attachment in attachments_of(item.content))
            characters -= len(text_of(item.content)) + IMAGE_CHARACTERS * images
        if item.role != "user" or characters >= 0:
            kept.append(item)
    return kept[::-1]

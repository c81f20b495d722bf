"""Compaction: the model sums a history up, and the client carries the summary in place of it."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlx_fill.server.api.body import parse_json
from mlx_fill.server.api.content import text_of
from mlx_fill.server.api.responses.history import ITEMS, as_json, lost
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.wire import Json, new_id
from mlx_fill.server.engine.job import Limits
from mlx_fill.server.prompt.conversation import Conversation, Message, RequestError, ToolChoice

SEAL = "mlx-fill.1."  # Tells our items from those that only OpenAI can read.
MOST_SUMMARY_TOKENS = 4096
LEAST_CLIPPED_CHARACTERS = 1000
REQUEST = (
    "Stop here and write a summary that will replace the conversation above. Give the goal, the user's "
    "wishes, what has been done and found, exact names, paths and values that are still needed, and what "
    "is left to do. Write only the summary."
)


def summarising(
    conversation: Conversation, context_tokens: int, count: Callable[[Conversation], int]
) -> Conversation:
    """Asks for the summary, after a prompt that stays as it was, and so cached, if there is room for both."""
    room = min(MOST_SUMMARY_TOKENS, context_tokens // 8)
    asking = replace(
        conversation,
        messages=(*conversation.messages, Message("user", REQUEST)),
        tool_choice=ToolChoice("auto" if conversation.shown_tools else "none"),
        withdrawn=frozenset(tool.name for tool in conversation.shown_tools),
        answer=None,
        grammar=None,
        effort=conversation.effort or "none",
        thinking_budget=room // 4,
        limits=Limits(room),
    )
    while not _fits(asking, context_tokens - room, count):
        if (shorter := _shortened(asking.messages)) == asking.messages:
            break
        asking = replace(asking, messages=shorter)
    return asking


def _fits(conversation: Conversation, tokens: int, count: Callable[[Conversation], int]) -> bool:
    try:
        return count(conversation) <= tokens
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        return False


def _shortened(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A history that has outgrown the context loses the middles of long messages, and then old messages."""
    kept = int(messages[0].role == "system")
    opening, turns = messages[:kept], messages[kept:]
    longest = max(len(message.content) for message in turns)
    if longest <= LEAST_CLIPPED_CHARACTERS:
        first, *middle = turns[:-1] or turns  # The first states the task, and the last asks for the summary.
        return (*opening, first, *middle[len(middle) // 4 + 1 :], turns[-1]) if middle else messages
    end = longest // 3
    return opening + tuple(
        replace(m, content=f"{m.content[:end]}\n[…]\n{m.content[-end:]}")
        if len(m.content) > 2 * end + 5
        else m
        for m in turns
    )


def sealed(summary: str, history: Sequence[InputItem]) -> Json:
    """The compaction item. It carries all that it stands for, and so outlives the server's memory."""
    said = {"role": "user", "content": f"A summary of the conversation so far:\n{summary}"}
    settings = [
        item.model_copy(update={"type": "additional_tools"}) if item.tools else item
        for item in history
        if item.tools or item.type == "configuration_update"
    ]
    content = base64.b64encode(as_json([*settings, InputItem.model_validate(said)])).decode()
    return {"type": "compaction", "id": new_id("cmp_"), "encrypted_content": SEAL + content}


def unsealed(history: Sequence[InputItem]) -> list[InputItem]:
    """A compaction item takes the place of all before it, apart from what people said."""
    start, opening = 0, []
    for at, item in reversed(list(enumerate(history))):
        if item.type == "compaction" and (contents := _contents(item.encrypted_content)):
            start, opening = at + 1, [*filter(_is_from_people, history[:at]), *contents]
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


def _is_from_people(item: InputItem) -> bool:
    return item.type == "message" and item.role != "assistant"


def retained(history: Sequence[InputItem], characters: int) -> list[Json]:
    """What stays word for word beside a summary: instructions, and the user's newest messages that fit."""
    kept: list[Json] = []
    for item in filter(_is_from_people, reversed(history)):
        text = text_of(item.content)
        characters -= len(text) if item.role == "user" else 0
        if item.role != "user" or characters >= 0:
            head = {"type": "message", "id": new_id("msg_"), "status": "completed", "role": item.role}
            kept.append(head | {"content": [{"type": "input_text", "text": text}]})
    return kept[::-1]

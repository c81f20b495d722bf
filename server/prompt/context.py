"""The parts of a conversation that its reply may copy, as fill wants them."""

from collections.abc import Iterator, Mapping

from mlx_fill.fill.guess import Context
from mlx_fill.server.values.conversation import Conversation

_RECENT_MESSAGES = 32


def context_of(conversation: Conversation) -> Context:
    messages = conversation.messages
    passages = [
        text
        for tool in conversation.shown_tools
        for text in (*_texts(tool.parameters), f" {tool.name} {tool.description}")
    ]
    passages += _texts(conversation.documents)
    for message in messages:
        passages += [message.reasoning, message.content, *_texts([call.arguments for call in message.calls])]
    question = next((message.content for message in reversed(messages) if message.role == "user"), "")
    calls = [call for message in messages[-_RECENT_MESSAGES:] for call in message.calls][::-1]
    focus, last_tool = question, None
    if messages[-1].role == "tool":
        focus, last_tool = f"{question[:1000]}\n{messages[-1].content}", calls[0].name if calls else ""
    return Context(
        passages, focus, last_tool, [call.arguments for call in calls[:8]], conversation.prediction
    )


def _texts(value: object) -> Iterator[str]:
    """The strings within a JSON value, in order."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, Mapping | list | tuple):
            waiting += reversed(list(item.values() if isinstance(item, Mapping) else item))

"""The parts of a conversation that its reply may copy, as fill wants them."""

from mlx_fill.fill.guess import Context
from mlx_fill.server.values.conversation import Conversation

_RECENT_MESSAGES = 32


def context_of(conversation: Conversation) -> Context:
    messages = conversation.messages
    passages = [tool.description for tool in conversation.shown_tools]
    passages += [
        value for document in conversation.documents for value in document.values() if isinstance(value, str)
    ]
    for message in messages:
        values = [value for call in message.calls for value in call.arguments.values()]
        passages += [text for text in (message.content, *values) if isinstance(text, str)]
    question = next((message.content for message in reversed(messages) if message.role == "user"), "")
    calls = [call for message in messages[-_RECENT_MESSAGES:] for call in message.calls][::-1]
    focus, last_tool = question, None
    if messages[-1].role == "tool":
        focus, last_tool = f"{question[:1000]}\n{messages[-1].content}", calls[0].name if calls else ""
    return Context(
        passages, focus, last_tool, [call.arguments for call in calls[:8]], conversation.prediction
    )

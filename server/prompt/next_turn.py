"""The start that a conversation's next prompt will have, whatever is said next."""

from dataclasses import replace
from os.path import commonprefix

from mlx_fill.parsers.message import ParsedMessage
from mlx_fill.parsers.strict_json import strict_json
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.builder import PromptBuilder
from mlx_fill.server.values.conversation import Conversation, Message, RequestError


def next_opening(builder: PromptBuilder, conversation: Conversation, reply: ParsedMessage) -> list[int]:
    """The ids up to the user's next words, or to the results of the reply's calls. Empty if unknown."""
    if conversation.continue_final:
        return []
    earlier = [message for message in conversation.messages if message.role == "assistant"]
    sends_reasoning_back = not earlier or any(message.reasoning for message in earlier)

    def prompt_with(words: str) -> list[int]:
        calls = tuple(
            ToolCall(str(number), call.name, strict_json(call.arguments))
            for number, call in enumerate(reply.calls)
        )
        said = Message("assistant", reply.content, reply.reasoning if sends_reasoning_back else "", calls)
        answers = [Message("tool", words, call_id=call.id) for call in calls] or [Message("user", words)]
        return builder.build(replace(conversation, messages=(*conversation.messages, said, *answers))).ids

    try:
        shared = list(commonprefix([prompt_with("A"), prompt_with("B")]))
    except (RequestError, ValueError):  # Such as a conversation that has outgrown the context.
        return []
    return shared[:-2]  # The last tokens could merge with the real words.

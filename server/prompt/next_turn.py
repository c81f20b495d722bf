"""The start that a conversation's next prompt will have, whatever is said next."""

from dataclasses import replace
from os.path import commonprefix

from mlx_fill.parsers.message import ParsedMessage
from mlx_fill.parsers.strict_json import strict_json
from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.builder import Prompt, PromptBuilder
from mlx_fill.server.values.conversation import Conversation, Message, RequestError
from mlx_fill.server.values.generation import Mark
from mlx_fill.server.values.input import Input


def next_opening(builder: PromptBuilder, conversation: Conversation, reply: ParsedMessage) -> Input | None:
    """The prompt up to the user's next words, or to the results of the reply's calls, if it is known."""
    if conversation.continue_final:
        return None
    earlier = [message for message in conversation.messages if message.role == "assistant"]
    sends_reasoning_back = not earlier or any(message.reasoning for message in earlier)

    def prompt_with(words: str) -> Prompt:
        calls = tuple(
            ToolCall(str(number), call.name, strict_json(call.arguments))
            for number, call in enumerate(reply.calls)
        )
        said = Message("assistant", reply.content, reply.reasoning if sends_reasoning_back else "", calls)
        answers = [Message("tool", words, call_id=call.id) for call in calls] or [Message("user", words)]
        return builder.build(replace(conversation, messages=(*conversation.messages, said, *answers)))

    try:
        first, second = prompt_with("A"), prompt_with("B")
    except (RequestError, ValueError):  # Such as a conversation that has outgrown the context.
        return None
    length = (
        len(commonprefix([first.ids, second.ids])) - 2
    )  # The last tokens could merge with the real words.
    if length <= max((tile.end for tile in first.tiles), default=0):
        return None
    return Input.of(first.ids[:length], {length: Mark.TURN}, first.tiles)

"""Puts into a message's text what chat templates have no place for."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlx_fill.server.prompt.template import schemas
from mlx_fill.server.values.conversation import AnswerSchema, Message, extend_system


def with_answer_schema(messages: Sequence[Message], answer: AnswerSchema | None) -> list[Message]:
    """A grammar makes the answer valid, but only the prompt can tell the model what the fields mean."""
    if answer is None:
        return list(messages)
    schema = json.dumps(answer.schema, ensure_ascii=False)
    order = f"Give your final answer as JSON that fits this schema: {schema}"
    return extend_system(messages, f"{order}\n{answer.description}" if answer.description else order)


def with_speakers(messages: Sequence[Message], continues_final: bool) -> Iterator[Message]:
    """A model copies what its own turns begin with, so those are named only where the speaker changes."""
    assistant = ""
    for at, message in enumerate(messages, 1):
        named = bool(message.name and message.content)
        if named and message.role == "assistant":
            named = message.name != assistant and not (continues_final and at == len(messages))
            assistant = message.name
        yield replace(message, content=f"{message.name}: {message.content}") if named else message


def with_loaded_tools(message: Message) -> Message:
    if not message.loads:
        return message
    declared = schemas.declare(message.loads, schemas.Detail.AS_SENT)
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in declared)
    return _extended(message, f"You can now call these functions:\n{listing}")


def with_example(message: Message, call: str) -> Message:
    return _extended(message, f"To call one, answer in exactly this form:\n{call}")


def _extended(message: Message, paragraph: str) -> Message:
    return replace(message, content=f"{message.content}\n\n{paragraph}" if message.content else paragraph)

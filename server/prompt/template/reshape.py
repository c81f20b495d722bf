"""Reshapes a conversation into messages that one template accepts, without losing any."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.prompt.template import plain_tools
from mlx_fill.server.prompt.template.quirks import Json, Quirks
from mlx_fill.server.values.conversation import Message


def reshape(messages: Sequence[Message], quirks: Quirks) -> list[Json]:
    messages = list(_pair_results(messages, quirks.named_ids))
    if not quirks.writes_calls:
        messages = plain_tools.as_text(messages)
    if not quirks.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    messages = _fit_roles(messages, quirks)
    names = {call.id: call.name for message in messages for call in message.calls}
    return [_as_json(message, names, quirks) for message in messages]


def _pair_results(messages: Sequence[Message], named_ids: bool) -> Iterator[Message]:
    """Give calls ids that any template takes, and put results in their calls' order.

    Many templates show no ids, so order is all that ties a result to its call.
    """
    count = 0
    unanswered: list[tuple[str, str]] = []  # (the client's id, ours)
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            yield from _answer(list(group), unanswered)
            continue
        for message in group:
            calls = []
            for call in message.calls:
                digest = hashlib.sha256(f"{count} {call.id!r}".encode()).hexdigest()[:9]
                key = f"functions.{call.name}:{count}" if named_ids else digest
                calls.append(ToolCall(key, call.name, call.arguments))
                count += 1
            unanswered = [(old.id, new.id) for old, new in zip(message.calls, calls, strict=True)]
            yield replace(message, calls=tuple(calls)) if calls else message


def _answer(results: list[Message], calls: list[tuple[str, str]]) -> Iterator[Message]:
    """Each call takes the first result with its id, or else the first with an id that no call has."""
    places: dict[str | None, deque[int]] = {key: deque() for key in (None, *(theirs for theirs, _ in calls))}
    for at, result in enumerate(results):
        places.get(result.call_id, places[None]).append(at)
    left = dict(enumerate(results))
    for theirs, ours in calls:
        if fitting := places[theirs] or places[None]:
            yield replace(left.pop(fitting.popleft()), call_id=ours)
    # Templates raise on a result whose call was compacted away, or drop it.
    yield from (Message("user", result.content) for result in left.values())


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Parallel calls become a message each, followed by its result."""
    results = {message.call_id: message for message in messages if message.role == "tool"}
    for message in messages:
        if message.role != "tool":
            yield replace(message, calls=message.calls[:1]) if len(message.calls) > 1 else message
        for number, call in enumerate(message.calls):
            if number:
                yield Message("assistant", calls=(call,))
            if call.id in results:
                yield results[call.id]


def _fit_roles(messages: Sequence[Message], quirks: Quirks) -> list[Message]:
    """Recasts, merges and adds messages until their roles come in an order that the template takes."""
    turns: list[list[Message]] = []  # Each becomes one message.
    for message in messages:
        previous = turns[-1][-1].role if turns else None
        opening = previous is None or (previous == "system" and len(turns) == 1)
        if message.role == "system" and not (quirks.system if opening else quirks.late_system):
            message = replace(message, role="user")
        if message.role == "assistant":
            if not (message.content or message.calls or quirks.empty_replies):
                continue
            if opening and quirks.needs_user:
                turns.append([Message("user")])
            if message.calls and message.content:
                *before, message = _fit_aside(message, quirks)
                turns += ([aside] for aside in before)
        if message.role == "user" and previous == "tool" and not quirks.user_after_result:
            turns.append([Message("assistant", "OK.")])
        last = turns[-1][-1] if turns else None
        merges = opening if message.role == "system" else not quirks.repeats_roles and message.role != "tool"
        if last and merges and last.role == message.role and not last.calls:
            turns[-1].append(message)
        else:
            turns.append([message])
    if quirks.needs_user and all(turn[0].role == "system" for turn in turns):
        turns.append([Message("user")])
    return [
        replace(turn[-1], content=_join(*(part.content for part in turn))) if len(turn) > 1 else turn[0]
        for turn in turns
    ]


def _fit_aside(message: Message, quirks: Quirks) -> list[Message]:
    """Keep the words that came with a call, under a template that would drop them or raise."""
    if message.reasoning and not quirks.reasoning_with_content:
        return [replace(message, content="", reasoning=_join(message.reasoning, message.content))]
    if not quirks.content_with_calls:
        between = [] if quirks.repeats_roles else [Message("user", "Go on.")]
        return [Message("assistant", message.content), *between, replace(message, content="")]
    return [message]


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _as_json(message: Message, names: dict[str, str], quirks: Quirks) -> Json:
    result: Json = {"role": message.role, "content": message.content}
    if message.reasoning:
        result[quirks.reasoning_key] = message.reasoning
    if message.calls:
        result["tool_calls"] = [_call_as_json(call, quirks.string_arguments) for call in message.calls]
    if message.role == "tool":
        result |= {"tool_call_id": message.call_id, "name": names[message.call_id]}
    return result


def _call_as_json(call: ToolCall, as_string: bool) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_string else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

"""Recorded conversations, and whether a server's answer is the recorded reply."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from mlx_fill.configs.complaints import complaint
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_text
from mlx_fill.server.cli.timing.client import Answer, Json


def _joined(content: object) -> object:
    """Content is a string, null, or a list of text parts."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(str(part.get("text", "")) for part in content)
    return "" if content is None else content


_Text = Annotated[str, BeforeValidator(_joined)]


class _Function(BaseModel):
    name: str
    arguments: str | Json = ""


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Text = ""
    reasoning: _Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Call] | None = None


class _Line(BaseModel):
    tools: list[Json] | None = None
    messages: list[_Message]
    line_id: str | None = None  # Only in a server's request log.
    continues: str | None = None  # The line whose tools and messages, without its reply, come first.


@dataclass(frozen=True, slots=True)
class Turn:
    place: str  # Where it stands in its file.
    request: Json
    content: str
    reasoning: str
    calls: Sequence[tuple[str, Json | None]]  # Names and arguments; None for what is not a JSON object.


@dataclass(frozen=True, slots=True)
class Run:
    """Its replies are the assistant's messages. One that opens the conversation answers nothing."""

    name: str
    tools: Sequence[Json]
    messages: Sequence[Json]
    first_reply: int = 1  # The messages before this position are only history.
    earlier: Sequence["Run"] = ()  # Of a logged request: those before it in its conversation.

    def __len__(self) -> int:
        return sum(
            message["role"] == "assistant"
            for run in (*self.earlier, self)
            for message in run.messages[run.first_reply :]
        )

    def turns(self) -> Iterator[Turn]:
        for run in (*self.earlier, self):
            yield from run._own_turns()

    def _own_turns(self) -> Iterator[Turn]:
        messages = [_Message.model_validate(message) for message in self.messages[self.first_reply :]]
        # A run with no reasoning in it was made with thinking off.
        fields: Json = {"reasoning_effort": "medium" if any(m.reasoning for m in messages) else "none"}
        fields |= {"tools": self.tools} if self.tools else {}
        for at, message in enumerate(messages, self.first_reply):
            if message.role == "assistant":
                functions = [call.function for call in message.tool_calls or ()]
                yield Turn(
                    f"{self.name}, message {at + 1}",
                    fields | {"messages": self.messages[:at]},
                    message.content,
                    message.reasoning,
                    [(function.name, _as_object(function.arguments)) for function in functions],
                )


def read_runs(path: Path) -> list[Run]:
    """A line is one conversation: the `tools` and `messages` of a chat request.

    A line of `--log-requests` is one turn, its last message, and joins the line that it continues.
    """
    conversations: list[list[Run]] = []
    logged: dict[str, tuple[Run, list[Run]]] = {}  # Each line's request, and its conversation.
    for number, recorded in _lines(path):
        run = Run(f"line {number}", recorded.get("tools") or (), recorded["messages"])
        if (continued := recorded.get("continues")) is None:
            conversation: list[Run] = []
            conversations.append(conversation)
        elif continued in logged:
            before, conversation = logged[continued]
            run = replace(run, tools=before.tools, messages=[*before.messages[:-1], *run.messages])
        else:
            raise UserError(
                f"{path}, line {number}: it continues {continued!r:.40}, and no line above has that id."
            )
        if line_id := recorded.get("line_id"):
            run = replace(run, first_reply=max(len(run.messages) - 1, 1))
            logged[line_id] = run, conversation
        conversation.append(run)
    runs = [replace(last, earlier=tuple(earlier)) for *earlier, last in conversations]
    if not any(runs):
        raise UserError(f"{path} has no assistant's reply to replay.")
    return runs


def _lines(path: Path) -> Iterator[tuple[int, Json]]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold as they are.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                recorded = json.loads(line)
                _Line.model_validate(recorded)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: {_explain(error)}") from None
            yield number, recorded


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON at column {error.colno} ({error.msg})."
    if not isinstance(error, ValidationError):
        return f"not JSON that can be read ({error})."
    place, rule = complaint(error)
    return f"{place or 'a run has `tools` and `messages`'}: {rule}."


class Outcome(Enum):
    SAME = "came back as written"
    TYPED = "came back with values in their schema's type"
    CHANGED = "came back changed"
    FAILED = "got an error"
    UNWRITABLE = "cannot be written in this template"


def compare(turn: Turn, answer: Answer) -> tuple[Outcome, str]:
    """Also says what differs. Space around content and reasoning is the template's, and does not count."""
    calls = [(call["function"]["name"], _as_object(call["function"]["arguments"])) for call in answer.calls]
    for part, recorded, given in (
        ("the tools called", str([name for name, _ in turn.calls]), str([name for name, _ in calls])),
        ("the content", turn.content.strip(), answer.content.strip()),
        ("the reasoning", turn.reasoning.strip(), answer.reasoning.strip()),
    ):
        if recorded != given:
            return Outcome.CHANGED, _difference(part, recorded, given)
    outcome = Outcome.SAME
    for (name, before), (_, after) in zip(turn.calls, calls, strict=True):
        if not _same_but_for_type(before, after):
            return Outcome.CHANGED, _difference(f"the arguments of {name!r}", _dump(before), _dump(after))
        if _dump(before) != _dump(after):
            outcome = Outcome.TYPED
    return outcome, ""


def _same_but_for_type(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same_but_for_type(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same_but_for_type, first, second))
    if isinstance(first, str) == isinstance(second, str):
        return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)
    text, value = (first, second) if isinstance(first, str) else (second, first)
    try:  # Templates spell a value as JSON or as Python does.
        return text == str(value) or _dump(json.loads(text)) == _dump(value)
    except ValueError:
        return False


def _difference(part: str, recorded: str, given: str) -> str:
    shared = next((n for n, (a, b) in enumerate(zip(recorded, given, strict=False)) if a != b), None)
    start = max((min(len(recorded), len(given)) if shared is None else shared) - 20, 0)
    return f"{part}: {recorded[start : start + 60]!r} became {given[start : start + 60]!r}"


def _as_object(arguments: str | Json) -> Json | None:
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)

"""The one form into which every dialect turns a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.values.attachment import Attachment
from mlx_fill.server.values.generation import Limits, Sampling

DEFAULT_EFFORT = "default"  # Thinking is on, at the level that the template takes when it is given none.

RawPrompt = str | tuple[int, ...]  # Text or token ids that reach the model as they are.


class RequestError(Exception):
    """The request cannot be served as it stands. `param` names the field, in chat completions' words."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def overlong(context_tokens: int, tokens: int, param: str) -> RequestError:
    """In OpenAI's words and with its code, on which agents compact their history."""
    return RequestError(
        f"This model's maximum context length is {context_tokens} tokens. "
        f"However, your {param} resulted in at least {tokens} tokens. "
        f"Please reduce the length of the {param}.",
        param,
        "context_length_exceeded",
    )


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # The call that a tool message answers.
    name: str = ""  # Who speaks, where several share a role.
    loads: tuple[Tool, ...] = ()  # Tools that enter the prompt here, and not in its opening.
    attachments: tuple[Attachment, ...] = ()  # Each stands where the content has its mark.


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # The tools that may be called; empty allows all.
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class AnswerSchema:
    """The answer must be JSON of this schema. JSON mode is `{"type": "object"}`."""

    schema: Mapping[str, Any]
    strict: bool = False
    description: str = ""
    param: str = "response_format"  # The request field that gave it.


@dataclass(frozen=True, slots=True)
class AnswerGrammar:
    """The answer must be text of this grammar. `param` is the request field that gave it."""

    syntax: Literal["regex", "grammar", "choice"]  # A grammar is in GBNF or llguidance's Lark.
    texts: tuple[str, ...]  # One, unless they are the choices.
    param: str


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...] = ()
    raw_prompts: tuple[RawPrompt, ...] = ()  # In place of messages: no template, no parser.
    suffix: str = ""  # The code after the cursor, if the raw prompts are the code before it.
    tools: tuple[Tool, ...] = ()  # Those that the prompt opens with. A message may load more.
    withdrawn: frozenset[str] = frozenset()  # Tools that stay in the prompt, but cannot be called.
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    answer: AnswerSchema | None = None
    grammar: AnswerGrammar | None = None  # In place of `answer`.
    documents: tuple[Mapping[str, Any], ...] = ()
    effort: str | None = None  # "none" switches thinking off, and any other word switches it on.
    thinking_budget: int | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False  # Go on writing the final assistant message.
    prediction: str = ""
    choices: int = 1  # For each prompt. They are numbered on from one prompt to the next.
    sampling: Sampling = field(default_factory=Sampling)
    limits: Limits = field(default_factory=Limits)

    @property
    def total_choices(self) -> int:
        return self.choices * max(len(self.raw_prompts), 1)

    @property
    def known_tools(self) -> tuple[Tool, ...]:
        """Those of the opening and those loaded since, each in its latest form."""
        loaded = (tool for message in self.messages for tool in message.loads)
        return tuple({tool.name: tool for tool in (*self.tools, *loaded)}.values())

    @property
    def shown_tools(self) -> tuple[Tool, ...]:
        """Those anywhere in the prompt. A choice among them leaves it as it is, and so cached."""
        return () if self.tool_choice.mode == "none" else self.known_tools

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        names = set(self.tool_choice.names)
        allowed = (tool for tool in self.shown_tools if not names or tool.name in names)
        return tuple(tool for tool in allowed if tool.name not in self.withdrawn)


def extend_system(messages: Sequence[Message], text: str) -> list[Message]:
    """Add a paragraph to the system message, where it stays put from turn to turn."""
    if not messages or messages[0].role != "system":
        messages = [Message("system", "You are a helpful assistant."), *messages]
    opening, *rest = messages
    return [replace(opening, content=f"{opening.content}\n\n{text}"), *rest]

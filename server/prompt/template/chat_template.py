"""A model's jinja chat template, fed in the shapes that it accepts."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.format import Calls
from mlx_fill.parsers.detect.spans import between, shared_end
from mlx_fill.parsers.sentinels import CONTENT
from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.prompt.template import plain_tools, schemas
from mlx_fill.server.prompt.template.image_parts import ImageParts, in_parts
from mlx_fill.server.prompt.template.jinja import run_template
from mlx_fill.server.prompt.template.quirks import Json, find_quirks, tool_loops
from mlx_fill.server.prompt.template.reshape import reshape
from mlx_fill.server.prompt.template.thinking import find_thinking
from mlx_fill.server.values.conversation import Message, RequestError

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_GREETING = Message("user", "Hello.")
_ANSWER = Message("assistant", CONTENT)


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str] = _NOTHING, calls: Calls | None = None
    ) -> None:
        """With `calls`, past calls are written in that form into their messages' content."""
        self.source = source
        self._calls = calls
        self._variables = {"bos_token": "", "eos_token": "", **special_tokens}
        greeting = [{"role": "user", "content": _GREETING.content}]
        # Templates written only for tool use loop over `tools` without asking whether there are any.
        self._no_tools: list[Json] | None = None
        self.images: ImageParts | None = None
        # Some vision models' templates take content only as a list of parts.
        self._needs_parts = False
        if not self._attempt(greeting, None):
            self._no_tools = []
        if _GREETING.content not in self._attempt(greeting, None):
            self._needs_parts = _GREETING.content in self._attempt([in_parts(greeting[0])], None)
        self.quirks = find_quirks(self._attempt)
        try:
            rendered = self.render([_GREETING])
        except RequestError as error:
            raise UserError(str(error)) from error
        if _GREETING.content not in rendered:
            raise UserError("The chat template does not show the user's message. Is it a jinja template?")
        self.thinking = find_thinking(source, lambda options: self._attempt(greeting, None, options))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] = _NOTHING,
        *,
        open_reply: bool = True,
    ) -> str:
        """`open_reply` ends the text with the generation prompt. Raises `RequestError`."""
        return self.render_shaped(*self.shape(messages, tools), options, open_reply=open_reply)

    def shape(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Json], Sequence[Tool]]:
        """The messages as this template takes them, and the tools that are left for it to list."""
        if tools and not (self.quirks.lists_tools and self.quirks.writes_calls):
            messages = plain_tools.declare(
                messages, schemas.declare(tools, schemas.Detail.AS_SENT), self.example
            )
            tools = ()
        return reshape(messages, self.quirks), tools

    def render_shaped(
        self,
        shaped: Sequence[Json],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        *,
        open_reply: bool = True,
    ) -> str:
        """As `render`, for what `shape` gives."""
        first = schemas.Detail.AS_SENT if self.quirks.dumps_schemas else schemas.Detail.TYPED
        attempts = [detail for detail in schemas.Detail if detail >= first] if tools else [first]
        for detail in attempts:
            try:
                return self._render(shaped, schemas.declare(tools, detail), options, open_reply)
            except Exception as error:  # A template is a foreign program, and may raise anything.
                failure = error
        raise RequestError(f"The chat template cannot render this: {failure}", "messages") from failure

    def oracle(self, options: Mapping[str, Any] = _NOTHING) -> "TemplateOracle":
        return TemplateOracle(self, options)

    def writing(self, calls: Calls) -> "ChatTemplate":
        """This template, with past calls written into their messages' content in the given form."""
        return ChatTemplate(self.source, self._variables, calls)

    def seeing(self, markup: str) -> "ChatTemplate":
        """This template, taking images. `markup` is what the model's own template writes for one."""
        twin = copy.copy(self)
        twin.images = ImageParts(markup, self._attempt)
        return twin

    def call_failure(self) -> str:
        """What the template raises on a call, however its arguments are given. Empty if it does not."""
        errors = []
        for messages, tools in tool_loops():
            try:
                self._render(messages, tools, _NOTHING, open_reply=True)
            except Exception as error:
                errors.append(str(error) or type(error).__name__)
            else:
                return ""
        return errors[0]

    @cached_property
    def unwritten_close(self) -> str:
        """What closes an assistant's turn, in a template that leaves the last turn open."""
        user, answer = ({"role": m.role, "content": m.content} for m in (_GREETING, _ANSWER))
        if not self._attempt([user, answer], None).rstrip().endswith(_ANSWER.content):
            return ""
        opening, _, rest = self._attempt([user, answer, user], None).partition(_GREETING.content)
        gap = between(rest, _ANSWER.content, _GREETING.content)
        return gap.removesuffix(shared_end(opening, gap)).rstrip()

    @cached_property
    def example(self) -> str:
        """A call as the model is to write it: the template's own spelling, if it has one."""
        if not self.quirks.writes_calls:
            return plain_tools.write_call(plain_tools.EXAMPLE)
        call, answer = (
            self.render([_GREETING, reply], open_reply=False)
            for reply in (Message("assistant", calls=(plain_tools.EXAMPLE,)), _ANSWER)
        )
        return call[_shared_opening(call, answer) :].removesuffix(answer.rpartition(CONTENT)[2]).strip()

    def _render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        options: Mapping[str, Any],
        open_reply: bool,
    ) -> str:
        arguments: Json = {**self._variables, **options, "add_generation_prompt": open_reply}
        arguments["tools"] = tools or self._no_tools
        if self._calls:
            messages = [plain_tools.with_calls_in_content(message, self._calls) for message in messages]
        if self.images:
            messages = [self.images.shown(message) for message in messages]
        if self._needs_parts:
            messages = [in_parts(message) for message in messages]
        return run_template(self.source, list(messages), arguments)

    def _attempt(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, options: Mapping[str, Any] = _NOTHING
    ) -> str:
        try:
            return self._render(messages, tools, options, messages[-1]["role"] != "assistant")
        except Exception:
            return ""


class TemplateOracle:
    """`parsers.oracle.Oracle` for one template under one set of options."""

    def __init__(self, template: ChatTemplate, options: Mapping[str, Any]) -> None:
        self._template = template
        self._options = options
        # Listing tools is most of a rendering's cost, and only some templates need one to write calls.
        self._tools: Sequence[Tool] = ()
        self.prompt = template.render([_GREETING], (), options)
        if plain_tools.EXAMPLE.name not in (self.reply([plain_tools.EXAMPLE]) or ""):
            self._tools = [Tool(plain_tools.EXAMPLE.name)]
            self.prompt = template.render([_GREETING], self._tools, options)

    def reply(self, calls: Sequence[ToolCall] = (), content: str = "", reasoning: str = "") -> str | None:
        quirks = self._template.quirks
        if len(calls) > 1 and quirks.writes_calls and not quirks.parallel_calls:
            return None
        messages = [_GREETING, Message("assistant", content, reasoning, tuple(calls))]
        try:
            text = self._template.render(messages, self._tools, self._options, open_reply=False)
        except RequestError:
            return None
        # The system turn may depend on the last message, so compare only what follows the greeting.
        opening, turn = (whole.partition(_GREETING.content)[2] for whole in (self.prompt, text))
        close = self._template.unwritten_close
        return turn[_shared_opening(opening, turn) :] + ("" if turn.rstrip().endswith(close) else close)


def _shared_opening(first: str, second: str) -> int:
    """How many characters the texts share, short of a marker in which they part ways."""
    shared = os.path.commonprefix([first, second])
    start = max(shared.rfind("<"), shared.rfind("["))
    inside_marker = shared != first and start > max(shared.rfind(">"), shared.rfind("]"))
    return start if inside_marker else len(shared)

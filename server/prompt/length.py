"""Finds that a long history cannot fit the context, without rendering it whole.

Some templates look through the whole history for each message, so thousands of messages take them minutes.
Here the history is rendered a window at a time, and the windows' tokens are added up until they pass the
limit. Each window stands between stand-ins for the turns around it, so that the template drops from it
what it would drop from the whole, such as the reasoning of turns that are over.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from mlx_fill.configs.lru import Lru, digest
from mlx_fill.parsers.sentinels import CONTENT, NAME
from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.prompt.encoder import Encoder, TooLongError
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.prompt.template.quirks import Json
from mlx_fill.server.values.conversation import Message, RequestError

_LONG_HISTORY = 200  # Messages. Any template renders fewer in a moment.
_WINDOW = 48
_CACHED_WINDOWS = 8192
_USER: Json = {"role": "user", "content": "a"}
_ASSISTANT: Json = {"role": "assistant", "content": "a"}


class LengthCheck:
    def __init__(self, template: ChatTemplate, encoder: Encoder, limit: int) -> None:
        self._template = template
        self._encoder = encoder
        self._limit = limit
        # A conversation's windows are the same from one turn to the next, so only the last is rendered anew.
        self._counts: Lru[int] = Lru(_CACHED_WINDOWS)

    def check(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json) -> None:
        """Raises `TooLongError` only for a history that is over the limit, but not for every one."""
        if len(messages) < _LONG_HISTORY:
            return
        shaped, tools = self._template.shape(messages, tools)
        tokens = 0
        for count in self._window_tokens(shaped, tools, options):
            tokens += count
            if tokens > self._limit:
                break
        if tokens > self._limit and self._shows_old_turns:
            raise TooLongError(tokens)

    def _window_tokens(self, shaped: list[Json], tools: Sequence[Tool], options: Json) -> Iterator[int]:
        """For each window, no more tokens than its messages add to the whole prompt."""
        # Tools and documents are counted with the first window. The rest need only know that there are tools.
        any_tools = [Tool(NAME)] if tools else []
        mode = {name: value for name, value in options.items() if name != "documents"}
        last_turn_end = max((at for at, message in enumerate(shaped) if _ends_turn(message)), default=0)
        for start, stop in _windows(shaped):
            window = shaped[start:stop]
            after = [_ASSISTANT, _USER] if stop <= last_turn_end else self._another_call
            # What is taken off has a turn or two to spare, for markup that the cuts may have added.
            stand_ins = self._count([_USER, _ASSISTANT, _USER, *after], any_tools, mode)
            if stop == len(shaped):
                after = []
            elif window[-1]["role"] == "assistant" and after[0] is _ASSISTANT:
                after = [_USER]  # Some templates raise unless the roles alternate.
            if start == 0:
                tokens = self._count([*window, *after], tools, options)
            else:
                before = [_USER] if window[0]["role"] == "assistant" else [_USER, _ASSISTANT]
                tokens = self._count([*before, *window, *after], any_tools, mode)
            yield max(tokens - stand_ins, 0) if stand_ins else 0

    def _count(self, shaped: list[Json], tools: Sequence[Tool], options: Json) -> int:
        """0 where the template raises: it is for the rendering of the whole to report that."""

        def count() -> int:
            try:
                text = self._template.render_shaped(shaped, tools, options)
                return len(self._encoder.encode(text, 2 * self._limit).ids)
            except TooLongError as error:
                return error.tokens
            except RequestError:
                return 0

        return self._counts.fetch(digest(shaped, tools, options), count)

    @cached_property
    def _another_call(self) -> list[Json]:
        """Stands in for the rest of a turn that is still making calls."""
        call = Message("assistant", calls=(ToolCall("a", NAME, {}),))
        loop = [Message("user", "a"), call, Message("tool", "a", call_id="a")]
        return self._template.shape(loop, ())[0][1:]

    @cached_property
    def _shows_old_turns(self) -> bool:
        """Under a template that keeps only the latest messages, the windows do not add up to the whole."""
        old = [_USER, _ASSISTANT, _USER | {"content": CONTENT}]
        history = old + [_ASSISTANT, _USER] * (_LONG_HISTORY // 2)
        return CONTENT in self._template.render_shaped(history, (), {})


def _ends_turn(message: Json) -> bool:
    """Whether a template may take the reasoning before this message for that of a turn that is over."""
    return message["role"] != "tool" and "tool_calls" not in message


def _windows(shaped: Sequence[Json]) -> Iterator[tuple[int, int]]:
    """Where each window starts and stops. Results stay with their calls."""
    start = 0
    for at, message in enumerate(shaped):
        if at - start >= _WINDOW and message["role"] != "tool":
            yield start, at
            start = at
    yield start, len(shaped)

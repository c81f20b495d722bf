"""Finds that a long history cannot fit the context, without rendering it whole.

Some templates look through the whole history for each message, so thousands of messages take them minutes.
Here the history is rendered a window at a time. Each window stands between stand-ins for the turns around it,
so that the template drops from it what it would drop from the whole, such as the reasoning of turns that are
over. What a window adds is the count with it, less the count without it, so the stand-ins cancel out.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from string import ascii_lowercase

from mlx_fill.configs.lru import Lru, digest
from mlx_fill.parsers.sentinels import CONTENT, NAME
from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.prompt.encoder import Encoder, TooLongError
from mlx_fill.server.prompt.template.chat_template import ChatTemplate
from mlx_fill.server.prompt.template.quirks import Json
from mlx_fill.server.values.conversation import Message, RequestError

_LONG_HISTORY = 200  # Messages. Any template renders fewer in a moment.
_WINDOW = 64
_CACHED_WINDOWS = 8192
_SAMPLE_CALL = 17
_USER: Json = {"role": "user", "content": "a"}
_ASSISTANT: Json = {"role": "assistant", "content": "a"}


class LengthCheck:
    def __init__(self, template: ChatTemplate, encoder: Encoder, limit: int) -> None:
        self._template = template
        self._encoder = encoder
        self._limit = limit
        # A conversation's windows are the same from one turn to the next, so only the last is rendered anew.
        self._counts: Lru[int] = Lru(_CACHED_WINDOWS)

    def check(self, messages: Sequence[Message], tools: Sequence[Tool], options: Json, whole: bool) -> None:
        """Raises `TooLongError` only for a history that is over the limit, but not for every one.

        `whole` says that the prompt is all of the rendering, and is not cut inside the last message.
        """
        if len(messages) < _LONG_HISTORY:
            return
        shaped, tools = self._template.shape(messages, tools)
        for tokens in self._least_tokens(shaped, tools, options, whole):
            if tokens > self._limit:
                if self._shows_old_turns:
                    raise TooLongError(tokens)
                return

    def _least_tokens(
        self, shaped: list[Json], tools: Sequence[Tool], options: Json, whole: bool
    ) -> Iterator[int]:
        """After each window, a number of tokens that the prompt has at least. The last is usually exact."""
        # Tools and documents are counted with the first window. The rest need only know that there are tools.
        any_tools = [Tool(NAME)] if tools else []
        mode = {name: value for name, value in options.items() if name != "documents"}
        last_turn_end = max((at for at, message in enumerate(shaped) if _ends_turn(message)), default=0)
        stand_ins = self._count([_USER, _ASSISTANT, _USER, *self._another_call], any_tools, mode)

        def after(stop: int) -> list[Json]:
            if stop == len(shaped):
                return []
            if stop > last_turn_end:
                return self._another_call
            # Some templates raise unless the roles alternate.
            return [_USER] if shaped[stop - 1]["role"] == "assistant" else [_ASSISTANT, _USER]

        calls = 0
        for start, stop in _windows(shaped):
            window = [*shaped[start:stop], *after(stop)]
            if start == 0:
                tokens = self._count(window, tools, options)
            else:
                before = _lead_in(shaped, start)
                with_it = self._count([*before, *window], any_tools, mode)
                without = self._count([*before, *after(start)], any_tools, mode)
                tokens += with_it - without if with_it and without else -stand_ins
            calls_before, calls = calls, calls + _answered_calls(shaped[start:stop])
            tokens += self._call_number_tokens(range(calls_before, calls))
            yield tokens if whole and stop == len(shaped) else tokens - stand_ins

    def _count(self, shaped: list[Json], tools: Sequence[Tool], options: Json) -> int:
        """Without the calls' numbers, which start again in each window.

        0 where the template raises: it is for the rendering of the whole to report that.
        """

        def count() -> int:
            try:
                text = self._template.render_shaped(shaped, tools, options)
                tokens = len(self._encoder.encode(text, 2 * self._limit).ids)
                return tokens - self._call_number_tokens(range(_answered_calls(shaped)))
            except TooLongError as error:
                return error.tokens
            except RequestError:
                return 0

        return self._counts.fetch(digest(shaped, tools, options), count)

    def _call_number_tokens(self, numbers: range) -> int:
        if not (numbers and self._times_a_call_is_numbered):
            return 0
        once = sum(len(self._encoder.encode(str(number), self._limit).ids) for number in numbers)
        return once * self._times_a_call_is_numbered

    @cached_property
    def _times_a_call_is_numbered(self) -> int:
        """How often the template writes a call's place among all the calls, in the call and its result."""
        call, result = self._another_call[0], self._another_call[-1]
        if "tool_calls" not in call:
            return 0
        turns = []
        for letter in ascii_lowercase:  # Our ids have digits, and a window keeps those of the whole.
            renamed = call | {"tool_calls": [call["tool_calls"][0] | {"id": letter * 9}]}
            turns.append([_USER, renamed, result | {"tool_call_id": letter * 9}, _ASSISTANT])

        def mentions(shown: list[list[Json]]) -> int:
            history = [*chain.from_iterable(shown), _USER]
            return self._template.render_shaped(history, [Tool(NAME)], {}).count(str(_SAMPLE_CALL))

        try:
            return max(mentions(turns) - mentions(turns[:_SAMPLE_CALL]), 0)
        except RequestError:
            return 0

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


def _answered_calls(shaped: Sequence[Json]) -> int:
    return sum(message["role"] == "tool" for message in shaped)


def _lead_in(shaped: list[Json], start: int) -> list[Json]:
    """The message before a window, with its results, behind stand-ins for all that is earlier."""
    first = start - 1
    while shaped[first]["role"] == "tool":
        first -= 1
    stand_ins = [_USER] if shaped[first]["role"] == "assistant" else [_USER, _ASSISTANT]
    return [*stand_ins, *shaped[first:start]]


def _windows(shaped: Sequence[Json]) -> Iterator[tuple[int, int]]:
    """Where each window starts and stops. Results stay with their calls."""
    start = 0
    for at, message in enumerate(shaped):
        if at - start >= _WINDOW and message["role"] != "tool":
            yield start, at
            start = at
    yield start, len(shaped)

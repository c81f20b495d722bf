"""Which tools the model knows at each point of a history, and where it learned of each."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from mlx_fill.parsers.tools import Tool
from mlx_fill.server.api.shared.functions import choose, distinct
from mlx_fill.server.values.conversation import Conversation, Message, ToolChoice


class Toolbox:
    """Follows one history from its start. Only the tools that are not `deferred` open the prompt."""

    def __init__(self, declared: Iterable[Tool], deferred: Collection[str] = ()) -> None:
        self._defined = {tool.name: tool for tool in distinct(declared)}
        self._opening = {name: tool for name, tool in self._defined.items() if name not in deferred}
        self._offered = dict(self._opening)
        self._withdrawn: set[str] = set()

    @property
    def offered(self) -> list[str]:
        """The names of the tools that can be called at this point."""
        return list(self._offered)

    def define(self, tools: Iterable[Tool]) -> list[str]:
        """Make tools known, in place of any of the same names, and give the names to load them by."""
        defined = {tool.name: tool for tool in tools}
        self._defined |= defined
        return list(defined)

    def load(self, names: Iterable[str]) -> tuple[Tool, ...]:
        """Offer these tools from here on. Gives those that the model must be shown here."""
        tools = [self._defined[name] for name in dict.fromkeys(names) if name in self._defined]
        new = tuple(tool for tool in tools if self._offered.get(tool.name) != tool)
        self._offered |= {tool.name: tool for tool in new}
        self._withdrawn -= {tool.name for tool in new}
        return new

    def change(self, add: Iterable[str] = (), remove: Iterable[str] = ()) -> Iterator[Message]:
        """Load and withdraw tools between turns. Yields a message that tells the model of any change."""
        gone = [name for name in remove if self._offered.pop(name, None)]
        self._withdrawn.update(gone)
        notice = f"These tools can no longer be called: {', '.join(gone)}." if gone else ""
        if (loaded := self.load(add)) or notice:
            yield Message("system", notice, loads=loaded)

    def conversation(self, history: Sequence[Message], wanted: ToolChoice) -> Conversation:
        """The history with its tools. Raises `RequestError` if the choice among them cannot be met."""
        # Tools that are loaded before anyone speaks belong in the template's own list.
        preamble = list(takewhile(lambda message: message.role == "system", history))
        opening = self._opening | {tool.name: tool for message in preamble for tool in message.loads}
        messages = [
            replace(message, loads=()) for message in preamble if message.content or not message.loads
        ]
        messages += history[len(preamble) :]
        # To choose a deferred tool by name is to load it.
        messages += self.change(name for name in wanted.names if name not in self._withdrawn)
        return Conversation(
            tuple(messages) or (Message("user"),),
            tools=tuple(opening.values()),
            withdrawn=frozenset(self._withdrawn),
            tool_choice=choose(distinct(self._offered.values()), wanted),
        )

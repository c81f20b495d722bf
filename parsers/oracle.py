"""The chat template, seen as an oracle for how its model writes a reply."""

from collections.abc import Sequence
from typing import Protocol

from mlx_fill.parsers.tools import ToolCall


class Oracle(Protocol):
    @property
    def prompt(self) -> str:
        """A short conversation's prompt, up to where the model begins to write."""

    def reply(self, calls: Sequence[ToolCall] = (), content: str = "", reasoning: str = "") -> str | None:
        """What the model would write after `prompt`, with the markup that closes its turn.

        Where the template spells a past turn's opening differently from the prompt's, the text starts
        at the marker in which they differ. None if the template raises.
        """

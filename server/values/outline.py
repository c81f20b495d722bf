"""A conversation without its text, which is enough to say where it parts from another."""

from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest

from mlx_fill.configs.lru import digest
from mlx_fill.server.values.conversation import Conversation


@dataclass(frozen=True, slots=True)
class OutlinePart:
    label: str  # A message's role, or a tool's name.
    digest: bytes


@dataclass(frozen=True, slots=True)
class Outline:
    tools: tuple[OutlinePart, ...] = ()
    messages: tuple[OutlinePart, ...] = ()
    options: bytes = b""  # Whatever else a template is given.
    digests: frozenset[bytes] = frozenset()  # Of the tools and messages.
    history_tokens: int = 0  # The prompt without the opening of the reply.
    answered_messages: int = 0  # How many of the messages made up an earlier request that was answered.

    @classmethod
    def of(cls, conversation: Conversation, history_tokens: int) -> "Outline":
        listed = conversation.tools if conversation.shown_tools else ()
        tools = tuple(OutlinePart(t.name, digest(t.name, t.description, t.parameters)) for t in listed)
        # An attachment's mark in the content stands for all its bytes.
        messages = tuple(
            OutlinePart(m.role, digest(replace(m, attachments=()))) for m in conversation.messages
        )
        options = digest(
            conversation.effort, conversation.template_options, conversation.documents, conversation.answer
        )
        digests = frozenset(part.digest for part in (*tools, *messages))
        return cls(tools, messages, options, digests, history_tokens)

    def stages(self) -> list[int]:
        """Item n is equal for conversations that are equal up to their first n messages."""
        opening = hash((self.tools, self.options))
        return list(accumulate(self.messages, lambda key, part: hash((key, part.digest)), initial=opening))

    def place_of_change(self, earlier: "Outline", token: int) -> str:
        """What makes this prompt differ from an earlier one at `token`. It is empty for a raw prompt."""
        if not (self.messages and earlier.messages):
            return ""
        pairs = enumerate(zip(self.messages, earlier.messages, strict=False))
        changed = next((at for at, (new, old) in pairs if new != old), None)
        if tool := self._changed_tool(earlier):
            # Templates differ in which of these two they write first.
            return f"{tool} or {self._message(0)}" if changed == 0 else tool
        if changed is not None:
            return self._message(changed)
        if len(self.messages) < len(earlier.messages):
            return "its end"
        if token < earlier.history_tokens or len(self.messages) == len(earlier.messages):
            if self.options != earlier.options:
                return "the thinking, template or answer options"
            return "unchanged messages that the template now writes differently"
        return self._message(len(earlier.messages))  # The earlier reply has come back in other tokens.

    def _message(self, at: int) -> str:
        return f"message {at + 1} ({self.messages[at].label})"

    def _changed_tool(self, earlier: "Outline") -> str:
        for number, (new, old) in enumerate(zip_longest(self.tools, earlier.tools), 1):
            if new != old:
                return f"tool {number} ({new.label if new else f'{old.label}, now gone'})"
        return ""

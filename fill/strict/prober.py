"""Renders sample calls through the template, and finds where their values lie."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.oracle import Oracle
from mlx_fill.parsers.schema import value_types
from mlx_fill.parsers.sentinels import CONTENT, KEY, NUMBERS, OTHER_VALUE, STRINGS, VALUE
from mlx_fill.parsers.tools import Tool, ToolCall


class ProbeError(Exception):
    """The template does not show a call in a way that fill can use."""


@dataclass(frozen=True, slots=True)
class Rendering:
    """A sample call as the template writes it."""

    text: bytes
    gaps: tuple[tuple[int, int], ...]  # The stretches of markup before, between and after the values.

    def gap(self, index: int) -> bytes:
        return self.text[slice(*self.gaps[index])]


class Prober:
    def __init__(self, oracle: Oracle, vocabulary: Vocabulary) -> None:
        self._oracle = oracle
        self._vocabulary = vocabulary
        self._calls: Lru[Rendering] = Lru(1024)
        self.answer = self._encode(oracle.reply(content=CONTENT))

    def call(
        self, tool: Tool, keys: Sequence[str], *, variant: bool = False, twice: bool = False
    ) -> Rendering:
        """A call with up to two keys. Raises `ProbeError`.

        The `variant` has another id and other values, and its last value is of another type unless the
        schema demands a string.
        """
        sample = (tool.name, tuple(keys), variant, twice)
        return self._calls.fetch(sample, lambda: self._render(tool, keys, variant, twice))

    def _render(self, tool: Tool, keys: Sequence[str], variant: bool, twice: bool) -> Rendering:
        if len(set(keys)) < len(keys):
            raise ProbeError("a key is repeated")
        which = 1 if variant else 0
        arguments: dict[str, object] = {}
        for number, key in enumerate(keys):
            types = value_types(tool.parameters, key)
            textual = "string" in types or not types
            if variant and key == keys[-1] and types != {"string"}:
                textual = not textual
            arguments[key] = (STRINGS if textual else NUMBERS)[which][number]
        calls = [ToolCall(f"probe{variant}", tool.name, arguments)]
        if twice:
            calls.append(ToolCall("second", tool.name, {}))
        text = self._encode(self._oracle.reply(calls))
        if tool.name.encode() not in text:
            raise ProbeError(f"the template does not write the name of {tool.name!r} in a call")
        edges = [0]
        for value in arguments.values():
            spelling = str(value).encode()
            at = text.find(spelling, edges[-1])
            if at < 0 or text.count(spelling) > 1:
                raise ProbeError("the template does not write each argument once, in order")
            edges += [at, at + len(spelling)]
        edges.append(len(text))
        return Rendering(text, tuple(zip(edges[::2], edges[1::2], strict=True)))

    def answer_and_call(self, tool: Tool) -> bytes:
        return self._encode(self._oracle.reply([ToolCall("probe", tool.name, {})], CONTENT))

    def escapes(self, tool: Tool) -> bool:
        """Whether string values are written with JSON's escapes."""
        two_lines = ToolCall("probe", tool.name, {KEY: f"{VALUE}\n{OTHER_VALUE}"})
        return f"{VALUE}\\n{OTHER_VALUE}" in (self._oracle.reply([two_lines]) or "")

    def tokenise(self, text: bytes) -> list[tuple[int, int, int]]:
        """(id, start, end) of a reply's tokens, encoded whole, up to its first EOS.

        The prompt is left out: its last token may merge with the reply's first, but the model starts afresh.
        """
        ids = self._vocabulary.encode(text.decode())
        start = len(text) - len(self._vocabulary.spell(ids))  # Negative if the tokenizer added a space.
        tokens = []
        for token in ids:
            if token in self._vocabulary.eos:
                break
            tokens.append((token, start, start := start + len(self._vocabulary.pieces[token])))
        return tokens

    def call_start(self, text: bytes) -> int:
        """Where a reply that is a call stops looking like one that is an answer."""
        shared = len(os.path.commonprefix([text, self.answer]))
        return next((max(start, 0) for _, start, end in self.tokenise(text) if end > shared), shared)

    @staticmethod
    def _encode(reply: str | None) -> bytes:
        if reply is None:
            raise ProbeError("the template raises on a reply")
        return reply.encode()

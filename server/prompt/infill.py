"""Fill in the middle: how each family of models is asked for the code between a prefix and a suffix."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.prompt.encoder import Encoder


class Code(Enum):
    PREFIX = auto()
    SUFFIX = auto()


@dataclass(frozen=True, slots=True)
class InfillStyle:
    layout: tuple[str | Code, ...]  # The prompt: marker tokens, and where the code goes among them.
    ends: tuple[str, ...] = ()  # Tokens that end the middle or begin another file, if the model has them.

    @property
    def markers(self) -> list[str]:
        return [part for part in self.layout if isinstance(part, str)]


FAMILIES = (
    # Qwen and CodeGemma
    InfillStyle(
        ("<|fim_prefix|>", Code.PREFIX, "<|fim_suffix|>", Code.SUFFIX, "<|fim_middle|>"),
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>", "<eos>"),
    ),
    # StarCoder
    InfillStyle(
        ("<fim_prefix>", Code.PREFIX, "<fim_suffix>", Code.SUFFIX, "<fim_middle>"),
        ("<|endoftext|>", "<fim_pad>", "<file_sep>", "<repo_name>", "<filename>", "<reponame>"),
    ),
    # DeepSeek
    InfillStyle(
        ("<｜fim▁begin｜>", Code.PREFIX, "<｜fim▁hole｜>", Code.SUFFIX, "<｜fim▁end｜>"),
        ("<｜end▁of▁sentence｜>", "<|EOT|>"),
    ),
    # CodeLlama
    InfillStyle(("▁<PRE>", Code.PREFIX, "▁<SUF>", Code.SUFFIX, "▁<MID>"), ("▁<EOT>",)),
    # Codestral, whose reply goes straight on from the prefix
    InfillStyle(("[SUFFIX]", Code.SUFFIX, "[PREFIX]", Code.PREFIX), ("[MIDDLE]",)),
)


class Infill:
    def __init__(self, family: InfillStyle, added: Mapping[str, int], vocabulary: Vocabulary) -> None:
        self._layout = family.layout
        self._tokens = {text: added[text] for text in (*family.markers, *family.ends) if text in added}
        self._plain = vocabulary

    @classmethod
    def find(cls, added: Mapping[str, int], vocabulary: Vocabulary) -> "Infill | None":
        """`added` holds the tokenizer's added tokens. None if they lack every family's markers."""
        family = next((family for family in FAMILIES if added.keys() >= set(family.markers)), None)
        return cls(family, added, vocabulary) if family else None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The model's, with the family's tokens as control tokens that end a reply.

        It is for these requests alone: in a chat, a model may well write about such tokens.
        """
        plain = self._plain
        control = {text: token for text, token in plain.control.items() if text not in self._tokens}
        # A leading ▁ stands for a space, so in code the token is spelled without it.
        control |= {text.removeprefix("▁"): token for text, token in self._tokens.items()}
        return Vocabulary(
            plain.pieces, plain.encode, control, {*plain.eos, *self._tokens.values()}, plain.bos
        )

    def encode(self, prefix: str, suffix: str, limit: int) -> list[int]:
        """Raises `TooLongError` if either text alone is over `limit` tokens."""
        code = {Code.PREFIX: self._as_text(prefix, limit), Code.SUFFIX: self._as_mid_line(suffix, limit)}
        ids = [] if self._plain.bos is None else [self._plain.bos]
        for part in self._layout:
            ids += code[part] if isinstance(part, Code) else [self._tokens[part]]
        return ids

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.vocabulary)

    def _as_text(self, code: str, limit: int) -> list[int]:
        ids = self._encoder.encode(self._encoder.defuse(code), limit).ids
        return ids if self._plain.bos is None else ids[1:]

    def _as_mid_line(self, code: str, limit: int) -> list[int]:
        """SentencePiece puts a space before a text. Models were trained with it on the prefix alone."""
        newline = self._plain.encode("\n")
        if self._plain.spell(newline) == b"\n":
            return self._as_text(code, limit)
        return self._as_text(f"\n{code}", limit)[len(newline) :]

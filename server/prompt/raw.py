"""Prompts that take no chat template: text, token ids, or the code on both sides of a cursor."""

from mlx_fill.fill.guess import Context
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.prompt.builder import Prompt
from mlx_fill.server.prompt.encoder import Encoder, TooLongError
from mlx_fill.server.prompt.infill import Infill
from mlx_fill.server.values.conversation import RawPrompt, RequestError, overlong
from mlx_fill.server.values.generation import Mark


class RawPrompts:
    def __init__(
        self, vocabulary: Vocabulary, encoder: Encoder, infill: Infill | None, context_tokens: int
    ) -> None:
        self._vocabulary = vocabulary
        self._encoder = encoder
        self._infill = infill
        self._context_tokens = context_tokens

    def build(self, given: RawPrompt, suffix: str) -> Prompt:
        """Raises `RequestError`."""
        limit = self._context_tokens - 1  # One token is left for the reply.
        try:
            ids = self._ids(given, suffix, limit)
        except TooLongError as error:
            raise overlong(self._context_tokens, error.tokens, "prompt") from error
        if len(ids) > limit:
            raise overlong(self._context_tokens, len(ids), "prompt")
        if not ids:
            raise RequestError("The prompt is empty.", "prompt")
        text = given if isinstance(given, str) and not suffix else self._vocabulary.decode(ids)
        return Prompt(text, ids, "", {len(ids) - 1: Mark.TURN}, {}, b"")

    def context(self, given: RawPrompt, suffix: str) -> Context:
        """What the reply may copy."""
        text = given if isinstance(given, str) else self._vocabulary.decode(given)
        return Context([suffix, text]) if suffix else Context([text], focus=text)

    def _ids(self, given: RawPrompt, suffix: str, limit: int) -> list[int]:
        if not suffix:
            return self._encoder.encode(given, limit).ids if isinstance(given, str) else list(given)
        if not self._infill:
            raise RequestError(
                "suffix: this model's vocabulary has no fill-in-the-middle tokens. "
                "Leave the suffix out, or serve a model for code such as Qwen2.5-Coder.",
                "suffix",
            )
        if not isinstance(given, str):
            raise RequestError("suffix: it needs a prompt of text, not of token ids.", "suffix")
        return self._infill.encode(given, suffix, limit)

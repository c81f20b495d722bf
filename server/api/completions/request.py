"""The body of POST /v1/completions, and the conversation that it means."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.api.shared.answers import Constrained
from mlx_fill.server.api.shared.fields import Completing, Many, TokenId, TopLogprobs
from mlx_fill.server.values.conversation import Conversation, RequestError


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def _with_one_error(prompts: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would report each branch of the union, under a name that the client never sent."""
    try:
        return validate(prompts)
    except ValidationError:
        raise ValueError("must be a text, a list of token ids, or a list of either") from None


TokenIds = Annotated[tuple[Annotated[TokenId, Field(strict=True)], ...], Field(fail_fast=True)]
Prompts = Annotated[
    Many[str | TokenIds],
    WrapValidator(_with_one_error),
    BeforeValidator(_as_batch, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
]


class CompletionRequest(Completing, Constrained):
    own_words: ClassVar = {"messages": "prompt"}

    prompt: Prompts
    suffix: str = ""
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None

    def conversation(self) -> Conversation:
        if (wanted := len(self.prompt) * self.n) > LIMITS.completions:
            limit = f"the limit 'completions' of {LIMITS.completions}"
            raise RequestError(f"prompt: the prompts times n make {wanted}, which is over {limit}.", "prompt")
        if self.best_of not in (None, self.n):
            raise RequestError("best_of: this server supports it only when it equals n.", "best_of")
        if self.echo and self.logprobs is not None:
            raise RequestError("echo: this server gives no log probabilities for the prompt.", "echo")
        answer, grammar = self.answer_form()
        return Conversation(
            raw_prompts=self.prompt,
            suffix=self.suffix,
            answer=answer,
            grammar=grammar,
            choices=self.n,
            sampling=self.sampling(self.logprobs),
            limits=self.limits(),
        )

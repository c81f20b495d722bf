"""The request fields that the dialects share, apart from tools."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from mlx_fill.server.api.limits import at_most, no_more_than
from mlx_fill.server.engine.job import Limits, Sampling
from mlx_fill.server.prompt.conversation import Message

Item = TypeVar("Item")


class Body(BaseModel):
    """Unknown fields are ignored. Nulls and empty lists mean absent."""

    model_config = ConfigDict(allow_inf_nan=False)
    # The dialect's names for the fields that a `RequestError` names in the words of chat completions.
    own_words: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return {key: item for key, item in value.items() if item is not None and item != []}


def _refuse(_: object) -> NoReturn:
    raise ValueError("this server does not support it")


def _refuse_if_set(value: object) -> None:
    if value:
        _refuse(value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def text_as_part(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Many = Annotated[tuple[Item, ...], FailFast()]
Unsupported = Annotated[None, BeforeValidator(_refuse)]
UnsupportedIfSet = Annotated[None, BeforeValidator(_refuse_if_set)]
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
TokenBudget = Annotated[int, Field(ge=0, lt=2**63)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0), no_more_than("top_logprobs")]
Effort = Annotated[str, Field(pattern="^[a-z_]{1,16}$")]
Stop = Annotated[
    Many[Annotated[str, at_most("stop_characters")]],
    at_most("stop_strings"),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


@dataclass(frozen=True)
class Only:
    """Like a `Literal` of strings, but its refusal names what was sent."""

    kinds: tuple[str, ...]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(
            self._check, core_schema.literal_schema(list(self.kinds))
        )

    def _check(self, kind: object) -> object:
        if kind not in self.kinds:
            raise ValueError(f"{kind!r:.80} is not supported; this server takes {', '.join(self.kinds)}")
        return kind


class Part(Body):
    type: Annotated[
        str, Only(("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"))
    ]
    text: str = ""
    refusal: str = ""


Content = Annotated[
    Many[Part], at_most("parts"), BeforeValidator(text_as_part, json_schema_input_type=str | list[Part])
]


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def text_of(parts: Iterable[Part]) -> str:
    return joined(part.text or part.refusal for part in parts)


Role = Literal["system", "developer", "user", "assistant"]


def spoken(role: Role, text: str) -> Message:
    return Message("system" if role == "developer" else role, text)


def whole_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """Joins an assistant turn that a dialect sends as separate reasoning, text and calls."""
    messages: list[Message] = []
    for role, group in groupby(pieces, key=lambda piece: piece.role):
        run = list(group)
        if role == "assistant":
            content, reasoning = joined(m.content for m in run), joined(m.reasoning for m in run)
            run = [Message(role, content, reasoning, tuple(call for m in run for call in m.calls))]
        messages += run
    return tuple(messages)


class Generating(Body):
    """What every dialect may say about sampling."""

    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], at_most("logit_biases")
    ] = Field(default_factory=dict)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    def sampling(self, top_logprobs: int | None = None) -> Sampling:
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            top_logprobs=top_logprobs,
        )
        # The smallest nucleus is the likeliest token alone.
        return replace(sampling, top_p=1.0, top_k=1) if self.top_p == 0 else sampling


class Templated(Generating):
    """What every dialect with messages may say to the template."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class StreamOptions(Body):
    include_usage: bool = False


class Completing(Generating):
    """What chat completions took over from completions."""

    n: Annotated[int, Field(ge=1), no_more_than("choices")] = 1
    max_tokens: TokenCount | None = None
    stop: Stop = ()
    include_stop_str_in_output: bool = False
    stream_options: StreamOptions = StreamOptions()

    def limits(self, max_tokens: int | None = None) -> Limits:
        stop = tuple(filter(None, self.stop))
        return Limits(max_tokens or self.max_tokens, stop, self.include_stop_str_in_output)

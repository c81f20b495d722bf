"""The request fields that the dialects share, apart from messages, tools and the answer's form."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from mlx_fill.configs.complaints import as_sent
from mlx_fill.server.api.http.limits import at_most, no_more_than
from mlx_fill.server.values.generation import Limits, Sampling

log = logging.getLogger(__name__)

# Other servers' sampling options, each with the value that switches it off. Front ends send whole presets
# of these to any server, so they are not refused.
IGNORED_SAMPLING = {
    **dict.fromkeys(("min_tokens", "ignore_eos", "stop_token_ids", "use_beam_search", "mirostat"), 0),
    **dict.fromkeys(("top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), 1),
}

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


def listed(value: Any) -> Any:
    """For a field that takes one string or several."""
    if not isinstance(value, str | list):
        raise ValueError("must be a string or an array of strings")
    return [value] if isinstance(value, str) else value


def _none_if_endless(tokens: int | None) -> int | None:
    return None if tokens == -1 else tokens


@cache
def _log_ignored(option: str) -> None:
    log.warning("This server does not have the sampling option %s, and ignores it in every request.", option)


Many = Annotated[tuple[Item, ...], FailFast()]
Unsupported = Annotated[None, BeforeValidator(_refuse)]
UnsupportedIfSet = Annotated[None, BeforeValidator(_refuse_if_set)]
TokenLimit = Annotated[Annotated[int, Field(ge=-1, lt=2**63)] | None, AfterValidator(_none_if_endless)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0), no_more_than("top_logprobs")]
Stop = Annotated[
    Many[Annotated[str, at_most("stop_characters")]],
    at_most("stop_strings"),
    BeforeValidator(listed, json_schema_input_type=str | list[str]),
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
            raise ValueError(f"{as_sent(kind)} is not supported; this server takes {', '.join(self.kinds)}")
        return kind


@dataclass(frozen=True)
class Spelled:
    """A string that matches a pattern. Its refusal gives the rule in words."""

    pattern: str
    rule: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        matching = core_schema.str_schema(pattern=self.pattern)
        return core_schema.custom_error_schema(matching, "spelling", custom_error_message=self.rule)


class Generating(Body):
    """What every dialect may say about sampling."""

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], at_most("logit_biases")
    ] = Field(default_factory=dict)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    @model_validator(mode="before")
    @classmethod
    def _report_ignored(cls, body: Any) -> Any:
        for option, off in IGNORED_SAMPLING.items():
            if isinstance(body, dict) and body.get(option) not in (None, [], off):
                _log_ignored(option)
        return body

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


class StreamOptions(Body):
    include_usage: bool = False


class Completing(Generating):
    """What chat completions took over from completions."""

    n: Annotated[int, Field(ge=1), no_more_than("choices")] = 1
    max_tokens: TokenLimit = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    stop: Stop = ()
    include_stop_str_in_output: bool = False
    stream_options: StreamOptions = StreamOptions()

    def limits(self, max_tokens: int | None = None) -> Limits:
        stop = tuple(filter(None, self.stop))
        return Limits(
            self.max_tokens if max_tokens is None else max_tokens, stop, self.include_stop_str_in_output
        )

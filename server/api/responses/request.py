"""The body of POST /v1/responses, and the conversation that it means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from mlx_fill.server.api.responses.catalogue import Catalogue, DeclaredTools, ResponsesToolChoice
from mlx_fill.server.api.responses.items import InputItem, InputItems, TextOptions
from mlx_fill.server.api.shared.answers import Constrained
from mlx_fill.server.api.shared.content import whole_turns
from mlx_fill.server.api.shared.fields import (
    Body,
    Many,
    Stop,
    TokenLimit,
    TopLogprobs,
    Unsupported,
    UnsupportedIfSet,
)
from mlx_fill.server.api.shared.functions import ChoiceMode, mode_as_object
from mlx_fill.server.api.shared.templated import Templated
from mlx_fill.server.values.conversation import Conversation, Message, RequestError
from mlx_fill.server.values.generation import Limits


class ContextRule(Body):
    type: str
    compact_threshold: TokenLimit = None


class ResponsesRequest(Templated, Constrained):
    own_words: ClassVar = {
        "messages": "input",
        "response_format": "text.format",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }

    input: InputItems = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: DeclaredTools = ()
    tool_choice: Annotated[
        ResponsesToolChoice,
        BeforeValidator(mode_as_object, json_schema_input_type=ChoiceMode | ResponsesToolChoice),
    ] = ResponsesToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    max_output_tokens: TokenLimit = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    stop: Stop = ()
    include: Many[str] = ()
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Many[ContextRule] = ()
    max_tool_calls: int | None = None  # It limits the calls to hosted tools, of which none is made.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    background: UnsupportedIfSet = None
    conversation: Unsupported = None
    prompt: Unsupported = None

    @property
    def only_compacts(self) -> bool:
        """Whether a summary is all that it asks for."""
        return bool(self.input) and self.input[-1].type == "compaction_trigger"

    def continuing(self, items: Sequence[InputItem], catalogue: Catalogue) -> Conversation:
        """`items` is the whole history, with this request's input at its end."""
        if not items and not self.instructions:
            raise RequestError("input: must be given and not empty", "input")
        turns = whole_turns(message for item in items for message in item.messages(catalogue))
        conversation = catalogue.toolbox.conversation(
            (Message("system", self.instructions), *turns) if self.instructions else turns,
            self.tool_choice.choice(catalogue, self.parallel_tool_calls),
        )
        updates = [item.configuration for item in reversed(items) if item.type == "configuration_update"]
        answer_format = next(filter(None, (update.text.format for update in updates)), self.text.format)
        answer, grammar = self.answer_form(answer_format.answer() if answer_format else None)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            conversation,
            answer=answer,
            grammar=grammar,
            effort=self.effort(next(filter(None, (update.reasoning.effort for update in updates)), None)),
            thinking_budget=self.budget(),
            template_options=self.chat_template_kwargs,
            sampling=self.sampling(self.top_logprobs if wants_logprobs else None),
            limits=Limits(self.max_output_tokens, tuple(filter(None, self.stop))),
        )


class CompactRequest(ResponsesRequest):
    """The body of POST /v1/responses/compact."""

    model: str  # Any name will do, but the protocol demands one here.
    stream: Literal[False] = False

    @property
    def only_compacts(self) -> bool:
        return True

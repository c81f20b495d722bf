"""The body of POST /v1/responses, and the conversation that it means."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.api.fields import (
    Body,
    Content,
    Effort,
    Many,
    Only,
    Role,
    Templated,
    TokenCount,
    TopLogprobs,
    Unsupported,
    UnsupportedIfSet,
    spoken,
    text_of,
    whole_turns,
)
from mlx_fill.server.api.limits import at_most
from mlx_fill.server.api.responses.tools import DeclaredTools, Offer, ResponsesToolChoice, flat_name
from mlx_fill.server.api.tools import AnswerFormat, Arguments, Mode, distinct, mode_as_object
from mlx_fill.server.engine.job import Limits
from mlx_fill.server.prompt.conversation import Conversation, Message, RequestError

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
# A history that began on a hosted model may hold these. They have no result to show.
HOSTED_CALLS = ("web_search_call", "file_search_call", "tool_search_call")
DECLARATIONS = ("additional_tools", "tool_search_output")


class InputItem(Body):
    type: Annotated[str, Only(("message", "reasoning", *CALLS, *RESULTS, *HOSTED_CALLS, *DECLARATIONS))] = (
        "message"
    )
    role: Role | None = None
    content: Content = ()
    summary: Content = ()
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = Field(default_factory=dict)
    input: str = ""
    output: Content = ()
    tools: DeclaredTools = ()

    def message(self) -> Message | None:
        if self.type == "message":
            if self.role is None:
                raise RequestError("input: a message needs a role.", "input")
            return spoken(self.role, text_of(self.content))
        if self.type in CALLS:
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            return Message(
                "assistant", calls=(ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments),)
            )
        if self.type in RESULTS:
            return Message("tool", text_of(self.output), call_id=self.call_id)
        if self.type == "reasoning" and (text := text_of(self.content or self.summary)):
            return Message("assistant", reasoning=text)
        return None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ReasoningOptions(Body):
    effort: Effort | None = None


class TextOptions(Body):
    format: AnswerFormat | None = None


class ResponsesRequest(Templated):
    own_words: ClassVar = {
        "messages": "input",
        "response_format": "text.format",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[
        Many[InputItem],
        at_most("messages"),
        BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
    ] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: DeclaredTools = ()
    tool_choice: Annotated[
        ResponsesToolChoice,
        BeforeValidator(mode_as_object, json_schema_input_type=Mode | ResponsesToolChoice),
    ] = ResponsesToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: TokenCount | None = None
    include: Many[str] = ()
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    background: UnsupportedIfSet = None
    conversation: Unsupported = None
    prompt: Unsupported = None

    def continuing(self, items: Sequence[InputItem], offered: list[Offer]) -> Conversation:
        """`items` is the whole history, with this request's input at its end."""
        turns = whole_turns(filter(None, map(InputItem.message, items)))
        if not turns and not self.instructions:
            raise RequestError("input: must be given and not empty", "input")
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Conversation(
            messages=(Message("system", self.instructions), *turns) if self.instructions else turns,
            tools=distinct(offer.tool for offer in offered),
            tool_choice=self.tool_choice.choice(offered, self.parallel_tool_calls),
            answer=self.text.format.answer() if self.text.format else None,
            effort=self.reasoning.effort,
            template_options=self.chat_template_kwargs,
            sampling=self.sampling(self.top_logprobs if wants_logprobs else None),
            limits=Limits(self.max_output_tokens),
        )

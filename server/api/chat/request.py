"""The body of POST /v1/chat/completions, and the conversation that it means."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from mlx_fill.parsers.tools import Tool, ToolCall
from mlx_fill.server.api.fields import (
    Body,
    Completing,
    Content,
    Effort,
    Many,
    Only,
    Role,
    Templated,
    TokenBudget,
    TokenCount,
    TopLogprobs,
    Unsupported,
    spoken,
    text_of,
)
from mlx_fill.server.api.limits import at_most
from mlx_fill.server.api.tools import (
    AnswerFormat,
    Arguments,
    Function,
    Mode,
    choose,
    distinct,
    mode_as_object,
)
from mlx_fill.server.api.wire import Json
from mlx_fill.server.prompt.conversation import AnswerSchema, Conversation, Message, RequestError, ToolChoice

FunctionType = Annotated[str, Only(("function",))]


class CalledFunction(Body):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class ChatCall(Body):
    type: FunctionType = "function"
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Literal[Role, "tool"]
    content: Content = ()
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[Many[ChatCall], at_most("parts")] = ()
    tool_call_id: str = ""
    function_call: Unsupported = None
    audio: Unsupported = None

    def message(self) -> Message:
        text = text_of(self.content)
        if self.role == "tool":
            return Message("tool", text, call_id=self.tool_call_id)
        if self.role != "assistant":
            return spoken(self.role, text)
        calls = tuple(
            ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
        )
        return Message("assistant", text, self.reasoning_content or self.reasoning, calls)


class ChatTool(Body):
    type: FunctionType = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[NamedTool], at_most("tools")] = ()


class ChatToolChoice(Body):
    type: Literal[Mode, "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    def choice(self, tools: Sequence[Tool], parallel: bool) -> ToolChoice:
        if self.type != "function" and self.type != "allowed_tools":
            return choose(tools, self.type, None, parallel)
        if self.type == "function" and self.function:
            return choose(tools, "required", [self.function.name], parallel=False)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return choose(tools, allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
        raise RequestError(f"A tool_choice of type {self.type} needs the field {self.type}.", "tool_choice")


class ResponseFormat(AnswerFormat):
    json_schema: AnswerFormat | None = None

    def answer(self) -> AnswerSchema | None:
        return (
            self.json_schema.answer() if self.type == "json_schema" and self.json_schema else super().answer()
        )


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Content = ()


def _as_document(document: Any) -> Any:
    return {"text": document} if isinstance(document, str) else document


Document = Annotated[Json, BeforeValidator(_as_document, json_schema_input_type=str | Json)]


class ChatRequest(Completing, Templated):
    messages: Annotated[Many[ChatMessage], at_most("messages")]
    tools: Annotated[Many[ChatTool], at_most("tools")] = ()
    tool_choice: Annotated[
        ChatToolChoice, BeforeValidator(mode_as_object, json_schema_input_type=Mode | ChatToolChoice)
    ] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    documents: Annotated[Many[Document], at_most("documents")] = ()
    prediction: Prediction = Prediction()
    reasoning_effort: Effort | None = None
    thinking_budget: TokenBudget | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    return_tokens: bool = False
    modalities: Many[Annotated[str, Only(("text",))]] = ()
    audio: Unsupported = None
    functions: Unsupported = None
    function_call: Unsupported = None
    web_search_options: Unsupported = None

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = tuple(message.message() for message in self.messages)
        tools = distinct(tool.function.tool() for tool in self.tools)
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=self.tool_choice.choice(tools, self.parallel_tool_calls),
            answer=self.response_format.answer() if self.response_format else None,
            documents=tuple(self.documents),
            effort=self.reasoning_effort,
            thinking_budget=self.thinking_budget,
            template_options=self.chat_template_kwargs,
            continue_final=self._continues(messages[-1]),
            prediction="".join(part.text for part in self.prediction.content),
            choices=self.n,
            sampling=self.sampling(self.top_logprobs if self.logprobs else None),
            limits=self.limits(self.max_completion_tokens),
        )

    def _continues(self, final: Message) -> bool:
        asked, new_turn = self.continue_final_message, self.add_generation_prompt
        if asked is not None and asked == new_turn:
            raise RequestError(
                "continue_final_message and add_generation_prompt must differ.", "add_generation_prompt"
            )
        if asked is False or new_turn:
            return False
        unfinished = final.role == "assistant" and not final.calls
        if not unfinished and (asked or new_turn is False):
            param = "continue_final_message" if asked else "add_generation_prompt"
            raise RequestError(
                f"{param}: only a final assistant message without calls can be continued.", param
            )
        return unfinished

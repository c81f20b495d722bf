"""The body of POST /v1/chat/completions, and the conversation that it means."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlx_fill.parsers.tools import ToolCall
from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.answers import Constrained
from mlx_fill.server.api.shared.content import Content, Part, Role, spoken
from mlx_fill.server.api.shared.fields import (
    Body,
    Completing,
    Many,
    Only,
    TokenLimit,
    TopLogprobs,
    Unsupported,
)
from mlx_fill.server.api.shared.functions import Arguments, ChoiceMode, Function, among, mode_as_object
from mlx_fill.server.api.shared.templated import Templated
from mlx_fill.server.api.shared.toolbox import Toolbox
from mlx_fill.server.values.conversation import Conversation, Message, RequestError, ToolChoice

FunctionType = Annotated[str, Only(("function",))]


class CalledFunction(Body):
    name: str = ""
    arguments: Arguments = Field(default_factory=dict)


class CalledCustomTool(Body):
    name: str = ""
    input: str = ""


class ChatCall(Body):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class ChatMessage(Body):
    role: Literal[Role, "tool", "function"]
    name: str = ""
    content: Content = ()
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[Many[ChatCall], at_most("parts")] = ()
    tool_call_id: str = ""
    function_call: CalledFunction | None = None
    audio: Json | None = None
    images: Annotated[
        Many[str | Json], at_most("parts")
    ] = ()  # Ollama's, in bare base64, or OpenRouter's parts.

    def message(self) -> Message:
        parts = [*self.content, Part(text=self.refusal)] if self.refusal else [*self.content]
        for image in self.images:
            is_bare = isinstance(image, str) and not image.startswith(("data:", "http"))
            source = f"data:image/png;base64,{image}" if is_bare else image
            parts.append(Part.model_validate({"type": "image", "image": source}))
        if self.audio is not None:
            parts.append(Part.model_validate({"type": "audio"}))
        if self.role == "tool" or self.role == "function":
            return spoken("tool", parts, call_id=self.tool_call_id)
        if self.role != "assistant":
            return spoken(self.role, parts, name=self.name)
        reasoning = self.reasoning_content or self.reasoning
        return spoken("assistant", parts, reasoning=reasoning, calls=tuple(self.calls()), name=self.name)

    def calls(self) -> Iterator[ToolCall]:
        for call in self.tool_calls or [ChatCall(function=self.function_call)]:
            if call.function and call.function.name:
                yield ToolCall(call.id, call.function.name, call.function.arguments)
            elif call.custom and call.custom.name:
                yield ToolCall(call.id, call.custom.name, {"input": call.custom.input})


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
    type: Literal[ChoiceMode, "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type != "function" and self.type != "allowed_tools":
            return ToolChoice(self.type, parallel=parallel)
        if self.type == "function" and self.function:
            return among("required", [self.function.name], parallel=False)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return among(allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
        raise RequestError(f"A tool_choice of type {self.type} needs the field {self.type}.", "tool_choice")


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Content = ()


def _as_document(document: Any) -> Any:
    return {"text": document} if isinstance(document, str) else document


Document = Annotated[Json, BeforeValidator(_as_document, json_schema_input_type=str | Json)]


class ChatRequest(Completing, Templated, Constrained):
    messages: Annotated[Many[ChatMessage], at_most("messages")]
    tools: Annotated[Many[ChatTool], at_most("tools")] = ()
    tool_choice: Annotated[
        ChatToolChoice, BeforeValidator(mode_as_object, json_schema_input_type=ChoiceMode | ChatToolChoice)
    ] = ChatToolChoice(type="auto")
    parallel_tool_calls: bool = True
    documents: Annotated[Many[Document], at_most("documents")] = ()
    prediction: Prediction = Prediction()
    max_completion_tokens: TokenLimit = None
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
        answer, grammar = self.answer_form()
        toolbox = Toolbox(tool.function.tool() for tool in self.tools)
        return replace(
            toolbox.conversation(messages, self.tool_choice.choice(self.parallel_tool_calls)),
            answer=answer,
            grammar=grammar,
            documents=tuple(self.documents),
            effort=self.effort(),
            thinking_budget=self.budget(),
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
        if not (asked or new_turn is False):
            return False
        if final.role != "assistant" or final.calls:
            param = "continue_final_message" if asked else "add_generation_prompt"
            raise RequestError(
                f"{param}: only a final assistant message without calls can be continued.", param
            )
        return True

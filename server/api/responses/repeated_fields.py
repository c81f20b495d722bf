"""The fields in which a response repeats its request. The Open Responses schema requires every one."""

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.shared.answers import AnswerFormat

EFFORTS = ("none", "low", "medium", "high", "xhigh")  # The schema allows no other word.


def repeated_fields(request: ResponsesRequest) -> Json:
    effort = request.effort()
    return {
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "store": request.store,
        "metadata": request.metadata,
        "safety_identifier": request.safety_identifier,
        "prompt_cache_key": request.prompt_cache_key,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "top_logprobs": request.top_logprobs,
        "max_output_tokens": request.max_output_tokens,
        "reasoning": {"effort": effort if effort in EFFORTS else None, "summary": None},
        "text": {"format": _format(request.text.format)},
        "tools": [tool.echo() for tool in request.tools if tool.served],
        "tool_choice": request.tool_choice.echo(),
        "parallel_tool_calls": request.parallel_tool_calls,
        "max_tool_calls": request.max_tool_calls,
        "truncation": request.truncation,
        "background": False,
        "service_tier": "default",
    }


def _format(answer: AnswerFormat | None) -> Json:
    if answer and answer.type == "json_schema":
        return answer.model_dump(by_alias=True)
    return {"type": answer.type if answer else "text"}

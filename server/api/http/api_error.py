"""A refusal or a failure, and its shape in each dialect."""

from http import HTTPStatus

from starlette.responses import Response

from mlx_fill.server.api.http.wire import Json, json_response

ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        error: Json = {"type": kind, "message": str(self)}
        if self.code == "context_length_exceeded":
            # Anthropic's clients compact their history on these words.
            error["message"] = f"prompt is too long: {self}"
        elif self.code == "thread_unsupported_request":
            # On this code Anthropic's SDK sends the whole history instead.
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        response = json_response(body, self.status)
        if self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            response.headers["retry-after"] = "1"
        return response

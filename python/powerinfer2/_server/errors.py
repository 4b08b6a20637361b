"""Errors, in OpenAI's shape and in Anthropic's."""

from typing import Any

from .. import ArgumentError, ContextError, PowerInferError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# A message may quote the request, and has to stay small while its client does not read it.
_LONGEST_MESSAGE = 2000

MORE_MEMORY = "start the server with a larger --request-memory"
NO_THREADS = "thread_unsupported_request"
"""At this code, the tool runner of Anthropic's SDK falls back to sending whole conversations."""


def _shortened(text: str) -> str:
    """Keeps the end, which names the way out."""
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(_shortened(message))
        self.param, self.status, self.code = param and _shortened(param), status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """A new error, with no traceback that would keep the parsed request in memory."""
        if isinstance(error, ApiError):
            return cls(str(error), error.param, error.status, error.code)
        if isinstance(error, RecursionError):
            return cls("the request is nested too deeply; flatten it")
        if isinstance(error, ContextError):
            return cls(str(error), "messages", code="context_length_exceeded")
        if isinstance(error, ArgumentError | TypeError):
            # The library's messages start with the argument that is wrong.
            return cls(str(error), str(error).split("`")[1] if str(error).startswith("`") else None)
        known = isinstance(error, PowerInferError)
        return cls(str(error) if known else f"a bug in powerinfer2: {error!r}", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Anthropic has no code for an overflow, so its clients know one by these words.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        error = {"type": kind, "message": f"{opening}{self}"}
        details = {"details": {"error_code": self.code}} if self.code == NO_THREADS else {}
        return {"type": "error", "error": {**error, **details}}

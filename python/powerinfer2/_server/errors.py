"""Errors in OpenAI's shape."""

from typing import Any

from ..errors import ArgumentError, ContextError, PowerInferError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """The library's messages start with the argument that is wrong."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            return cls(str(error), "messages", code="context_length_exceeded")
        if isinstance(error, ArgumentError | TypeError):
            return cls(str(error), str(error).split("`")[1] if str(error).startswith("`") else None)
        known = isinstance(error, PowerInferError)
        return cls(str(error) if known else f"a bug in powerinfer2: {error!r}", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

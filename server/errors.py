"""Failures as HTTP statuses, in the shape that each protocol gives them."""

import dataclasses
import logging
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

import msgspec
from starlette.responses import Response

from precast.runtime.errors import ContextLengthError, PrecastError, RequestError

logger = logging.getLogger("precast.server")

ERROR_KEY = "precast.error"
"""Where a request's scope holds the error that ended it."""

_QUOTED = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?)""")
_QUOTED_NAME = re.compile(r"""['"][\w.:/-]{1,64}['"]""")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_OPENAI_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


@dataclasses.dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    field: str | None = None
    details: Mapping[str, int] = dataclasses.field(default_factory=dict)
    headers: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ContextLengthError():
                counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
                # LangChain and others look for these words in the message, and never at the code.
                message = f"The prompt is too long (context_length_exceeded). {error}"
                return cls(400, message, code="context_length_exceeded", details=counts)
            case RequestError():
                return cls(400, str(error), field=error.field)
            case PrecastError():
                return cls(500, str(error), code="server_error")
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The server failed unexpectedly. Its log has the details.", code="server_error")

    def cause(self) -> str:
        """Return the start of the message, for the log, with none of the request's text but names.

        A message has a client's text only in quotes, or in what a library or a template said, which follows a colon.
        """
        text = _QUOTED.sub(
            lambda quoted: quoted[0] if _QUOTED_NAME.fullmatch(quoted[0]) else "'...'", self.message[:1000]
        )
        return text.partition(": ")[0][:200].encode("unicode_escape").decode()

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code, **self.details}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code, **self.details}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": str(self)}

    def response(self, scope: MutableMapping[str, Any]) -> Response:
        """Return the error in the shape that the request's sender expects, and note it for the log."""
        scope[ERROR_KEY] = self
        if scope["path"].startswith("/api/"):
            return json_response(self.for_ollama(), self.status, self.headers)
        anthropic = scope["path"].startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
        return json_response(self.for_anthropic() if anthropic else self.for_openai(), self.status, self.headers)


def json_response(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")

"""The ways in which a request can fail, each with its HTTP status and code."""

from typing import ClassVar, Self

from ..engine.errors import VergenceError


class RequestError(VergenceError):
    """The message gives the cause, the numbers and the fix; `param` names the part at fault."""

    status: ClassVar[int] = 400
    type: ClassVar[str] = "invalid_request_error"
    code: ClassVar[str]

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def detached(self) -> Self:
        """A copy with no traceback, which would keep the request and its images alive."""
        return type(self)(self.message, self.param)

    def at(self, param: str, prefix: str) -> Self:
        """A copy that names a more exact place in the request."""
        return type(self)(f"{prefix}: {self.message}", param)


class InvalidValue(RequestError):
    code = "invalid_value"


class UnsupportedParameter(RequestError):
    code = "unsupported_parameter"


class ContextLengthExceeded(RequestError):
    code = "context_length_exceeded"


class ImagePlaceholderMismatch(RequestError):
    code = "image_placeholder_mismatch"


class InvalidImage(RequestError):
    code = "invalid_image"


class ImageFetchFailed(RequestError):
    code = "image_fetch_failed"


class TooManyImages(RequestError):
    code = "too_many_images"


class InvalidApiKey(RequestError):
    status, code = 401, "invalid_api_key"


class NotFound(RequestError):
    status, code = 404, "not_found"


class ModelNotFound(RequestError):
    status, code = 404, "model_not_found"


class UnknownUrl(RequestError):
    status, code = 404, "unknown_url"


class MethodNotAllowed(RequestError):
    status, code = 405, "method_not_allowed"


class RequestTooLarge(RequestError):
    status, code = 413, "request_too_large"


class HeadersTooLarge(RequestError):
    status, code = 431, "headers_too_large"


class ServerOverloaded(RequestError):
    status, type, code = 429, "rate_limit_error", "server_overloaded"


class EngineCrashed(RequestError):
    status, type, code = 500, "server_error", "engine_crashed"


class EngineUnavailable(RequestError):
    status, type, code = 503, "server_error", "engine_unavailable"


class RequestTimeout(RequestError):
    status, type, code = 504, "server_error", "request_timeout"


class BodyTimeout(RequestTimeout):
    """Unlike its parent, this is worth a retry: the network may be at fault."""


def shutting_down() -> EngineUnavailable:
    return EngineUnavailable("The engine is shutting down.")


def internal_error(cause: Exception) -> EngineCrashed:
    """What a client is told of a bug. The caller logs the rest."""
    return EngineCrashed(f"Internal error ({type(cause).__name__}). See the log.")

"""OpenAI's error body."""

from msgspec import Struct

from ...errors import RequestError


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Struct):
    error: ErrorDetail


def error_body(error: RequestError) -> Error:
    # A message may quote the request, whose text need not be valid Unicode.
    message = error.message.encode(errors="replace").decode()
    return Error(ErrorDetail(message, error.type, error.param, error.code))

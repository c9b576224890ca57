"""Vergence's Python interface. Never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..engine.errors import StartupError, VergenceError
from .errors import (
    ContextLengthExceeded,
    EngineCrashed,
    EngineUnavailable,
    ImageFetchFailed,
    ImagePlaceholderMismatch,
    InvalidImage,
    InvalidValue,
    RequestError,
    RequestTimeout,
    RequestTooLarge,
    ServerOverloaded,
    TooManyImages,
    UnsupportedParameter,
)
from .outputs import Answer, Delta, ImageCost, Logprob, Tokenization, ToolCall, Usage
from .params.sampling import SamplingParams

if TYPE_CHECKING:
    from .async_engine import AsyncEngine
    from .sync_engine import Engine

__all__ = [
    "Answer",
    "AsyncEngine",
    "ContextLengthExceeded",
    "Delta",
    "Engine",
    "EngineCrashed",
    "EngineUnavailable",
    "ImageCost",
    "ImageFetchFailed",
    "ImagePlaceholderMismatch",
    "InvalidImage",
    "InvalidValue",
    "Logprob",
    "RequestError",
    "RequestTimeout",
    "RequestTooLarge",
    "SamplingParams",
    "ServerOverloaded",
    "StartupError",
    "Tokenization",
    "TooManyImages",
    "ToolCall",
    "UnsupportedParameter",
    "Usage",
    "VergenceError",
]

# Imported on first use, since the media and grammar processes import this package too.
_LAZY = {"AsyncEngine": ".async_engine", "Engine": ".sync_engine"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)

"""The keywords that a request takes beside its SamplingParams."""

from typing import Any, Literal, TypedDict

from ..prompts import PromptOptions
from .tool_choice import ToolOptions, ToolUse

# What truncation leaves for the answer when max_tokens does not say.
DEFAULT_ANSWER_ROOM = 256


class RequestOptions(TypedDict, total=False):
    truncation: Literal["disabled", "auto"] | None
    literal_placeholders: bool | None
    mm_processor_kwargs: dict[str, Any] | None
    chat_template_kwargs: dict[str, Any] | None
    trusted: bool  # pass False for others' input: then images cannot be arbitrary local paths
    background: bool  # runs only on what other requests leave


class ChatOptions(RequestOptions, ToolOptions, total=False):
    """Also OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""


def prompt_options(
    options: RequestOptions,
    tools: ToolUse,
    context: int,
    max_tokens: int | None = None,
    count_only: bool = False,
) -> PromptOptions:
    if unknown := options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"Unknown option {min(unknown)}. Sampling options go in SamplingParams.")
    return PromptOptions(
        max_model_len=context,
        reserved_tokens=max_tokens or DEFAULT_ANSWER_ROOM,
        truncation=options.get("truncation"),
        literal_placeholders=options.get("literal_placeholders"),
        mm_processor_kwargs=options.get("mm_processor_kwargs"),
        chat_template_kwargs=options.get("chat_template_kwargs"),
        tools=tools.shown,
        trusted=options.get("trusted", True),
        count_only=count_only,
    )

"""Finds the tool format that a model was trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..chat_messages import Message
from . import gemma4, hermes, internlm2
from .base import ToolFormat
from .llama3 import Llama3
from .qwen_xml import QwenXml

FORMATS = (hermes.Hermes, QwenXml, gemma4.Gemma4, Llama3, internlm2.InternLM2)
TOOL_TAGS = frozenset(tag for form in FORMATS for tag in form.tags)


@dataclass(frozen=True)
class ToolPrompt:
    """Rewrites messages for a chat template that ignores tools, calls or results."""

    with_tools: Callable[[list[Message], list[Any], str], list[Message]]
    with_calls: Callable[[Message], Message]
    with_results: Callable[[list[Message]], list[Message]]


HERMES_PROMPT = ToolPrompt(
    hermes.with_tools_described, hermes.with_calls_written, hermes.with_results_from_user
)
INTERNLM2_PROMPT = ToolPrompt(
    internlm2.with_tools_described,
    internlm2.with_calls_written,
    internlm2.with_results_from_environment,
)


def choose_format(
    written_call: str, writes_any_role: bool, token_id: Callable[[str], int | None]
) -> tuple[ToolFormat, ToolPrompt]:
    """`written_call` is a conversation with a call, as the chat template renders it."""
    for sign, form in {
        "<function=": QwenXml,
        gemma4.CALL: gemma4.Gemma4,
        hermes.CALL: hermes.Hermes,
        '"parameters": ': Llama3,
    }.items():
        if sign in written_call:
            return form(), HERMES_PROMPT
    if writes_any_role and token_id(internlm2.ACTION) is not None and token_id(hermes.CALL) is None:
        return internlm2.InternLM2(), INTERNLM2_PROMPT
    return hermes.HERMES, HERMES_PROMPT

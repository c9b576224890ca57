"""From messages or a raw prompt to what the engine takes: tokens, spans and encoder items."""

from .builder import PromptBuilder
from .prompt import ChatInput, Dropped, Prompt, PromptInput, RawInput, TokenLimits, text_or_chat
from .prompt_format import PromptFormat

__all__ = [
    "ChatInput",
    "Dropped",
    "Prompt",
    "PromptBuilder",
    "PromptFormat",
    "PromptInput",
    "RawInput",
    "TokenLimits",
    "text_or_chat",
]

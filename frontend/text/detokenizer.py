"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer

MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Holds back the bytes of an incomplete character, and text that may begin a stop string.

    A stop string counts only if a token after the first `min_tokens` completes it. The `prompt` is
    context: the answer keeps its leading space, and may finish the prompt's last character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        prompt: Sequence[int] = (),
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = [text for text in stop if text]
        self._min_tokens_left = min_tokens
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        context = b"".join(map(self._visible_bytes, prompt[-MAX_CHARACTER_BYTES:]))
        self._utf8.decode(context)
        self._strip_space = tokenizer.strips_leading_space and not context

    def push(self, token: int) -> str:
        """The text that is now safe to emit."""
        if self.stopped:
            return ""
        self._min_tokens_left -= 1
        data = self._visible_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data)
        if self._min_tokens_left < 0 and (start := self._find_stop(text)) is not None:
            self.stopped, self._held = True, ""
            return text[:start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Flushes what was held back. An incomplete last character is dropped."""
        held, self._held = self._held, ""
        return held

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)

    def _find_stop(self, text: str) -> int | None:
        """The start of the match that ends first, so that token boundaries do not matter."""
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        return min(matches)[1] if matches else None

    def _safe_length(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            tail = text[start:]
            if any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)

"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Collection, Sequence
from functools import lru_cache

from .tokenizer import Tokenizer, any_of

MAX_CHARACTER_BYTES = 4
# A special token that is left out of the answer must still match a stop string that names it. So
# it stands in the text, until that is emitted, as a lone surrogate, which no decoding can produce.
STAND_INS = range(0xD800, 0xE000)
WITHOUT_STAND_INS = dict.fromkeys(STAND_INS)


class Detokenizer:
    """Holds back the bytes of an incomplete character, and text that may begin a stop string.

    A stop string counts only if a token after the first `min_tokens` completes it. The `prompt` is
    context: the answer keeps its leading space, and may finish the prompt's last character.
    The `hidden` tokens, by default all special ones, are left out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        prompt: Sequence[int] = (),
        kept_stops: Collection[str] = (),
        hidden: frozenset[int] | None = None,
    ) -> None:
        self.stopped = False
        self.stop_string: str | None = None
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids if hidden is None else hidden
        self._stops, self._stand_ins = _spell_stops(
            tuple(stop), tokenizer.special_tokens, self._hidden
        )
        self._kept_stops = kept_stops
        self._min_tokens_left = min_tokens
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        last = (t for t in prompt[-MAX_CHARACTER_BYTES:] if t not in tokenizer.special_ids)
        context = b"".join(map(tokenizer.token_bytes, last))
        self._utf8.decode(context)
        self._strip_space = tokenizer.strips_leading_space and not context

    def push(self, token: int) -> str:
        """The text that is now safe to emit."""
        if self.stopped:
            return ""
        data = b"" if token in self._hidden else self._tokenizer.token_bytes(token)
        if data and self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        if not self._stops:
            return self._utf8.decode(data)
        self._min_tokens_left -= 1
        text = self._held + self._utf8.decode(data) + self._stand_ins.get(token, "")
        if self._min_tokens_left < 0 and (found := self._find_stop(text)):
            start, stop = found
            self.stopped, self.stop_string, self._held = True, stop, ""
            return self._visible(text[:start]) + (stop if stop in self._kept_stops else "")
        safe = self._safe_length(text)
        self._held = text[safe:]
        return self._visible(text[:safe])

    def end_at(self, token: int) -> None:
        """The end token is not emitted, but it may complete a stop string that was held back."""
        if self._held and token in self._tokenizer.special_ids:
            spelled = self._stand_ins.get(token) or self._tokenizer.token_bytes(token).decode()
            if found := self._find_stop(self._held + spelled):
                self._held = self._held[: found[0]]

    def finish(self) -> str:
        """Flushes what was held back. An incomplete last character is dropped."""
        held, self._held = self._held, ""
        return self._visible(held)

    def _visible(self, text: str) -> str:
        return text.translate(WITHOUT_STAND_INS) if self._stand_ins else text

    def _find_stop(self, text: str) -> tuple[int, str] | None:
        """The match that ends first, so that token boundaries do not matter, and its start."""
        matches = [
            (start + len(spelling), start, stop)
            for spelling, stop in self._stops.items()
            if (start := text.find(spelling, max(len(self._held) - len(spelling) + 1, 0))) >= 0
        ]
        return min(matches)[1:] if matches else None

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)


@lru_cache(maxsize=8)  # a request's choices all have the same stop strings
def _spell_stops(
    stops: tuple[str, ...], special_tokens: frozenset[tuple[str, int]], hidden: frozenset[int]
) -> tuple[dict[str, str], dict[int, str]]:
    """Each stop string by the texts that match it, and the stand-ins of the tokens they name."""
    spellings = {stop: stop for stop in stops if stop}
    joined = "\n".join(spellings)
    ids = {text: token for text, token in special_tokens if token in hidden and text in joined}
    named = dict(zip(ids, map(chr, STAND_INS), strict=False))
    pattern = any_of(named)
    spellings |= {pattern.sub(lambda found: named[found[0]], stop): stop for stop in spellings}
    return spellings, {ids[text]: stand_in for text, stand_in in named.items()}

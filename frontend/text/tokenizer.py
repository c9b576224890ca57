"""Encodes and decodes text, such that what a user types can never become a control token.

The backend tokenizer knows each control token only under a secret alias. `escape` inserts a secret
marker into each control token that a user typed, so that it does not match. `encode` replaces the
remaining ones with their aliases, removes the markers, and tokenizes the whole text in one call. So
ordinary text keeps its ids, and a typed "<|im_end|>" is tokenized like any other word.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
import tokenizers

from ...engine.checkpoint import Checkpoint
from ...engine.errors import StartupError
from ..tool_formats.choice import TOOL_TAGS
from .tags import REASONING_TAGS
from .tokenizer_files import TokenizerFile, find_tokenizer, read_tokenizer

# Digits survive whatever a template does to a string: JSON, repr, a change of case.
ESCAPE_MARKER, ALIAS_KEY = (str(10**23 + secrets.randbelow(9 * 10**23)) for _ in range(2))
MARKUP = re.compile(r"<.+>|\[.+\]")
# Gemma has a token for each of these, and read them so in ordinary text.
HTML_TAG = re.compile(
    r"</?(a|b|i|u|em|strong|su[bp]|code|blockquote|h[1-6]|table|caption|t[dhr]|t(head|body|foot)"
    r"|html|body|div|span|ul|li|iframe|footer)>"
)
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# The output parsers look for these, so decoding keeps them even if they are marked special.
OUTPUT_TAGS = TOOL_TAGS.union(*((tags.start, tags.end) for tags in REASONING_TAGS))
COUNT_CHUNK_CHARACTERS = 1 << 15
MAX_TOKENS_PER_SPLIT = 8  # a generous bound on the tokens gained by splitting a text in two


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False

    @property
    def is_control(self) -> bool:
        """True for special tokens and markup such as <think>; False for words and HTML."""
        is_markup = MARKUP.fullmatch(self.content) and not HTML_TAG.fullmatch(self.content)
        return len(self.content) > 1 and (self.special or bool(is_markup))


class Tokenizer:
    """Thread-safe."""

    def __init__(
        self, checkpoint: Checkpoint, end_tokens: Iterable[str] = (), needs_bos: bool = False
    ) -> None:
        self.token_bytes = cache(self._token_bytes)  # for every token and logprob that is sent
        settings = checkpoint.read_json("special_tokens_map.json")
        settings |= checkpoint.read_json("tokenizer_config.json")
        self.named_tokens = _named_tokens(settings)  # bos_token and the like
        self.path = find_tokenizer(checkpoint, settings)
        try:
            self._load(read_tokenizer(self.path, settings), _added_tokens(checkpoint, settings))
            if needs_bos:
                self._bos_ids = [self._added_ids[self.named_tokens["bos_token"]]]
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise StartupError(
                f"Cannot load {self.path}: {error}. Download the model's tokenizer again."
            ) from None
        ends = map(self.token_id, [self.named_tokens.get("eos_token", ""), *end_tokens])
        self.eos_token_ids = frozenset(token for token in ends if token is not None)
        known = (tags for tags in REASONING_TAGS if self.token_id(tags.start) is not None)
        self.reasoning_tags = next(known, REASONING_TAGS[0])

    def to_json(self) -> str:
        """A tokenizer.json with every added token under its own name and id, for grammars."""
        added = [{"id": i, **msgspec.structs.asdict(t)} for i, t in sorted(self._added.items())]
        return msgspec.json.encode(self._sections | {"added_tokens": added}).decode()

    def _load(self, file: TokenizerFile, added: dict[int, Any]) -> None:
        sections = msgspec.json.decode(file.json, type=dict[str, msgspec.Raw])
        listed = {token["id"]: token for token in msgspec.json.decode(sections["added_tokens"])}
        listed |= added
        for token in listed.values():
            if token["content"] in OUTPUT_TAGS:
                token["special"] = False
        self._added = msgspec.convert(listed, dict[int, AddedToken])
        self._added_ids = {token.content: i for i, token in self._added.items()}
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self.special_tokens = frozenset((self._added[i].content, i) for i in self.special_ids)

        controls = {i: token for i, token in self._added.items() if token.is_control}
        self._aliases = {token.content: f"<{ALIAS_KEY}:{i}>" for i, token in controls.items()}
        self._control = any_of(self._aliases)
        self._special = any_of(token.content for token in controls.values() if token.special)
        self._control_prefixes = {
            text[:end] for text in self._aliases for end in range(1, len(text))
        }
        self._longest_control = max(map(len, self._aliases), default=1)

        # Truncation saved in the file would silently cut prompts, and their images with them.
        stripped = sections | {"added_tokens": [], "truncation": None, "padding": None}
        self._sections = stripped
        self._backend = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(stripped))
        self._model_size = self._backend.get_vocab_size()
        names = {i: self._aliases.get(t.content, t.content) for i, t in self._added.items()}
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(**msgspec.structs.asdict(token) | {"content": names[i]})
                for i, token in self._added.items()
            ]
        )
        self._backend.add_tokens([tokenizers.AddedToken(s, normalized=True) for s in file.symbols])
        self._checkpoint_ids = {self._backend.token_to_id(name): i for i, name in names.items()}

        decoder = bytes(sections["decoder"])
        self._byte_level = b'"ByteLevel"' in decoder
        if not self._byte_level and not re.search(b'"(Metaspace|ByteFallback)"', decoder):
            raise ValueError("its decoder is neither byte-level nor SentencePiece")
        probe = self._backend.encode("a")
        self._bos_ids = probe.ids[: probe.special_tokens_mask.index(0)]
        self.end_ids = probe.ids[len(probe.ids) - probe.special_tokens_mask[::-1].index(0) :]
        spaced = self.encode("a a")[-1:]
        self.strips_leading_space = self.token_bytes(spaced[0]) == b" a" and (
            self._backend.decode(spaced) == "a"
        )

    def escape(self, text: str, *, only_special: bool = False) -> str:
        """Makes `encode` treat all of `text` as plain text, whatever is appended to it later."""
        pattern = self._special if only_special else self._control
        matches = True
        while matches:  # repeated, since one control token may contain another
            text, matches = pattern.subn(
                lambda match: match[0][0] + ESCAPE_MARKER + match[0][1:], text
            )
        # The text may end with the start of a control token, once a template has trimmed it.
        end = len(text.rstrip())
        for start in reversed(range(max(end - self._longest_control, 0), end)):
            if text[start:end] in self._control_prefixes:
                text = text[: start + 1] + ESCAPE_MARKER + text[start + 1 :]
                end += len(ESCAPE_MARKER)
        return text

    def encode(self, text: str, *, add_start: bool = False) -> list[int]:
        """With `add_start`, the ids begin with the model's BOS token, if it uses one."""
        text = self._control.sub(lambda match: self._aliases[match[0]], text)
        text = text.replace(ESCAPE_MARKER, "")
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        ids = [self._checkpoint_ids.get(token, token) for token in encoding.ids]
        if add_start and ids[: len(self._bos_ids)] != self._bos_ids:
            return self._bos_ids + ids
        return ids

    def count_at_least(self, texts: Iterable[str], enough: int) -> int:
        """A lower bound on the tokens in these texts. Counting stops once it passes `enough`."""
        count = 0
        for batch in _batches(texts):
            batch = [self._control.sub(lambda match: match[0][0], text) for text in batch]
            encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
            count += sum(max(len(encoding) - MAX_TOKENS_PER_SPLIT, 1) for encoding in encodings)
            if count > enough:
                break
        return count

    def token_id(self, text: str) -> int | None:
        """The id of the vocabulary entry `text`; None if there is none."""
        return self._added_ids.get(text, self._backend.token_to_id(text))

    def _token_bytes(self, token: int) -> bytes:
        """A token's exact bytes, which may be part of a character; empty for an unknown id."""
        if added := self._added.get(token):
            return added.content.encode()
        if not 0 <= token < self._model_size:
            return b""
        piece = self._backend.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(BYTE_OF_CHARACTER.get(c) or c.encode() for c in piece)
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        shown = (token for token in ids if not (skip_special and token in self.special_ids))
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A regex that matches any of these strings, longest first; with none, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    values = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
    }
    return {k: v for k, v in values.items() if k.endswith("_token") and isinstance(v, str)}


def _added_tokens(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[int, Any]:
    added = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    if not added and not checkpoint.path("tokenizer.json").exists():
        older = checkpoint.read_json("added_tokens.json")
        return {i: {"content": text, "special": True} for text, i in older.items()}
    return added


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in texts:
        for start in range(0, len(text), COUNT_CHUNK_CHARACTERS):
            batch.append(text[start : start + COUNT_CHUNK_CHARACTERS])
            characters += len(batch[-1])
            if characters >= COUNT_CHUNK_CHARACTERS:
                yield batch
                batch, characters = [], 0
    yield batch


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's: visible Latin-1 characters stand for themselves, and U+0100 on for other bytes."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    codes = {byte: byte for byte in visible} | dict(enumerate(others, start=256))
    return {chr(code): bytes([byte]) for code, byte in codes.items()}


BYTE_OF_CHARACTER = _byte_level_alphabet()

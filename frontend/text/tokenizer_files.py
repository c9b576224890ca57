"""Reads a tokenizer, from whichever files a checkpoint has, into the form of tokenizer.json."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ...engine.checkpoint import Checkpoint

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Field numbers and enum values of SentencePiece's ModelProto.
PIECE, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, KIND = 1, 2, 3
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
MODEL_TYPE, BYTE_FALLBACK, BPE = 3, 35, 2
CHARACTER_MAP, DUMMY_PREFIX, SQUEEZE_SPACES = 2, 3, 4


@dataclass(frozen=True)
class TokenizerFile:
    json: bytes
    symbols: list[str] = field(default_factory=list)  # plain text that is always one token


def find_tokenizer(checkpoint: Checkpoint, settings: dict[str, Any]) -> Path:
    names = ["tokenizer.json", "tokenizer.model", "vocab.json"]
    # InternLM2's own code reads the SentencePiece model, whatever lies beside it.
    if str(settings.get("tokenizer_class")).startswith("InternLM2"):
        names.insert(0, "tokenizer.model")
    found = (path for path in map(checkpoint.path, names) if path.exists())
    return next(found, checkpoint.path("tokenizer.json"))


def read_tokenizer(path: Path, settings: dict[str, Any]) -> TokenizerFile:
    """`settings` is tokenizer_config.json, whose added tokens the caller still has to add."""
    match path.name:
        case "tokenizer.model":
            return _from_sentencepiece(path.read_bytes(), settings)
        case "vocab.json":
            return _from_merges(path, settings)
    return TokenizerFile(path.read_bytes())


def _from_merges(vocabulary: Path, settings: dict[str, Any]) -> TokenizerFile:
    # These files do not say how text is split into words. Only the class's name does.
    if not str(kind := settings.get("tokenizer_class")).startswith("Qwen2"):
        raise ValueError(f"without a tokenizer.json only Qwen2Tokenizer is supported, not {kind}")
    model = models.BPE.from_file(str(vocabulary), str(vocabulary.with_name("merges.txt")))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return TokenizerFile(tokenizer.to_str().encode())


def _from_sentencepiece(proto: bytes, settings: dict[str, Any]) -> TokenizerFile:
    """The sentencepiece library is not used: some releases refuse InternLM2's NUL piece."""
    sections = list(_fields(proto))
    _check_like_internlm2(dict(sections))
    pieces = [dict(_fields(value)) for number, value in sections if number == PIECE]
    texts = [piece[TEXT].decode() for piece in pieces]
    kinds = [piece.get(KIND, NORMAL) for piece in pieces]
    # The settings give some spare pieces new names, such as <|im_end|>.
    for index, token in settings.get("added_tokens_decoder", {}).items():
        if int(index) < len(texts) and token["content"] != texts[int(index)]:
            texts[int(index)], kinds[int(index)] = token["content"], CONTROL
    scores = {
        text: struct.unpack("<f", piece.get(SCORE, bytes(4)))[0]
        for text, kind, piece in zip(texts, kinds, pieces, strict=True)
        if kind == NORMAL
    }
    # SentencePiece joins whichever two neighbours make the piece with the best score.
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in reversed(range(1, len(text)))
        if text[:cut] in scores and text[cut:] in scores
    ]
    ids = {text: index for index, text in enumerate(texts)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    if settings.get("add_bos_token", True):
        start = [("<s>", ids["<s>"])]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    named = list(zip(texts, kinds, strict=True))
    tokenizer.add_special_tokens([text for text, kind in named if kind in (UNKNOWN, CONTROL)])
    symbols = [text for text, kind in named if kind == USER_DEFINED]
    return TokenizerFile(tokenizer.to_str().encode(), symbols)


def _check_like_internlm2(sections: dict[int, Any]) -> None:
    trainer, normalizer = (dict(_fields(sections.get(n, b""))) for n in (TRAINER, NORMALIZER))
    is_bpe = trainer.get(MODEL_TYPE) == BPE and trainer.get(BYTE_FALLBACK)
    changes_spaces = normalizer.get(DUMMY_PREFIX, True) or normalizer.get(SQUEEZE_SPACES, True)
    if not is_bpe or changes_spaces or normalizer.get(CHARACTER_MAP):
        raise ValueError(
            "without a tokenizer.json, a SentencePiece model must be BPE with byte fallback and "
            "no normalization"
        )


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protobuf message's field numbers, each with an int or with bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = message[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        length = varint() if wire_type == 2 else {1: 8, 5: 4}.get(wire_type)
        if length is None or position + length > len(message):
            raise ValueError("it is cut off, or is no SentencePiece model")
        yield number, message[position : position + length]
        position += length

"""Converts whichever tokenizer files a checkpoint has to the format of tokenizer.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ...engine.checkpoint import Checkpoint

QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerFile:
    json: bytes
    symbols: list[str] = field(default_factory=list)  # user-defined: plain text, never split


def find_tokenizer(checkpoint: Checkpoint, settings: dict[str, Any]) -> Path:
    names = ["tokenizer.json", "tokenizer.model", "vocab.json"]
    # InternLM2's own code reads the SentencePiece model, even if there is a tokenizer.json.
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
    # vocab.json and merges.txt do not give the pre-tokenizer. Only the class's name implies it.
    if not str(kind := settings.get("tokenizer_class")).startswith("Qwen2"):
        raise ValueError(f"without a tokenizer.json only Qwen2Tokenizer is supported, not {kind}")
    model = models.BPE.from_file(str(vocabulary), str(vocabulary.with_name("merges.txt")))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return TokenizerFile(tokenizer.to_str().encode())


def _from_sentencepiece(data: bytes, settings: dict[str, Any]) -> TokenizerFile:
    """Uses sentencepiece's schema only: some of its releases refuse InternLM2's NUL piece."""
    model = _parse_sentencepiece(data)
    _check_like_internlm2(model)
    piece_type = model.SentencePiece
    texts = [piece.piece for piece in model.pieces]
    kinds = [piece.type for piece in model.pieces]
    # tokenizer_config.json renames some unused pieces, to <|im_end|> for example.
    for index, token in settings.get("added_tokens_decoder", {}).items():
        if int(index) < len(texts) and token["content"] != texts[int(index)]:
            texts[int(index)], kinds[int(index)] = token["content"], piece_type.CONTROL
    scores = {
        text: piece.score
        for text, kind, piece in zip(texts, kinds, model.pieces, strict=True)
        if kind == piece_type.NORMAL
    }
    # SentencePiece stores no merges: it joins the two neighbours that make the best-scored piece.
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
    special = (piece_type.UNKNOWN, piece_type.CONTROL)
    tokenizer.add_special_tokens([text for text, kind in named if kind in special])
    symbols = [text for text, kind in named if kind == piece_type.USER_DEFINED]
    return TokenizerFile(tokenizer.to_str().encode(), symbols)


def _parse_sentencepiece(data: bytes) -> Any:
    # Imported here because most checkpoints have a tokenizer.json.
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        return sentencepiece_model_pb2.ModelProto.FromString(data)  # pyright: ignore[reportAttributeAccessIssue]
    except DecodeError:
        raise ValueError("it is cut off, or is no SentencePiece model") from None


def _check_like_internlm2(model: Any) -> None:
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    is_bpe = trainer.model_type == trainer.BPE and trainer.byte_fallback
    changes_spaces = normalizer.add_dummy_prefix or normalizer.remove_extra_whitespaces
    if not is_bpe or changes_spaces or normalizer.precompiled_charsmap:
        raise ValueError(
            "without a tokenizer.json, a SentencePiece model must be BPE with byte fallback and "
            "no normalization"
        )

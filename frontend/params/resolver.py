"""Resolves a request's SamplingParams, against the model's defaults, into what the engine runs."""

import logging
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.protocol import Sampling, Shared, TokenRules
from ...engine.specs.settings import decoder_section, read_config
from ..errors import InvalidValue
from .sampling import SamplingParams
from .validation import check_text, convert, without_numpy

INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")
# A format decides these itself: the answer ends where the format does, with the tokens it needs.
CONFLICT_WITH_GRAMMAR = ("ignore_eos", "min_tokens", "allowed_token_ids")
MAX_CHARACTERS_PER_TOKEN = 8  # on average

logger = logging.getLogger("vergence")


class Encoder(Protocol):
    def encode(self, text: str) -> list[int]: ...


class SamplingResolver:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, eos: frozenset[int], vocab_size: int
    ) -> None:
        generation = checkpoint.read_json("generation_config.json")
        model = read_config(checkpoint, config)
        declared = _eos_ids(generation) or _eos_ids(model) | _eos_ids(decoder_section(model))
        declared |= _eos_ids(model.get("llm_config") or {})  # InternVL stops on all of these
        self.end_tokens = frozenset(token for token in eos | declared if 0 <= token < vocab_size)
        self._vocab_size = vocab_size
        self._defaults: dict[str, Any] = {"temperature": 1.0}
        if config.generation_config == "auto" and (inherited := _inherited(generation)):
            logger.info("Sampling defaults from generation_config.json: %s", inherited)
            self._defaults |= inherited

    def check(self, params: SamplingParams) -> SamplingParams:
        """Validates all that does not depend on the prompt, and returns it in plain types."""
        params = convert(without_numpy(msgspec.structs.asdict(params)), SamplingParams)
        params = msgspec.structs.replace(
            params,
            max_tokens=params.max_completion_tokens or params.max_tokens,
            min_tokens=params.min_tokens or params.min_new_tokens,
        )
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if (token := max(getattr(params, name) or [0])) >= self._vocab_size:
                raise InvalidValue(
                    f"{name} has the token id {token}; ids end at {self._vocab_size - 1}.", name
                )
        check_text("".join(params.bad_words or ()), "bad_words")
        check_text(params.predicted_text, "prediction")
        if params.max_tokens and (params.min_tokens or 0) > params.max_tokens:
            raise InvalidValue(
                f"min_tokens is {params.min_tokens}, more than max_tokens ({params.max_tokens}).",
                "min_tokens",
            )
        return params

    def resolve(self, params: SamplingParams, tokenizer: Encoder, has_grammar: bool) -> Sampling:
        """What all of a request's choices share. The largest rules take a while, so use a thread.

        The caller adds the grammar, and lowers `max_tokens` to what each prompt leaves.
        """
        for name in CONFLICT_WITH_GRAMMAR:
            if has_grammar and getattr(params, name):
                raise InvalidValue(
                    f"{name} cannot be honoured with structured output or with required or strict "
                    "tools: the format decides the tokens, and where they end. Leave it out.",
                    name,
                )
        given = {
            name: value
            for name in Sampling.__struct_fields__
            if (value := getattr(params, name, None)) is not None
        }
        values: dict[str, Any] = {"seed": secrets.randbits(63)} | self._defaults | given
        values["max_tokens"] = params.max_tokens or sys.maxsize
        values["top_k"] = max(values.get("top_k", 0), 0)
        values["stop_token_ids"] = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self.end_tokens
        )
        return Sampling(**values, token_rules=self._token_rules(params, tokenizer))

    def prediction(self, params: SamplingParams, tokenizer: Encoder, longest: int) -> list[int]:
        """Its tokens, as far as an answer could use them, without those that the model lacks."""
        text = params.predicted_text[: longest * MAX_CHARACTERS_PER_TOKEN]
        tokens = tokenizer.encode(text)[:longest] if text else []
        return [token for token in tokens if token < self._vocab_size]

    def _token_rules(self, params: SamplingParams, tokenizer: Encoder) -> Shared[TokenRules] | None:
        if not (params.logit_bias or params.allowed_token_ids or params.bad_words):
            return None
        # A word has other tokens after a space than at the start of a line.
        words = [word.lstrip() or word for word in params.bad_words or ()]
        spellings = map(tokenizer.encode, {space + word for word in words for space in ("", " ")})
        banned = [ids for ids in spellings if ids and max(ids) < self._vocab_size]
        return pack_rules(params.logit_bias or {}, params.allowed_token_ids or (), banned)


def pack_rules(
    bias: Mapping[int, float], allowed: Iterable[int] = (), banned: Sequence[list[int]] = ()
) -> Shared[TokenRules]:
    padded = np.full((len(banned), max(map(len, banned), default=1)), -1, np.int32)
    for row, ids in zip(padded, banned, strict=True):
        row[-len(ids) :] = ids
    ids, amounts = np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)
    return Shared(TokenRules(ids, amounts, np.fromiter(set(allowed), np.int32), padded))


def _eos_ids(settings: dict[str, Any]) -> set[int]:
    ids = settings.get("eos_token_id")
    return {ids} if isinstance(ids, int) else set(ids or ())


def _inherited(generation: dict[str, Any]) -> dict[str, Any]:
    values = {name: generation[name] for name in INHERITED if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        convert(values, SamplingParams)
    except InvalidValue as error:
        raise StartupError(
            f"generation_config.json is unusable: {error} Use --generation-config none."
        ) from None
    return values

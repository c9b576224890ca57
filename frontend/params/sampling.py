"""The sampling options that users give, and their resolution into what the engine runs."""

import logging
import secrets
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...engine.checkpoint import Checkpoint
from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.protocol import Sampling
from ...engine.specs.settings import decoder_section, read_config
from ..errors import InvalidValue
from .structured import StructureFields
from .validation import convert

MAX_LOGPROBS = 20
INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=1024)]

logger = logging.getLogger("vergence")


class SamplingFields(StructureFields, frozen=True, kw_only=True):
    """The fields that Python and HTTP share. None always means the default."""

    max_tokens: PositiveCount | None = None  # by default, what the context leaves
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # -1 and 0 keep all
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[Sequence[StopString], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[Sequence[Count], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None


class SamplingParams(SamplingFields, frozen=True, kw_only=True):
    """How to generate. What is left out comes from the checkpoint, or else is OpenAI's default."""

    logprobs: Alternatives | None = None  # report each token's, with this many alternatives

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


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
        params = convert(msgspec.structs.asdict(params), SamplingParams)
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(params, name) or [0])) >= self._vocab_size:
                raise InvalidValue(
                    f"{name} has the token id {token}; ids end at {self._vocab_size - 1}.", name
                )
        if params.max_tokens and (params.min_tokens or 0) > params.max_tokens:
            raise InvalidValue(
                f"min_tokens is {params.min_tokens}, more than max_tokens ({params.max_tokens}).",
                "min_tokens",
            )
        return params

    def resolve(
        self, params: SamplingParams, room: int, grammar: str | None = None
    ) -> list[Sampling]:
        """One Sampling for each choice. `room` is what the prompt leaves of the context."""
        for name in ("ignore_eos", "min_tokens"):
            if grammar and getattr(params, name):
                raise InvalidValue(
                    f"{name} cannot be honoured with structured output or with required or strict "
                    "tools: the answer ends where its format does. Leave it out.",
                    name,
                )
        given = {
            name: value
            for name in Sampling.__struct_fields__
            if (value := getattr(params, name, None)) is not None
        }
        values: dict[str, Any] = {"seed": secrets.randbits(63)} | self._defaults | given
        values["max_tokens"] = min(params.max_tokens or room, room)
        values["top_k"] = max(values.get("top_k", 0), 0)
        values["stop_token_ids"] = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self.end_tokens
        )
        return [
            Sampling(**values, choice=choice, grammar=grammar) for choice in range(params.n or 1)
        ]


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

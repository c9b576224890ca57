"""What every API and the Python interface ask of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..params.options import Options
from ..params.sampling import SamplingParams
from ..prompts import PromptInput
from ..telemetry.trace import RequestTrace


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """One or more prompts with the same settings. To every budget they are a single owner."""

    inputs: Sequence[PromptInput]
    params: SamplingParams
    options: Options
    trace: RequestTrace
    list_field: str | None = None  # the field that listed the inputs, for errors to index
    previews_calls: bool = False  # whether deltas have their `open_call`
    embeds: bool = False  # whether each prompt gives an embedding, and no tokens

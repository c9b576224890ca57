"""Shares a step's token budget among prefills, so that a long prompt holds up nobody."""

from collections.abc import Mapping

from ..protocol import Limits
from .request import RunningRequest


def chunk_lengths(
    wanted: Mapping[RunningRequest, int], decodes: int, limits: Limits
) -> dict[RunningRequest, int]:
    """How many of the tokens that they want the runs get, in a step with `decodes` other tokens.

    Each gets one. The prompt that is nearest its end may take half of the rest, and what remains
    goes to the runs in order.
    """
    spare = limits.step_tokens - decodes - len(wanted)
    if decodes and limits.prefill_tokens_while_streaming:
        spare = min(spare, limits.prefill_tokens_while_streaming)
    lengths = dict.fromkeys(wanted, 1)
    nearest = min(wanted, key=lambda run: (run.request.urgency, run.num_needed - run.num_scheduled))
    for run, share in [(nearest, 0.5), *((run, 1) for run in wanted)]:
        # Far into a long prompt, attention makes a token cost as much as several.
        price = max(1, run.num_scheduled / (limits.costly_positions or limits.max_model_len))
        extra = min(wanted[run] - lengths[run], int(spare * share / price))
        lengths[run] += extra
        spare -= extra * price
    return lengths

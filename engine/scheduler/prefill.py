"""Shares a step's token budget among prefills, so that a long prompt holds up nobody."""

from collections.abc import Mapping

from ..protocol import Limits
from .request import RunningRequest


def chunk_lengths(
    wanted: Mapping[RunningRequest, int], decodes: int, limits: Limits
) -> dict[RunningRequest, int]:
    """How many of the tokens that they want the runs get, in a step with `decodes` other tokens.

    Each gets one. The prompt that is nearest its end may take half of the rest, and what remains
    goes to the runs in order. If images must be whole, a run that has reached one gets all of it
    first, or else nothing.
    """
    spare = limits.step_tokens - decodes - len(wanted)
    lengths = dict.fromkeys(wanted, 1)
    if limits.two_way_tokens:
        lengths |= _whole_images(wanted, spare, decodes and limits.prefill_tokens_while_streaming)
    whole = sum(length - 1 for length in lengths.values() if length)
    if decodes and limits.prefill_tokens_while_streaming:
        spare = min(spare, limits.prefill_tokens_while_streaming)
    spare = max(spare - whole, 0)
    nearest = min(wanted, key=lambda run: (run.request.urgency, run.num_needed - run.num_scheduled))
    for run, share in [(nearest, 0.5), *((run, 1) for run in wanted)]:
        # Far into a long prompt, attention makes a token cost as much as several.
        price = max(1, run.num_scheduled / (limits.costly_positions or limits.max_model_len))
        extra = min(wanted[run] - lengths[run], int(spare * share / price))
        if limits.two_way_tokens:
            stop = run.num_scheduled + lengths[run] + extra
            cut = run.request.prompt.two_way_around(stop)
            extra = extra - (stop - cut.start if cut else 0) if lengths[run] else 0
        lengths[run] += extra
        spare -= extra * price
    return lengths


def _whole_images(
    wanted: Mapping[RunningRequest, int], spare: int, enough: int | None
) -> dict[RunningRequest, int]:
    """For each run that has reached two-way tokens, all of them or none.

    Beside streams they take turns, once they have added `enough` tokens to the step.
    """
    lengths, taken = {}, 0
    for run, ready in wanted.items():
        if whole := run.request.prompt.two_way_around(run.num_scheduled + 1):
            extra = whole.stop - run.num_scheduled - 1
            fits = extra < ready and taken + extra <= spare and not (enough and taken >= enough)
            lengths[run] = 1 + extra if fits else 0
            taken += extra * fits
    return lengths

"""Decides which draft tokens a step verifies.

A draft token is accepted only if it equals the token sampled at its position, so nothing here can
change an answer. It decides only how many draft tokens are worth their compute.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from heapq import merge
from itertools import islice, repeat
from typing import NamedTuple, TypeVar

from ..protocol import Chunk, Limits
from .prompt_lookup import DraftToken
from .request import RunningRequest

# Costs are in units of one token's pass through the linear layers.
POSITIONS_PER_UNIT = 1024  # attending to this many costs as much, on any device and model size
PIPELINE_STALL_SHARE = 0.1  # of a step: none is planned ahead while drafts are verified

Key = TypeVar("Key", bound=Hashable)


class DraftCandidates(NamedTuple):
    """The draft tokens that one sequence of a decode step could verify."""

    position: int
    tokens: Iterable[DraftToken]  # lazy, and in order of falling chance


def drafts_for(
    chunks: Mapping[RunningRequest, Chunk], limits: Limits
) -> dict[RunningRequest, list[int]]:
    """Only a pure decode step gets drafts, since it has compute to spare."""
    room = limits.step_sequences - len(chunks)
    if not (chunks and room and limits.draft_tokens):
        return {}
    candidates = {}
    for run, chunk in chunks.items():
        request, known = run.request, len(run.request.tokens)
        if chunk.start < max(request.prompt_length, known - 1):
            return {}
        in_flight = chunk.stop - known  # sampled by a step that has not returned yet
        most = min(request.max_length - 1 - chunk.stop, limits.draft_tokens)
        candidates[run] = DraftCandidates(
            chunk.stop, islice(request.lookup.propose(), in_flight, in_flight + most)
        )
    return choose_drafts(candidates, room, limits.step_cost_tokens)


def choose_drafts(
    candidates: Mapping[Key, DraftCandidates], room: int, step_cost: int
) -> dict[Key, list[int]]:
    """At most `room` draft tokens, chosen to maximize the expected tokens per unit of cost.

    `step_cost` is what a step costs before its first token, mostly to read the weights.
    """
    prices = {key: 1 + each.position / POSITIONS_PER_UNIT for key, each in candidates.items()}
    tokens, cost = float(len(candidates)), step_cost + sum(prices.values())
    rate_to_beat = tokens / cost * (1 + PIPELINE_STALL_SHARE)
    if (tokens + room) / (cost + room * min(prices.values())) <= rate_to_beat:
        return {}  # even if all were accepted it would not pay, so skip the lookup
    ranked = merge(
        *(zip(repeat(key), each.tokens) for key, each in candidates.items()),
        key=lambda pair: prices[pair[0]] / pair[1].chance,
    )
    drafts: dict[Key, list[int]] = defaultdict(list)
    for key, draft in islice(ranked, room):
        if draft.chance / prices[key] <= tokens / cost:
            break
        tokens, cost = tokens + draft.chance, cost + prices[key]
        drafts[key].append(draft.token)
    return dict(drafts) if tokens / cost > rate_to_beat else {}

"""Decides which guesses a step checks.

A guess counts only if it equals the token that is drawn in its place, so nothing here can change an
answer. It decides only how many guesses are worth their compute.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from heapq import merge
from itertools import islice, repeat
from typing import NamedTuple, TypeVar

from ..protocol import Chunk, Limits
from .prompt_lookup import Guess
from .request import Run

# Costs are in units of one token's pass through the linear layers.
POSITIONS_PER_UNIT = 1024  # attending to this many costs as much, on any device and model size
ROUND_TRIP_SHARE = 0.1  # of a step, lost since none can be planned while drafts are checked

Key = TypeVar("Key", bound=Hashable)


class Offer(NamedTuple):
    """What one sequence of a decode step could check."""

    position: int
    guesses: Iterable[Guess]  # their chances fall, and they are read only as far as they pay


def drafts_for(chunks: Mapping[Run, Chunk], limits: Limits) -> dict[Run, list[int]]:
    """Only a step of single tokens gets any, since it leaves compute to spare."""
    room = limits.step_sequences - len(chunks)
    if not (chunks and room and limits.draft_tokens):
        return {}
    offers = {}
    for run, chunk in chunks.items():
        request, known = run.request, len(run.request.tokens)
        if chunk.start < max(request.prompt_length, known - 1):
            return {}
        unseen = chunk.stop - known  # drawn by a step that is still in flight
        most = min(request.max_length - 1 - chunk.stop, limits.draft_tokens)
        offers[run] = Offer(chunk.stop, islice(request.lookup.guesses(), unseen, unseen + most))
    return choose_drafts(offers, room, limits.step_cost_tokens)


def choose_drafts(offers: Mapping[Key, Offer], room: int, step_cost: int) -> dict[Key, list[int]]:
    """The guesses, `room` at most, that give a step the most tokens for its cost; perhaps none.

    `step_cost` is what a step costs before its first token, mostly to read the weights.
    """
    prices = {key: 1 + offer.position / POSITIONS_PER_UNIT for key, offer in offers.items()}
    tokens, cost = float(len(offers)), step_cost + sum(prices.values())
    rate_to_beat = tokens / cost * (1 + ROUND_TRIP_SHARE)
    if (tokens + room) / (cost + room * min(prices.values())) <= rate_to_beat:
        return {}  # not even sure guesses would pay, so none is looked up
    ranked = merge(
        *(zip(repeat(key), offer.guesses) for key, offer in offers.items()),
        key=lambda pair: prices[pair[0]] / pair[1].chance,
    )
    drafts: dict[Key, list[int]] = defaultdict(list)
    for key, guess in islice(ranked, room):
        if guess.chance / prices[key] <= tokens / cost:
            break
        tokens, cost = tokens + guess.chance, cost + prices[key]
        drafts[key].append(guess.token)
    return dict(drafts) if tokens / cost > rate_to_beat else {}

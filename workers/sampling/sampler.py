"""Samples the next token of every row in a batch. On a GPU it never waits for the device."""

import struct
import time
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from ...engine.protocol import Sampling
from ..hardware.transfer import upload
from ..rows import Row
from .bitmask import apply_bitmask
from .token_rules import SUPPRESSED, ban_repeated_ngrams

GREEDY_BELOW = 1e-5  # temperatures under this would overflow the logits
# Enough for nearly every top-k or top-p cut, and far cheaper than sorting a vocabulary.
LIKELY_CANDIDATES = 256


def sample(logits: Tensor, rows: list[Row], bitmask: np.ndarray | None = None) -> Tensor:
    """Takes finite float32 logits [rows, vocabulary], which it overwrites, and returns the tokens.

    `bitmask` has a mask for each row that has a grammar, in order. It overrides every ban.
    """
    for index, row in enumerate(rows):
        _apply_penalties(logits, index, row)
    if bitmask is not None:
        apply_bitmask(logits, [index for index, row in enumerate(rows) if row.grammar], bitmask)

    tokens = _argmax(logits)
    random = [index for index, row in enumerate(rows) if row.sampling.temperature >= GREEDY_BELOW]
    if random:
        at = upload(random, logits.device)
        tokens[at] = _sample_randomly(logits[at], [rows[index] for index in random])
    return tokens


def uniform(sampling: Sampling, output_index: int) -> float:
    """A number in [0, 1) from the seed, choice and index alone, so a rerun samples the same."""
    key = struct.pack("<QQQ", sampling.seed % 2**64, sampling.choice, output_index)
    return (int.from_bytes(blake3(key).digest(8)) >> 11) / 2**53


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorised, and many times faster
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)


def _apply_penalties(logits: Tensor, index: int, row: Row) -> None:
    """Penalties, min_tokens and token rules, for one row. Each that is set costs some launches."""
    sampling, device = row.sampling, logits.device
    if (penalty := sampling.repetition_penalty) != 1:
        seen = row.tokens[: row.length]
        values = logits[index, seen]
        logits[index, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        seen = row.tokens[row.prompt_length : row.length]
        logits[index, seen] -= sampling.presence_penalty  # once, however often it was seen
        logits[index].index_add_(0, seen, logits.new_full(seen.shape, -sampling.frequency_penalty))
    if row.output_length < sampling.min_tokens and sampling.stop_token_ids:
        logits[index].index_fill_(0, upload([*sampling.stop_token_ids], device), SUPPRESSED)
    if sampling.no_repeat_ngram_size or row.rules:
        _apply_token_rules(logits[index], row)


def _apply_token_rules(logits: Tensor, row: Row) -> None:
    began = time.perf_counter()
    if size := row.sampling.no_repeat_ngram_size:
        ban_repeated_ngrams(logits, row.tokens[: row.length], size)
    if row.rules:
        row.rules.apply(logits, row.tokens[row.prompt_length : row.length])
    row.bans_s = time.perf_counter() - began


def _column(values: list[Any], like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return upload(values, like.device, dtype)[:, None]


def _sample_randomly(logits: Tensor, rows: list[Row]) -> Tensor:
    samplings = [row.sampling for row in rows]
    temperatures = _column([sampling.temperature for sampling in samplings], logits)
    weights = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperatures).exp_()  # at most 1
    floors = _column([sampling.min_p for sampling in samplings], logits)
    if cut := [index for index, each in enumerate(samplings) if each.top_k or each.top_p < 1]:
        at = upload(cut, logits.device)
        cutoffs = _top_k_top_p_cutoffs(weights[at], [samplings[index] for index in cut])
        floors[at] = floors[at].maximum(cutoffs)
    # The CDF is in vocabulary order, so rounding that swaps two tokens' ranks changes no sample.
    totals = weights.masked_fill_(weights < floors, 0).cumsum(-1, dtype=torch.float64)
    points = _column(
        [uniform(row.sampling, row.output_length) for row in rows], logits, totals.dtype
    )
    return torch.searchsorted(totals, points * totals[:, -1:], right=True)[:, 0]


def _top_k_top_p_cutoffs(weights: Tensor, samplings: list[Sampling]) -> Tensor:
    """The smallest weight [rows, 1] that is kept by top-k followed by top-p."""
    vocabulary = weights.shape[1]
    top_k = [min(sampling.top_k or vocabulary, vocabulary) for sampling in samplings]
    last = _column(top_k, weights, torch.int64) - 1
    top_p = _column([sampling.top_p for sampling in samplings], weights, torch.float64)
    whole = weights.sum(-1, keepdim=True, dtype=torch.float64)
    count = max(top_k)
    if weights.is_cpu:  # try few candidates first; on a GPU, checking them would need a host sync
        count = min(count, max([LIKELY_CANDIDATES, *(k for k in top_k if k < vocabulary)]))
    while True:
        best = weights.topk(count).values
        totals = best.cumsum(-1, dtype=torch.float64)
        mass = torch.where(last < count, totals.gather(1, last.clamp(max=count - 1)), whole)
        rank = torch.searchsorted(totals, top_p * mass).minimum(last)
        if count == max(top_k) or rank.max() < count:
            return best.gather(1, rank)
        count = min(vocabulary, count * 16)

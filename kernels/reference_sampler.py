"""The sampler in plain PyTorch, one row at a time. It never waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .sampling import SUPPRESSED, Draw, DrawSettings


def sample_row(logits: Tensor, draw: Draw, bitmask: Tensor | None) -> Tensor:
    settings = draw.settings
    history = settings.history[: draw.length]
    _penalize(logits, settings, history)
    _ban(logits, settings, history)
    if settings.allowed is not None:
        _apply_mask(logits, settings.allowed)
    if bitmask is not None and draw.mask is not None:
        _apply_mask(logits, bitmask[draw.mask])
    if not settings.temperature:
        return logits.argmax()
    weights = ((logits - logits.max()) / settings.temperature).exp_()  # at most 1
    kept = weights >= _cutoff(weights, settings).clamp(min=settings.min_p)
    totals = weights.where(kept, 0).cumsum(0, dtype=torch.float64)
    return (totals <= draw.uniform * totals[-1]).sum()


def _penalize(logits: Tensor, settings: DrawSettings, history: Tensor) -> None:
    if (penalty := settings.repetition) != 1:
        values = logits[history]
        logits[history] = torch.where(values > 0, values / penalty, values * penalty)
    if settings.presence or settings.frequency:
        answer = history[settings.prompt_length :]
        counts = torch.zeros_like(logits).index_add_(0, answer, logits.new_ones(len(answer)))
        logits -= settings.presence * counts.sign() + settings.frequency * counts
    if settings.bias_ids is not None and settings.biases is not None:
        logits.index_add_(0, settings.bias_ids, settings.biases)


def _ban(logits: Tensor, settings: DrawSettings, history: Tensor) -> None:
    def suppress(ids: Tensor, chosen: Tensor) -> None:
        logits.scatter_reduce_(0, ids.long(), torch.where(chosen, SUPPRESSED, torch.inf), "amin")

    if settings.stop_ids is not None and len(history) < settings.min_length:
        logits.index_fill_(0, settings.stop_ids.long(), SUPPRESSED)
    if 0 < settings.ngram_size <= len(history):
        ngrams = history.unfold(0, settings.ngram_size, 1)
        suppress(ngrams[:, -1], (ngrams[:, :-1] == ngrams[-1, 1:]).all(1))
    if settings.banned is not None:
        prefixes = settings.banned[:, :-1]
        tail = history[max(len(history) - prefixes.shape[1], settings.prompt_length) :]
        tail = pad(tail, (prefixes.shape[1] - len(tail), 0), value=-1)
        suppress(settings.banned[:, -1], ((prefixes == tail) | (prefixes < 0)).all(1))


def _apply_mask(logits: Tensor, words: Tensor) -> None:
    bits = (words[:, None] >> torch.arange(32, device=words.device) & 1).flatten()
    logits.masked_fill_(pad(bits, (0, len(logits) - len(bits))) == 0, -torch.inf)


def _cutoff(weights: Tensor, settings: DrawSettings) -> Tensor:
    """The smallest weight that is kept by top-k followed by top-p."""
    cutoff = weights.new_zeros(())
    if 0 < settings.top_k < len(weights):
        cutoff = weights.topk(settings.top_k).values[-1]
    if settings.top_p < 1:
        best = weights.where(weights >= cutoff, 0).sort(descending=True).values
        totals = best.cumsum(0, dtype=torch.float64)
        cutoff = best.gather(0, (totals < settings.top_p * totals[-1]).sum()[None])[0]
    return cutoff

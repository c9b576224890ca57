"""Puts a request's sampling parameters, and its seed, in the terms of the sampler op."""

import struct

import torch
from blake3 import blake3
from torch import Tensor

from ...engine.protocol import Sampling
from ...kernels.sampling import DrawSettings
from ..hardware.transfer import upload
from .token_rules import DeviceRules

GREEDY_BELOW = 1e-5  # temperatures under this would overflow the logits
SECONDS_PER_COMPARISON = 1e-9  # of two tokens, on a CPU


def draw_settings(
    sampling: Sampling, history: Tensor, prompt_length: int, rules: DeviceRules
) -> DrawSettings:
    stop_ids = None
    if sampling.min_tokens and sampling.stop_token_ids:
        stop_ids = upload([*sampling.stop_token_ids], history.device, torch.int32)
    return DrawSettings(
        history=history,
        prompt_length=prompt_length,
        temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition=sampling.repetition_penalty,
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        ngram_size=sampling.no_repeat_ngram_size,
        min_length=prompt_length + sampling.min_tokens,
        stop_ids=stop_ids,
        **rules._asdict(),
    )


def uniform(sampling: Sampling, output_index: int) -> float:
    """A number in [0, 1) from the seed, choice and index alone, so a rerun samples the same."""
    key = struct.pack("<QQQ", sampling.seed % 2**64, sampling.choice, output_index)
    return (int.from_bytes(blake3(key).digest(8)) >> 11) / 2**53


def ban_seconds(settings: DrawSettings, length: int) -> float:
    """The longest that finding a token's bans may take. Rows are not timed one by one."""
    words = 0 if settings.banned is None else settings.banned.numel()
    return (words + length * settings.ngram_size) * SECONDS_PER_COMPARISON

"""What the sampler is told about each token to draw, and the table in which its kernels read that.

A row of logits gets, in order: penalties and biases, bans, masks, temperature, top-k, top-p, min-p.
Both cuts keep ties. The token is where `uniform` falls in the CDF. That is in vocabulary order, so
rounding that swaps two tokens' ranks changes no sample.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# For banned tokens. It is finite, so that a mask that allows only such tokens still gets one.
SUPPRESSED = torch.finfo(torch.float32).min

# Every field has 8 bytes, and a tensor is given by its address. It is `Draw` in cpu/csrc/api.h.
FIELDS = (
    *("logits_row", "length", "uniform", "grammar", "grammar_words"),
    *("history", "prompt_length", "min_length", "top_k", "ngram_size"),
    *("temperature", "top_p", "min_p", "repetition", "presence", "frequency"),
    *("stop_ids", "stop_count", "bias_ids", "biases", "bias_count"),
    *("banned", "banned_count", "banned_width", "allowed", "allowed_words"),
)
FLOATS = ("uniform", "temperature", "top_p", "min_p", "repetition", "presence", "frequency")
TABLE_ROW = np.dtype([(name, np.float64 if name in FLOATS else np.int64) for name in FIELDS])
_CODES = "".join("d" if name in FLOATS else "q" for name in FIELDS)
_FIRST_SETTING = FIELDS.index("history")
_DRAW, _SETTINGS = struct.Struct(_CODES[:_FIRST_SETTING]), struct.Struct(_CODES[_FIRST_SETTING:])


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawSettings:
    """What stays the same throughout an answer. Tensors are contiguous, and int32 but `biases`."""

    history: Tensor  # the prompt, and then the answer as it grows
    prompt_length: int
    temperature: float = 0.0  # 0 takes the first of the largest logits
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0  # this penalty counts the prompt too
    presence: float = 0.0
    frequency: float = 0.0
    ngram_size: int = 0  # bans tokens that would repeat an n-gram of the history; 0 is off
    min_length: int = 0  # until the history is this long, `stop_ids` are banned
    stop_ids: Tensor | None = None
    bias_ids: Tensor | None = None  # all different
    biases: Tensor | None = None
    banned: Tensor | None = None  # [sequences, longest], padded on the left with -1
    allowed: Tensor | None = None  # a mask, like a grammar's

    @cached_property
    def fields(self) -> tuple[float, ...]:
        return (
            *(self.history.data_ptr(), self.prompt_length, self.min_length),
            *(self.top_k, self.ngram_size, self.temperature, self.top_p, self.min_p),
            *(self.repetition, self.presence, self.frequency),
            *_array(self.stop_ids),
            *(_array(self.bias_ids)[0], *_array(self.biases)),
            *_array(self.banned, dimensions=2),
            *_array(self.allowed),
        )

    @cached_property
    def packed(self) -> bytes:
        """Its part of a table's row."""
        return _SETTINGS.pack(*self.fields)


class Draw(NamedTuple):
    """One token to sample."""

    settings: DrawSettings
    logits_row: int
    length: int  # of the history before it
    uniform: float = 0.0  # in [0, 1)
    mask: int | None = None  # its grammar's row of the step's bitmask


def draw_table(draws: Sequence[Draw], bitmask: Tensor | None) -> np.ndarray:
    first_mask, _, words = _array(bitmask, dimensions=2)
    table = bytearray()
    for draw in draws:
        mask = (0, 0) if draw.mask is None else (first_mask + 4 * words * draw.mask, words)
        table += _DRAW.pack(draw.logits_row, draw.length, draw.uniform, *mask)
        table += draw.settings.packed
    return np.frombuffer(table, TABLE_ROW)


def _array(tensor: Tensor | None, dimensions: int = 1) -> tuple[int, ...]:
    """Its address and its sizes, or else zeros."""
    return (0,) * (1 + dimensions) if tensor is None else (tensor.data_ptr(), *tensor.shape)

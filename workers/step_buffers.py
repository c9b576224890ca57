"""A step's indices: int32 views of one buffer, so that one copy takes them to a device."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..engine.protocol import MAX_PLANS_IN_FLIGHT, Limits

POSITION_AXES = 3

Array = TypeVar("Array", Tensor, np.ndarray)


class Fields(NamedTuple, Generic[Array]):
    """Most are those of `PagedBatch`. One is empty if the model has no use for it."""

    query_starts: Array
    context_lengths: Array
    table_rows: Array
    state_lengths: Array
    draft_counts: Array
    slots: Array
    window_slots: Array
    lookahead: Array
    offsets: Array  # of the tokens, in the flattened table of all rows' tokens
    prompt_lengths: Array
    adapters: Array
    positions: Array  # [axes, tokens]


class TokenFields(NamedTuple):
    """The fields that each step reads outside its recording, cut to its number of tokens."""

    offsets: Tensor
    prompt_lengths: Tensor
    adapters: Tensor
    positions: Tensor


class StepBuffers:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._whole, self.on_device = _allocate(limits, device)
        self._cut: dict[int, TokenFields] = {}
        # The host fills one while the device may still be reading the other. A CPU has finished a
        # step before the next is filled, so it needs no copy.
        staging = [(self._whole, self.on_device)]
        if device.type != "cpu":
            cpu, pinned = torch.device("cpu"), device.type == "cuda"
            staging = [_allocate(limits, cpu, pinned) for _ in range(MAX_PLANS_IN_FLIGHT)]
        self._staging = deque(
            (whole, Fields(*(each.numpy() for each in fields))) for whole, fields in staging
        )

    def next_host(self) -> Fields[np.ndarray]:
        """The arrays to fill for a new step, before `upload`. They hold an older step's values."""
        self._staging.rotate()
        return self._staging[0][1]

    def upload(self) -> None:
        if (filled := self._staging[0][0]) is not self._whole:
            self._whole.copy_(filled, non_blocking=True)

    def for_tokens(self, count: int) -> TokenFields:
        if count not in self._cut:  # taking views is a large part of a small step's Python
            whole = (getattr(self.on_device, name) for name in TokenFields._fields)
            self._cut[count] = TokenFields(*(each[..., :count] for each in whole))
        return self._cut[count]


def _allocate(
    limits: Limits, device: torch.device, pinned: bool = False
) -> tuple[Tensor, Fields[Tensor]]:
    sequences, tokens = limits.step_sequences + 1, limits.step_tokens  # and one of padding
    sizes = [sequences + 1, sequences, sequences, *[sequences * limits.recurrent] * 2]
    sizes += [tokens, tokens * bool(limits.window), tokens * bool(limits.two_way_tokens)]
    sizes += [tokens, tokens, tokens, POSITION_AXES * tokens]
    whole = torch.zeros(sum(sizes), dtype=torch.int32, device=device, pin_memory=pinned)
    fields = Fields(*whole.split(sizes))
    return whole, fields._replace(positions=fields.positions.view(POSITION_AXES, -1))

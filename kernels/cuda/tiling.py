"""Tile shapes, and the GPU properties that they depend on. There is no autotuning."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch

# "scalar" is where Triton uses no tensor cores: on Turing, and for float32 on any GPU.
Arch = Literal["scalar", "ampere", "hopper"]

HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True, slots=True)
class GpuInfo:
    capability: int  # 80 for sm_80
    sm_count: int
    shared_bytes: int  # the most shared memory that one program may use

    @classmethod
    def of(cls, device: torch.device) -> Self:
        card = torch.cuda.get_device_properties(device)
        capability = 10 * card.major + card.minor
        return cls(capability, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def has_fp8(self) -> bool:
        """Whether it has FP8 tensor cores. Without them, Triton has no e4m3 type at all."""
        return self.capability >= 89

    def arch(self, dtype: torch.dtype) -> Arch:
        """Scalar tiles fit in 64 KiB of shared memory, and Ampere's in a consumer card's 99."""
        if self.capability < 80 or dtype == torch.float32:
            return "scalar"
        return "hopper" if self.shared_bytes >= HOPPER_SHARED_BYTES else "ampere"


class Tiles(NamedTuple):
    """One program's tile of the output. In attention, rows are queries and columns are keys."""

    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


# triton.cdiv and triton.next_power_of_2 cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()

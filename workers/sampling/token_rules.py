"""A request's rules for particular tokens, on the device: logit_bias, allowed ids and bad words."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...engine.protocol import TokenRules
from ..hardware.transfer import upload


class DeviceRules(NamedTuple):
    """See DrawSettings."""

    bias_ids: Tensor | None = None
    biases: Tensor | None = None
    banned: Tensor | None = None
    allowed: Tensor | None = None

    @classmethod
    def of(cls, rules: TokenRules, device: torch.device) -> Self:
        def put(values: np.ndarray, dtype: torch.dtype = torch.int32) -> Tensor | None:
            return upload(values, device, dtype) if len(values) else None

        bits = np.zeros((rules.allowed_ids.max(initial=-1) // 32 + 1) * 32, bool)
        bits[rules.allowed_ids] = True
        allowed = np.packbits(bits, bitorder="little").view(np.int32)
        biases = put(rules.biases, torch.float32)
        return cls(put(rules.bias_ids), biases, put(rules.banned), put(allowed))

"""Asynchronous copies between host and device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.upload import upload

__all__ = ["Download", "upload"]


class Download:
    """An asynchronous copy to the host, which runs after the work already queued on the device."""

    def __init__(self, device: torch.device, *tensors: Tensor) -> None:
        on_gpu = device.type == "cuda"
        self._tensors = [t.to("cpu", non_blocking=True) for t in tensors] if on_gpu else tensors
        self._event = torch.cuda.current_stream().record_event() if on_gpu else None

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def tensors(self) -> Sequence[Tensor]:
        if self._event:
            self._event.synchronize()
        return self._tensors

    def lists(self) -> list[Any]:
        return [tensor.tolist() for tensor in self.tensors()]

"""Writes a few values into a table on the device."""

from collections.abc import Sequence

from torch import Tensor

from .hardware.transfer import upload


def scatter(table: Tensor, offsets: Sequence[int], values: Sequence[int] | Tensor) -> None:
    """Sets these elements of the flattened table, without waiting for the device."""
    if table.is_cpu:  # for so few, NumPy takes a fraction of PyTorch's time
        table.numpy().put(offsets, values.numpy() if isinstance(values, Tensor) else values)
        return
    if not isinstance(values, Tensor):
        values = upload(values, table.device, table.dtype)
    table.view(-1).index_copy_(0, upload(offsets, table.device), values.to(table.dtype))

"""A model's sequence of transformer layers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Layer = TypeVar("Layer")


class Stack(Generic[Layer]):
    """Iterating reports progress after each layer, so that a slow step is not taken for a stall.

    On a GPU the report is held back until the layer has run: see GpuProgress.
    """

    def __init__(self, layers: Iterable[Layer], report_progress: Callable[[], None]) -> None:
        self._layers = list(layers)
        self._report_progress = report_progress

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        for layer in self._layers:
            yield layer
            self._report_progress()

"""Collects a model's layers as they are packed, and hands them out again in place of packing."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..ops import LinearSpec
from .packing import PackedLayer, Packer


class KeptLayer(NamedTuple):
    label: str  # what was asked for, apart from the values
    packed: PackedLayer


class LayersDifferError(Exception):
    """The model asks for other layers than those that were kept."""


class ReusingPacker(Packer):
    _kept: list[KeptLayer] | None = None
    _supply: Iterator[KeptLayer] | None = None

    @contextmanager
    def keeping(self) -> Generator[list[KeptLayer]]:
        self._kept = []
        try:
            yield self._kept
        finally:
            self._kept = None

    @contextmanager
    def reusing(self, layers: Sequence[KeptLayer]) -> Generator[None]:
        """The block must ask for just these, in order. The values that it gives are not read."""
        self._supply = iter(layers)
        try:
            yield
            if unused := next(self._supply, None):
                raise LayersDifferError(f"nothing asked for {unused.label}")
        finally:
            self._supply = None

    def pack(self, spec: LinearSpec) -> PackedLayer:
        rows, inputs = spec.weight.shape
        label = f"{spec.role} {rows}x{inputs} {spec.activation} {spec.gated} {spec.bias is None}"
        if self._supply:
            kept = next(self._supply, None)
            if kept is None or kept.label != label:
                raise LayersDifferError(f"it lacks {label}")
            return kept.packed
        packed = super().pack(spec)
        if self._kept is not None:
            self._kept.append(KeptLayer(label, packed))
        return packed

"""Random inputs for the ops, laid out as a model's are."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ..formats import BLOCK_SIZE
from ..ops import Norm, Ops, PagedBatch, Prefill
from ..quantized import Fp8Weight, QuantizedWeight

SINK_KEY, SINK_SCORE = 8, 10  # the other scores have a deviation of 2


@dataclass(frozen=True, slots=True)
class Scheme:
    """The properties of a quantized matrix that decide which kernel runs it."""

    bits: Literal[4, 8]
    group: int
    zeros: bool = False
    order: bool = False
    int8_activations: bool = False
    fp8: bool = False
    fp8_activations: bool = False
    offset: int = 0  # see Fp8Weight

    @classmethod
    def of(cls, weight: QuantizedWeight) -> Self:
        if isinstance(weight, Fp8Weight):
            a8 = weight.fp8_activations
            return cls(8, weight.group, fp8=True, fp8_activations=a8, offset=weight.offset)
        zeros, order = weight.zeros is not None, weight.order is not None
        return cls(weight.bits, weight.group, zeros, order, weight.int8_activations)


class RandomInputs:
    """Seeded, so that two instances given the same calls return the same tensors."""

    def __init__(self, ops: Ops[Any, Any]) -> None:
        self._ops = ops
        generator = torch.Generator(ops.device if ops.device.type == "cuda" else "cpu")
        self._source: dict[str, Any] = {"generator": generator.manual_seed(0), "device": ops.device}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._ops.dtype, **self._source)

    def norm(self, kind: Literal["rms", "layer"], width: int) -> Norm:
        bias = self.normal(width) / 4 if kind == "layer" else None
        return Norm(kind, 1 + self.normal(width) / 4, bias, 1e-5)

    def angles(self, tokens: int, dim: int) -> tuple[Tensor, Tensor]:
        angles = 7 * torch.rand(tokens, dim // 2, **self._source)
        return angles.cos(), angles.sin()

    def heads(self, tokens: int, heads: int, kv_heads: int, dim: int) -> tuple[Tensor, ...]:
        """q, k and v, as views of one projection."""
        counts = [heads, kv_heads, kv_heads]
        return self.normal(tokens, sum(counts), dim).split_with_sizes(counts, dim=1)

    def add_sink(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> None:
        """Gives these tokens nearly all the attention, through one outlier channel, as models do.

        A sink's value is almost nothing, so the output rests on the small weights of the rest.
        """
        q[..., -1], k[..., -1] = SINK_SCORE * q.shape[-1] ** 0.5 / SINK_KEY, 0
        k[..., -1].index_fill_(0, sinks.long(), SINK_KEY)
        v *= 2**-4
        v[sinks] *= 2**-10

    def matrix(self, outputs: int, inputs: int, scheme: Scheme | None) -> Tensor | QuantizedWeight:
        """Scaled so that its outputs have magnitudes near 1."""
        if scheme is None:
            return self.normal(outputs, inputs).mul_(inputs**-0.5)
        if scheme.fp8:
            blocks = -(-(scheme.offset + inputs) // scheme.group)
            return Fp8Weight(
                codes=self.normal(outputs, inputs).mul_(64).to(torch.float8_e4m3fn),
                scales=(0.5 + torch.rand(outputs, blocks, **self._source)) / (64 * inputs**0.5),
                offset=scheme.offset,
                fp8_activations=scheme.fp8_activations,
            )
        middle, groups = 1 << (scheme.bits - 1), (outputs, inputs // scheme.group)
        source: dict[str, Any] = self._source | {"dtype": torch.int8}
        codes = torch.randint(-middle, middle, (outputs, inputs), **source)
        scales = (1 + torch.rand(groups, **self._source)) / (middle * inputs**0.5)
        zeros = torch.randint(-middle, min(middle + 1, 128), groups, **source)
        order = torch.randperm(inputs, **self._source)
        return QuantizedWeight(
            scheme.bits,
            codes,
            scales,
            zeros if scheme.zeros else None,
            order if scheme.order else None,
            scheme.int8_activations,
        )

    def bounds(self, lengths: list[int]) -> Tensor:
        return self.indices([0, *accumulate(lengths)])

    def block_tables(self, sequences: int, longest: int) -> Tensor:
        """Assigns sequences * ceil(longest / BLOCK_SIZE) blocks, shuffled."""
        count = sequences * -(-longest // BLOCK_SIZE)
        return torch.randperm(count, dtype=torch.int32, **self._source).view(sequences, -1)

    def batch(self, tables: Tensor, chunks: list[range], with_prefills: bool = False) -> PagedBatch:
        """A step that computes these positions. Sequences use the table rows in reverse."""
        rows = range(len(chunks))[::-1]
        owners = self.indices([row for row, chunk in zip(rows, chunks, strict=True) for _ in chunk])
        positions = self.indices([position for chunk in chunks for position in chunk])
        stops = accumulate(map(len, chunks))
        prefills = [
            Prefill(slice(stop - len(chunk), stop), chunk.stop, row)
            for chunk, stop, row in zip(chunks, stops, rows, strict=True)
            if with_prefills and len(chunk) > 1
        ]
        return PagedBatch(
            query_starts=self.bounds([len(chunk) for chunk in chunks]),
            context_lengths=self.indices([chunk.stop for chunk in chunks]),
            table_rows=self.indices([*rows]),
            block_tables=tables,
            slots=tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
            prefills=prefills,
        )

    def indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

"""The op interface on the C kernels."""

from collections.abc import Callable
from ctypes import Structure
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..formats import BLOCK_SIZE, Numerics
from ..ops import LinearSpec, Norm, Ops, PagedBatch
from . import checks, native
from .memory import LINE_BYTES, Buffers, Bytes, map_pages
from .native import Isa, Machine, Precision, Program
from .packing import PackedLayer, Packer

# Smaller outputs come from malloc, which keeps them warm by itself.
LEAST_POOLED_FLOATS = 1 << 16


@dataclass(frozen=True, slots=True)
class PagedCache:
    layout: native.Cache
    memory: Bytes


@dataclass(slots=True)
class _Tape:
    steps: list[Structure] = field(default_factory=list)
    operands: dict[int, object] = field(default_factory=dict)  # what the steps point to, by id


@dataclass(frozen=True, slots=True)
class _Replay:
    machine: Machine
    program: Program
    result: Tensor
    keep_alive: object

    def __call__(self) -> Tensor:
        self.machine.run(self.program)
        return self.result


class CpuOps(Ops[PackedLayer, PagedCache]):
    """Activations are always float32. Not thread-safe."""

    def __init__(self, numerics: Numerics, threads: int, isa: Isa | None = None) -> None:
        isa = isa or native.supported_isas()[0]
        super().__init__(f"C for {isa}", torch.device("cpu"), numerics)
        self._machine = Machine(isa, threads)
        self._packer = Packer(self._machine, numerics)
        self._outputs = Buffers(most_per_size=4)
        self._arena = Buffers(most_per_size=None)  # shared by all recordings
        self._tape: _Tape | None = None

    def pack_linear(self, spec: LinearSpec) -> PackedLayer:
        return self._packer.pack(spec)

    def linear(
        self,
        x: Tensor,
        layer: PackedLayer,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        layout = layer.layout
        source = checks.floats("x", x, None, layout.inputs)
        rows = x.shape[0]
        y = self._empty(rows, layout.outputs) if residual is None else residual
        target = checks.floats("residual", y, rows, layout.outputs)
        checks.writable("residual", y)
        args = native.LinearArgs(
            layout,
            checks.norm(norm, layout.inputs),
            source,
            target,
            rows=rows,
            x_stride=x.stride(0),
            y_stride=y.stride(0),
            add_to_y=residual is not None,
        )
        self._call(args, x, y, layer, norm)
        return y

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        heads = x[:, None] if x.ndim == 2 else x
        source = checks.heads("x", heads, None, None, None)
        y = self._empty(*x.shape)
        settings = checks.norm(norm, x.shape[-1])
        self._call(native.NormalizeArgs(settings, source, y.data_ptr(), *heads.shape), x, norm)
        return y

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._call(checks.rotation(x, cos, sin), x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        queries = checks.heads("q", q, None, None, None)
        tokens, heads, dim = q.shape
        keys, values = checks.heads("k", k, tokens, None, dim), checks.heads("v", v, *k.shape)
        checks.head_shape(heads, k.shape[1], dim)
        if not bounds.numel():
            raise ValueError("bounds must hold at least the start of the first run.")
        y = self._empty(tokens, heads * dim)
        args = native.AttentionArgs(
            queries,
            keys,
            values,
            y=y.data_ptr(),
            bounds=checks.indices("bounds", bounds, None),
            precision=Precision.I16 if self.numerics.int16_vision_attention else Precision.F32,
            runs=len(bounds) - 1,
            tokens=tokens,
            heads=heads,
            kv_heads=k.shape[1],
            dim=dim,
        )
        self._call(args, q, k, v, bounds)
        return y

    def allocate_cache(self, blocks: int, block_size: int, kv_heads: int, dim: int) -> PagedCache:
        checks.head_shape(kv_heads, kv_heads, dim)
        if block_size != BLOCK_SIZE or blocks < 0:
            raise ValueError(f"A cache is made of blocks of {BLOCK_SIZE} tokens.")
        size = blocks * kv_heads * 2 * block_size * self.numerics.kv_head_bytes(dim)
        memory = map_pages(size + LINE_BYTES, huge=False)
        kind = native.CACHE_TYPES[self.kv_dtype]
        return PagedCache(native.Cache(memory.ctypes.data, kind, blocks, kv_heads, dim), memory)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: PagedCache,
        slots: Tensor,
    ) -> None:
        rotation, layout = checks.rotation(q, cos, sin), cache.layout
        checks.floats("q", q, None, None, layout.dim)
        shape = (rotation.tokens, layout.heads, layout.dim)
        args = native.StoreArgs(
            rotation,
            checks.heads("k", k, *shape),
            checks.heads("v", v, *shape),
            layout,
            checks.indices("slots", slots, rotation.tokens),
        )
        self._call(args, q, k, v, cos, sin, cache, slots)

    def paged_attention(self, q: Tensor, cache: PagedCache, batch: PagedBatch) -> Tensor:
        queries = checks.heads("q", q, None, None, cache.layout.dim)
        tokens, heads, dim = q.shape
        checks.head_shape(heads, cache.layout.heads, dim)
        sequences, tables = batch.context_lengths.numel(), batch.block_tables
        y = self._empty(tokens, heads * dim)
        args = native.PagedArgs(
            queries,
            cache.layout,
            y=y.data_ptr(),
            query_starts=checks.indices("query_starts", batch.query_starts, sequences + 1),
            context_lengths=checks.indices("context_lengths", batch.context_lengths, sequences),
            table_rows=checks.indices("table_rows", batch.table_rows, sequences),
            tables=checks.indices("block_tables", tables, None, None),
            sequences=sequences,
            tokens=tokens,
            heads=heads,
            table_height=tables.shape[0],
            table_width=tables.shape[1],
            table_stride=tables.stride(0),
        )
        self._call(args, q, cache, batch)
        return y

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Notes the calls that `forward` makes, and runs none of them."""
        if self._tape is not None:
            raise RuntimeError("Recordings cannot be nested.")
        self._arena.release_all()
        self._tape = tape = _Tape()
        try:
            result = forward()
        finally:
            self._tape = None
        return _Replay(self._machine, Program(tape.steps), result, (tape.operands, self._arena))

    def _empty(self, *shape: int) -> Tensor:
        if self._tape is not None:
            return self._arena.empty(*shape)
        if shape[0] * shape[-1] >= LEAST_POOLED_FLOATS:
            return self._outputs.empty(*shape)
        return torch.empty(shape, dtype=torch.float32)

    def _call(self, args: Structure, *operands: object) -> None:
        if self._tape is None:
            self._machine.run(Program([args]))
            return
        self._tape.steps.append(args)
        for operand in operands:
            # Holding an intermediate would keep later steps from using its memory.
            if not (isinstance(operand, Tensor) and self._arena.holds(operand)):
                self._tape.operands[id(operand)] = operand

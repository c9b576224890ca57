"""The op interface on the C kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..delta_net import DeltaLayer, DeltaState
from ..formats import Gate, Numerics
from ..lora import LoraSpec
from ..ops import CAUSAL, ExpertsSpec, LinearSpec, Mask, Norm, Ops, PagedBatch
from ..sampling import Draw, draw_table
from . import native, operands
from .allocators import LINE_BYTES, BufferPool, Bytes, map_pages
from .lora import PackedLora, pack_lora
from .native import Call, CData, Isa, Launcher, Program, api, call, pointer
from .packing import PackedExperts, PackedLayer
from .recording import Recording, RefuseHostReads, RefuseTorchOps, Replay
from .reuse import ReusingPacker

# Smaller outputs come from malloc, which reuses their memory by itself.
MIN_POOLED_FLOATS = 1 << 16


@dataclass(frozen=True, slots=True)
class PagedCache:
    layout: CData  # api.h's Cache
    memory: Bytes


class CpuOps(Ops[PackedLayer, PagedCache]):
    """Activations are always float32. Not thread-safe."""

    def __init__(self, numerics: Numerics, threads: int, isa: Isa | None = None) -> None:
        isa = isa or native.supported_isas()[0]
        super().__init__(f"C for {isa}", torch.device("cpu"), numerics)
        self._launcher = Launcher(isa, threads)
        self._packer = ReusingPacker(self._launcher, numerics)
        self._outputs = BufferPool(max_per_size=4)
        self._arena = BufferPool(max_per_size=None)  # shared by all recordings
        self._recording: Recording | None = None

    @property
    def packer(self) -> ReusingPacker:
        return self._packer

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
        source = operands.floats("x", x, None, layout.inputs)
        rows = x.shape[0]
        y = self._empty(rows, layout.outputs) if residual is None else residual
        target = operands.floats("residual", y, rows, layout.outputs)
        operands.require_writable("residual", y)
        kernel = call(
            api.LINEAR,
            layer=layout,
            norm=operands.norm(norm, layout.inputs),
            x=source,
            y=target,
            rows=rows,
            x_stride=x.stride(0),
            y_stride=y.stride(0),
            add_to_y=residual is not None,
        )
        self._launch(kernel, x, y, layer, norm)
        return y

    def weight_rows(self, ids: Tensor, layer: PackedLayer) -> Tensor:
        layout, ids = layer.layout, ids.int()
        if layout.format in (api.CODES_8, api.CODES_4) or layout.gated:
            raise ValueError("Only a layer that was packed from floats, ungated, gives its rows.")
        y = self._empty(len(ids), layout.inputs)
        source, target = operands.indices("ids", ids, None), pointer(y.data_ptr())
        kernel = call(api.WEIGHT_ROWS, layer=layout, ids=source, y=target, count=len(ids))
        self._launch(kernel, ids, layer)
        return y

    def pack_lora(self, spec: LoraSpec) -> PackedLora:
        return pack_lora(spec, self.numerics)

    def lora(
        self, x: Tensor, layer: PackedLora, slots: Tensor, y: Tensor, norm: Norm | None = None
    ) -> Tensor:
        layout, tokens = layer.layout, len(x)
        operands.require_writable("y", y)
        kernel = call(
            api.LORA,
            layer=layout,
            norm=operands.norm(norm, layout.inputs),
            x=operands.floats("x", x, tokens, layout.inputs),
            y=operands.floats("y", y, tokens, layout.outputs),
            slots=operands.indices("slots", slots[:, None], tokens, 1),
            tokens=tokens,
            x_stride=x.stride(0),
            y_stride=y.stride(0),
            slot_stride=slots.stride(0),
        )
        self._launch(kernel, x, y, slots, layer, norm)
        return y[:, : layout.outputs // 2] if layout.gated else y

    def pack_experts(self, spec: ExpertsSpec) -> PackedExperts:
        return self._packer.pack_experts(spec)

    def experts(
        self, x: Tensor, layer: PackedExperts, scores: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        tokens, width, count = len(x), layer.down[0].outputs, len(layer.down)
        y = self._empty(tokens, width) if residual is None else residual
        operands.require_writable("residual", y)
        kernel = call(
            api.EXPERTS,
            gate_up=layer.gate_up,
            down=layer.down,
            x=operands.floats("x", x, tokens, width),
            scores=operands.floats("scores", scores, tokens, count),
            y=operands.floats("residual", y, tokens, width),
            count=count,
            top_k=layer.top_k,
            tokens=tokens,
            x_stride=x.stride(0),
            score_stride=scores.stride(0),
            y_stride=y.stride(0),
            add_to_y=residual is not None,
        )
        self._launch(kernel, x, scores, y, layer)
        return y

    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> None:
        operands.require_writable("x", x)
        tokens, width = x.shape
        gate_width = 1 if gates.shape[-1] == 1 else width
        kernel = call(
            api.GATE,
            x=operands.floats("x", x, tokens, width),
            gates=operands.floats("gates", gates, tokens, gate_width),
            kind=getattr(api, f"{kind.upper()}_GATE"),
            tokens=tokens,
            width=width,
            gate_width=gate_width,
            x_stride=x.stride(0),
            gate_stride=gates.stride(0),
        )
        self._launch(kernel, x, gates)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        by_head = x[:, None] if x.ndim == 2 else x
        source = operands.heads("x", by_head, None, None, None)
        tokens, heads, width = by_head.shape
        y = self._empty(*x.shape) if residual is None else residual
        if not y.is_contiguous():
            raise ValueError("A norm's residual must be contiguous.")
        kernel = call(
            api.NORMALIZE,
            norm=operands.norm(norm, width),
            x=source,
            y=operands.floats("residual", y, *x.shape),
            tokens=tokens,
            heads=heads,
            width=width,
            add_to_y=residual is not None,
        )
        self._launch(kernel, x, y, norm)
        return y

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._launch(call(api.ROPE, **operands.rope(x, cos, sin)), x, cos, sin)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
        queries = operands.heads("q", q, None, None, None)
        (rows, heads, dim), tokens = q.shape, len(k) if len(bounds) == 2 else len(q)
        keys, values = operands.heads("k", k, tokens, None, dim), operands.heads("v", v, *k.shape)
        operands.require_head_shape(heads, k.shape[1], dim)
        if not bounds.numel():
            raise ValueError("bounds must hold at least the start of the first run.")
        y = self._empty(rows, heads * dim)
        kernel = call(
            api.ATTENTION,
            q=queries,
            k=keys,
            v=values,
            y=pointer(y.data_ptr()),
            bounds=operands.indices("bounds", bounds, None),
            precision=api.I16 if self.numerics.int16_vision_attention else api.F32,
            runs=len(bounds) - 1,
            queries=rows,
            tokens=tokens,
            heads=heads,
            kv_heads=k.shape[1],
            dim=dim,
        )
        self._launch(kernel, q, k, v, bounds)
        return y

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, dim: int, allow_int8: bool = True
    ) -> PagedCache:
        operands.require_head_shape(kv_heads, kv_heads, dim)
        if block_size != api.BLOCK_SIZE or blocks < 0:
            raise ValueError(f"A cache is made of blocks of {api.BLOCK_SIZE} tokens.")
        numerics = self.numerics.for_cache(allow_int8)
        size = blocks * kv_heads * 2 * block_size * numerics.kv_head_bytes(dim)
        memory = map_pages(size + LINE_BYTES, huge=False)  # vector loads may read past the end
        layout = native.struct(
            "Cache",
            data=pointer(memory.ctypes.data),
            type=native.DATA_TYPES[getattr(torch, numerics.kv_dtype)],
            blocks=blocks,
            heads=kv_heads,
            dim=dim,
        )
        return PagedCache(layout, memory)

    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: PagedCache,
        slots: Tensor,
        mask: Mask = CAUSAL,
    ) -> None:
        rope, layout = operands.rope(q, cos, sin), cache.layout
        operands.floats("q", q, None, None, layout.dim)
        shape = (q.shape[0], layout.heads, layout.dim)
        kernel = call(
            api.ROPE_AND_CACHE,
            q=rope,
            k=operands.heads("k", k, *shape),
            v=operands.heads("v", v, *shape),
            cache=layout,
            slots=operands.indices("slots", slots, shape[0]),
        )
        self._launch(kernel, q, k, v, cos, sin, cache, slots)

    def paged_attention(
        self, q: Tensor, cache: PagedCache, batch: PagedBatch, mask: Mask = CAUSAL
    ) -> Tensor:
        queries = operands.heads("q", q, None, None, cache.layout.dim)
        tokens, heads, dim = q.shape
        operands.require_head_shape(heads, cache.layout.heads, dim)
        sequences, tables = batch.context_lengths.numel(), batch.block_tables
        ahead = batch.lookahead if mask.two_way else None
        y = self._empty(tokens, heads * dim)
        kernel = call(
            api.PAGED_ATTENTION,
            q=queries,
            cache=cache.layout,
            y=pointer(y.data_ptr()),
            query_starts=operands.indices("query_starts", batch.query_starts, sequences + 1),
            context_lengths=operands.indices("context_lengths", batch.context_lengths, sequences),
            table_rows=operands.indices("table_rows", batch.table_rows, sequences),
            tables=operands.indices("block_tables", tables, None, None),
            sequences=sequences,
            tokens=tokens,
            heads=heads,
            table_height=tables.shape[0],
            table_width=tables.shape[1],
            table_stride=tables.stride(0),
            lookahead=pointer(0) if ahead is None else operands.indices("lookahead", ahead, tokens),
            window=mask.window,
            soft_cap=mask.soft_cap,
        )
        self._launch(kernel, q, cache, batch)
        return y

    def delta_net(
        self, x: Tensor, gates: Tensor, layer: DeltaLayer, state: DeltaState, batch: PagedBatch
    ) -> Tensor:
        arguments = operands.delta_net(x, gates, layer, state, batch)
        y = self._empty(len(x), len(layer.rates) * layer.value_dim)
        kernel = call(api.DELTA_NET, y=pointer(y.data_ptr()), **arguments)
        self._launch(kernel, x, gates, layer, state, batch)
        return y.view(len(x), -1, layer.value_dim)

    def sample(self, logits: Tensor, draws: Sequence[Draw], bitmask: Tensor | None) -> Tensor:
        operands.require_writable("logits", logits)
        table, tokens = draw_table(draws, bitmask), torch.empty(len(draws), dtype=torch.int64)
        kernel = call(
            api.SAMPLE,
            logits=operands.floats("logits", logits, None, None),
            draws=pointer(table.ctypes.data),
            tokens=pointer(tokens.data_ptr()),
            count=len(draws),
            rows=logits.shape[0],
            vocabulary=logits.shape[1],
            stride=logits.stride(0),
        )
        self._launch(kernel, logits, table, draws, bitmask)
        return tokens

    def record(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Notes the kernel calls that `forward` makes, and runs none of them.

        Raises RuntimeError if `forward` computes with PyTorch, which a replay could not repeat.
        """
        if self._recording is not None:
            raise RuntimeError("Recordings cannot be nested.")
        if torch.is_inference_mode_enabled():  # where a reshape that copies passes for a view
            raise RuntimeError("A recording cannot be checked in inference mode. Use no_grad.")
        self._arena.release_all()
        self._recording = recording = Recording()
        try:
            with RefuseTorchOps(), RefuseHostReads():
                result = forward()
        finally:
            self._recording = None
        keep_alive = recording.operands, self._arena
        return Replay(self._launcher, Program(recording.calls), result, keep_alive)

    def _empty(self, *shape: int) -> Tensor:
        if self._recording is not None:
            return self._arena.empty(*shape)
        if shape[0] * shape[-1] >= MIN_POOLED_FLOATS:
            return self._outputs.empty(*shape)
        return torch.empty(shape, dtype=torch.float32)

    def _launch(self, kernel: Call, *pointed_to: object) -> None:
        """Runs a call, or records it along with the objects whose memory it uses."""
        if self._recording is None:
            self._launcher.run(Program([kernel]))
            return
        self._recording.calls.append(kernel)
        for operand in pointed_to:
            # Holding an intermediate would keep later calls from reusing its memory.
            if not (isinstance(operand, Tensor) and self._arena.holds(operand)):
                self._recording.operands[id(operand)] = operand

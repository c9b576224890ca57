"""Unpacks the tensors of a quantized layer, in each format that checkpoints use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.errors import StartupError
from ...engine.specs.quantization import QuantizationSpec
from .weights import Weights

# A word is an int32 of packed codes. AWQ's nibbles, from the lowest, hold these of its 8 outputs.
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
CHUNK_WORDS = 1 << 17  # unpacked at a time, so that they stay in the CPU cache


class Unpacked(NamedTuple):
    """Some rows of a layer, with signed codes and zero points."""

    codes: Tensor  # int8 [rows, columns]
    scales: Tensor  # [rows, all the groups]
    zeros: Tensor | None  # int8 [rows, all the groups]
    groups: Tensor | None  # g_idx: the group of every input, if the checkpoint has it


def is_quantized(layer: Weights) -> bool:
    return any(name in layer for name in ("qweight", "weight_scale", "weight_scale_inv"))


def read_awq(
    layer: Weights, spec: QuantizationSpec, shape: tuple[int, int], rows: range, columns: range
) -> Unpacked:
    outputs, inputs = shape
    groups, words = _count_groups(spec, inputs), _count_words(outputs, 4)
    codes = layer.read("qweight", inputs, words, dtype=torch.int32)[_slice(columns)]
    zeros = layer.read("qzeros", groups, words, dtype=torch.int32)
    return Unpacked(
        _unpack_outputs(codes, 4, rows, AWQ_ORDER),
        layer.read("scales", groups, outputs).T[_slice(rows)],
        _unpack_outputs(zeros, 4, rows, AWQ_ORDER),
        groups=None,
    )


def read_gptq(
    layer: Weights, spec: QuantizationSpec, shape: tuple[int, int], rows: range, columns: range
) -> Unpacked:
    (outputs, inputs), bits = shape, spec.bits
    groups = _count_groups(spec, inputs)
    codes = layer.read("qweight", _count_words(inputs, bits), outputs, dtype=torch.int32)
    words = layer.read("qzeros", groups, _count_words(outputs, bits), dtype=torch.int32)
    zeros = _unpack_outputs(words, bits, rows)
    if zeros.max().item() + spec.zero_offset > 127:
        raise StartupError(
            f"{layer.describe('qzeros')} holds a zero point beyond 8 bits. If the checkpoint is "
            'in GPTQ\'s second format, set "checkpoint_format": "gptq_v2" in its settings.'
        )
    has_index = spec.act_order or "g_idx" in layer
    return Unpacked(
        _unpack_inputs(codes.T[_slice(rows)], bits, columns),
        layer.read("scales", groups, outputs).T[_slice(rows)],
        zeros + spec.zero_offset,
        layer.read("g_idx", inputs, dtype=torch.int32) if has_index else None,
    )


def read_compressed_tensors(
    layer: Weights, spec: QuantizationSpec, shape: tuple[int, int], rows: range, columns: range
) -> Unpacked:
    (outputs, inputs), bits = shape, spec.bits
    groups = _count_groups(spec, inputs)

    def per_group(name: str, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, groups], whether it is stored for each group or once for the whole layer."""
        stored = layer.shape_of(name)
        if stored is None or groups > 1 or stored not in ((), (1,)):
            stored = (outputs, groups)
        values = layer.read(name, *stored, dtype=dtype)
        return values.expand(outputs, groups)[_slice(rows)]

    if packed := bits == 4 or "weight_packed" in layer:
        words = layer.read("weight_packed", outputs, _count_words(inputs, bits), dtype=torch.int32)
        codes = _unpack_inputs(words[_slice(rows)], bits, columns)
        layer.skip("weight_shape")
    else:
        codes = layer.read("weight", *shape, dtype=torch.int8)[_slice(rows), _slice(columns)]

    zeros, zeros_shape = None, (_count_words(outputs, bits), groups)
    if packed and layer.shape_of("weight_zero_point") == zeros_shape:
        words = layer.read("weight_zero_point", *zeros_shape, dtype=torch.int32)
        zeros = _unpack_outputs(words.T, bits, rows)
    elif not spec.symmetric or "weight_zero_point" in layer:
        zeros = per_group("weight_zero_point", torch.int8)
    has_index = spec.act_order or "weight_g_idx" in layer
    index = layer.read("weight_g_idx", inputs, dtype=torch.int32) if has_index else None
    return Unpacked(codes, per_group("weight_scale"), zeros, index)


READERS: dict[str, Callable[..., Unpacked]] = {
    "awq": read_awq,
    "gptq": read_gptq,
    "compressed-tensors": read_compressed_tensors,
}


def _unpack_inputs(words: Tensor, bits: int, columns: range) -> Tensor:
    """From [outputs, words of inputs] to [outputs, columns]."""
    span, within = _words_holding(columns, bits)
    words = words[:, span]
    fields = (words if words.stride(1) == 1 else _transposed(words.T)).view(torch.uint8)
    codes = fields.to(
        torch.int16 if bits == 4 else torch.int8, memory_format=torch.contiguous_format
    )
    for part in codes.split(max(CHUNK_WORDS // words.shape[1], 1)):
        if bits == 4:  # a byte for each nibble
            part.bitwise_or_(part << 4).bitwise_and_(0x0F0F)
        _make_signed(part.view(torch.int8), bits)
    return codes.view(torch.int8)[:, within]


def _unpack_outputs(words: Tensor, bits: int, rows: range, order: Sequence[int] = ()) -> Tensor:
    """From [inputs, words of outputs] to [rows, inputs]. Transposes before unpacking."""
    span, within = _words_holding(rows, bits)
    words, per_word = _transposed(words[:, span]), 32 // bits
    codes = words.new_empty((len(words), per_word, words.shape[1]), dtype=torch.int8)
    step = max(CHUNK_WORDS // words.shape[1], 1)
    for source, target in zip(words.split(step), codes.split(step), strict=True):
        for field, output in enumerate(order or range(per_word)):
            target[:, output] = source >> bits * field  # the cast to int8 keeps the low byte
        _make_signed(target.bitwise_and_(15) if bits == 4 else target, bits)
    return codes.flatten(0, 1)[within]


def _transposed(words: Tensor) -> Tensor:
    """A contiguous transpose, made in strips: PyTorch's own misses the cache on every element."""
    result = words.new_empty(words.shape[::-1])
    for source, target in zip(words.split(64), result.split(64, dim=1), strict=True):
        target.copy_(source.T)
    return result


def _make_signed(codes: Tensor, bits: int) -> None:
    codes.add_(-(1 << bits - 1))


def _words_holding(fields: range, bits: int) -> tuple[slice, slice]:
    """The words that hold these fields, and the fields' indices once those are unpacked."""
    first, skipped = divmod(fields.start, 32 // bits)
    return slice(first, _count_words(fields.stop, bits)), slice(skipped, skipped + len(fields))


def _count_words(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _count_groups(spec: QuantizationSpec, inputs: int) -> int:
    return -(-inputs // (spec.group_size or inputs))


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)

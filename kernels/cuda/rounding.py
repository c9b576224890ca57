"""Conversions between floats and 4-bit or 8-bit codes, for use inside kernels.

The GPU's conversion instructions are slower than its memory. So an integer is put in, or read from,
the low mantissa bits of a magic number whose last bit is worth 1: 1024 in float16, 128 in bfloat16,
2**23 in float32.
"""

import torch

from ..quantized import FP8_MAX
from .untyped_triton import tl, triton

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FP8_LIMIT = tl.constexpr(FP8_MAX)


@triton.jit
def quantize_rows(x: tl.tensor, amax: tl.tensor) -> tl.tuple:
    """The int8 codes of float32 rows, and their scales, given each one's largest magnitude."""
    scales = amax / 127
    scaled = x / tl.maximum(scales, 1e-30)[:, None]
    codes = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # rounds to even
    return codes, scales


@triton.jit
def quantize_rows_to_fp8(x: tl.tensor) -> tl.tuple:
    """The e4m3 codes of float32 rows, and their scales."""
    scales = row_amax(x) / FP8_LIMIT
    x *= (1 / tl.maximum(scales, 1e-30))[:, None]
    if INTERPRETED:  # whose conversion is right only if it has nothing to round
        binade = tl.maximum(tl.abs(x), 2**-6).to(tl.int32, bitcast=True) & 0x7F800000
        magic = binade.to(tl.float32, bitcast=True) * (1.5 * 2**20)
        x = x + magic - magic
    return x.to(tl.float8e4nv), scales


@triton.jit
def row_amax(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, or NaN if it is not finite. A maximum alone would hide NaN."""
    return tl.max(tl.abs(x), 1) + tl.sum(x * 0, 1)


@triton.jit
def subtract_zero_point(
    words: tl.tensor, zero: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """code - zero, exactly and in zero's dtype, for the unsigned code at SHIFT in int16 words."""
    MASK: tl.constexpr = (1 << BITS) - 1
    if zero.dtype == tl.float16:
        values = _into_magic_number(words, SHIFT, MASK, 0x6400, tl.float16) - (zero + 1024)
    elif zero.dtype == tl.float32:
        wide = ((words.to(tl.int32) >> SHIFT) & MASK) | 0x4B000000
        values = wide.to(tl.float32, bitcast=True) - (zero + 8388608.0)
    elif BITS == 4:
        values = _into_magic_number(words, SHIFT, 15, 0x4300, tl.bfloat16) - (zero + 128)
    else:  # bfloat16 has no room for a byte, so its top half goes in 2048, whose last bit is 16
        high = _into_magic_number(words, SHIFT + 4, 15, 0x4500, tl.bfloat16) - (2048 + 128)
        values = high + _into_magic_number(words, SHIFT, 15, 0x4300, tl.bfloat16) - zero
    return values


def fp8_decoding_factor(dtype: torch.dtype) -> float:
    """By how much `decode_fp8` is too small: the difference between the exponents' biases."""
    return torch.finfo(torch.float8_e4m3fn).smallest_normal / torch.finfo(dtype).smallest_normal


@triton.jit
def decode_fp8(words: tl.tensor, SHIFT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Moves the fields of the e4m3 code at SHIFT in int16 words to their places in DTYPE."""
    GAP: tl.constexpr = 1 if tl.float16 == DTYPE else 4  # how many more exponent bits it has
    if INTERPRETED:
        top = words << (8 - SHIFT)
        bits = (top & -0x8000) | ((top & 0x7F00) >> GAP)
    else:
        PTX: tl.constexpr = fp8_fields_ptx(SHIFT, GAP)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    if tl.float32 == DTYPE:
        bits = bits.to(tl.int32) << 16
    return bits.to(DTYPE, bitcast=True)


@triton.constexpr_function
def fp8_fields_ptx(shift: int, gap: int) -> str:
    signs, fields = 0x8000 * 0x10001, (0x7F00 >> gap) * 0x10001
    return (
        f"{{ .reg .b32 t, s; shl.b32 t, $1, {8 - shift}; and.b32 s, t, {signs}; "
        f"shr.b32 t, t, {gap}; lop3.b32 $0, t, {fields}, s, 0xea; }}"
    )


@triton.jit
def widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts cached int8 or float values to DTYPE."""
    if codes.dtype == tl.int8 and tl.float16 == DTYPE:  # for bfloat16, Triton's own is fast
        codes = _into_magic_number(codes.to(tl.int16), 0, 255, 0x6480, tl.float16) - (1024 + 128)
    return codes.to(DTYPE)


@triton.constexpr_function
def magic_number_ptx(shift: int, mask: int, base: int) -> str:
    mask, base = mask * 0x10001, base * 0x10001
    return f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 $0, t, {mask}, {base}, 0x6a; }}"


@triton.jit
def _into_magic_number(
    words: tl.tensor,
    SHIFT: tl.constexpr,
    MASK: tl.constexpr,
    BASE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if INTERPRETED:
        bits = ((words >> SHIFT) & MASK) ^ BASE
    else:  # the same on two words at once, in a quarter of the instructions that Triton emits
        PTX: tl.constexpr = magic_number_ptx(SHIFT, MASK, BASE)
        bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True)

"""Conversions between floats and small integers, for use inside kernels.

The GPU's conversion instructions are slower than its memory. So an integer is put in, or read from,
the low mantissa bits of a magic number whose last bit is worth 1: 1024 in float16, 128 in bfloat16,
2**23 in float32.
"""

from .untyped_triton import tl, triton

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def quantize_rows(x: tl.tensor, amax: tl.tensor) -> tl.tuple:
    """The int8 codes of float32 rows, and their scales, given each one's largest magnitude."""
    scales = amax / 127
    scaled = x / tl.maximum(scales, 1e-30)[:, None]
    codes = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # rounds to even
    return codes, scales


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

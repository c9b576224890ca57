// The vector types, and what each isa_*.c must define on them before it includes kernels.h.
//
// Before it includes this file, it defines:
//   KERNELS          the name of its table
//   LANES            floats in a vector
//   LINEAR_ROWS, ATTENTION_ROWS, PAGED_VECTORS    the sizes of tiles that fit its registers
//   NARROW_SUMS      whether it lacks a byte dot product that sums in int32
//   FAST_INT16       whether dot_i16 does more in a cycle than dot_f32
#pragma once

#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Ints splat_int(int32_t x);
INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats maximum(Floats a, Floats b);  // b, if either is NaN
INLINE Floats minimum(Floats a, Floats b);  // likewise
INLINE Ints maximum_int(Ints a, Ints b);
INLINE Ints nearest(Floats x);
INLINE Floats swap_lanes(Floats x, int distance);  // lane i takes lane i ^ distance

// x - floor(x), and y * 2^floor(x) for a y near 2^13 and x <= 0.
// Neither need be accurate for results below 2^-64.
INLINE Floats fraction(Floats x);
INLINE Floats scale_by_floor(Floats y, Floats x);

// Each lane of `sums`, plus the dot product of that lane's four u8 x s8, two s16 or one float.
// With NARROW_SUMS, a lane of dot_i8's sums is two int16 that wrap, and each gets two products.
// Arm's differs, and is used only by neon_group.h.
INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes);
INLINE Ints dot_i16(Ints sums, Ints a, Ints b);
INLINE Ints dot_f32(Ints sums, Ints a, Ints b);  // b's lanes are all equal

INLINE Floats load_halves(const uint16_t *source);
INLINE void store_halves(uint16_t *target, Floats x);
INLINE Ints load_bytes(const int8_t *source);
INLINE void store_bytes(void *target, Ints x);  // x is within [-128, 127]

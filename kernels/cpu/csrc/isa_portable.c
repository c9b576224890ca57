// The kernels for any little-endian processor, on the compiler's generic 128-bit vectors.
#include "targets.h"

#define KERNELS portable_kernels
#define LANES 4
#define LINEAR_ROWS 4
#define ATTENTION_ROWS 4
#define PAGED_VECTORS 2
#define NARROW_SUMS false
#define FAST_INT16 false
#include "isa.h"

typedef int16_t Shorts __attribute__((vector_size(16)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));

INLINE Ints choose(Ints mask, Ints a, Ints b) { return (mask & a) | (~mask & b); }
INLINE Ints splat_int(int32_t x) { return (Ints){x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)choose(a > b, (Ints)a, (Ints)b); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)choose(a < b, (Ints)a, (Ints)b); }
INLINE Ints maximum_int(Ints a, Ints b) { return choose(a > b, a, b); }

// Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
INLINE Ints nearest(Floats x) { return (Ints)((Bits)(x + 0x1.8p23f) - 0x4B400000); }

INLINE Floats swap_lanes(Floats x, int distance) {
    return (Floats){x[distance], x[1 ^ distance], x[2 ^ distance], x[3 ^ distance]};
}

INLINE Ints floor_of(Floats x) {
    Ints rounded = nearest(x);
    return rounded + (__builtin_convertvector(rounded, Floats) > x);
}

INLINE Floats fraction(Floats x) {
    x = maximum(x, (Floats){0} - 64);
    return x - __builtin_convertvector(floor_of(x), Floats);
}

INLINE Floats scale_by_floor(Floats y, Floats x) {
    return (Floats)((Bits)y + ((Bits)floor_of(maximum(x, (Floats){0} - 64)) << 23));
}

INLINE Ints low_shorts(Ints x) { return (Ints)((Bits)x << 16) >> 16; }

INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    return sums + low_shorts(a) * low_shorts(b) + (a >> 16) * (b >> 16);
}

INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    UnsignedShorts a = (UnsignedShorts)unsigned_bytes, b = (UnsignedShorts)signed_bytes;
    Ints even = (Ints)((Shorts)(a & 255) * ((Shorts)(b << 8) >> 8));
    Ints odd = (Ints)((Shorts)(a >> 8) * ((Shorts)b >> 8));
    return sums + low_shorts(even) + (even >> 16) + low_shorts(odd) + (odd >> 16);
}

INLINE Ints dot_f32(Ints sums, Ints a, Ints b) {
    return (Ints)multiply_add((Floats)a, (Floats)b, (Floats)sums);
}

// A half's bits, moved into a float's fields, are its value times 2^-112.
INLINE Floats load_halves(const uint16_t *source) {
    Bits half = {source[0], source[1], source[2], source[3]}, magnitude = half & 0x7FFF;
    Bits value = (Bits)((Floats)(magnitude << 13) * 0x1p112f);
    return (Floats)(value | ((Bits)(magnitude >= 0x7C00) & 0x7F800000) | (half >> 15 << 31));
}

INLINE void store_halves(uint16_t *target, Floats x) {
    Bits magnitude = (Bits)x & 0x7FFFFFFF, scaled = (Bits)((Floats)magnitude * 0x1p-112f);
    Bits half = (scaled + 0xFFF + (scaled >> 13 & 1)) >> 13;  // ties to even
    for (int i = 0; i < LANES; i++) {
        uint32_t bits = isnan(x[i]) ? 0x7E00 : half[i] < 0x7C00 ? half[i] : 0x7C00;
        target[i] = bits | (signbit(x[i]) ? 0x8000 : 0);
    }
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints){source[0], source[1], source[2], source[3]};
}

INLINE void store_bytes(void *target, Ints x) {
    for (int i = 0; i < LANES; i++) ((int8_t *)target)[i] = (int8_t)x[i];
}

#include "kernels.h"

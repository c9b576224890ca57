// The kernels for AVX2 with FMA: Haswell, Zen and later.
#include "api.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS avx2_kernels
#define LANES 8
#define LINEAR_ROWS 4
#define ATTENTION_ROWS 4
#define PAGED_VECTORS 2
#define NARROW_SUMS true
#include "isa.h"

INLINE Ints splat_int(int32_t x) { return (Ints)_mm256_set1_epi32(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints maximum_int(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

INLINE Floats swap_lanes(Floats x, int distance) {
    switch (distance) {
    case 1: return _mm256_permute_ps(x, 0xB1);
    case 2: return _mm256_permute_ps(x, 0x4E);
    default: return _mm256_permute2f128_ps(x, x, 1);
    }
}

INLINE Floats fraction(Floats x) {
    x = maximum(x, _mm256_set1_ps(-64));
    return x - _mm256_floor_ps(x);
}

INLINE Floats scale_by_floor(Floats y, Floats x) {
    x = maximum(x, _mm256_set1_ps(-64));
    return (Floats)((Bits)y + ((Bits)nearest(_mm256_floor_ps(x)) << 23));
}

// In assembly, or the compiler reorders the additions and runs out of registers.
INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    Ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(a), "x"(b));
    return sums;
}

// Widening to int32 also takes a multiply, so doing it once for two steps saves 25% of the time.
INLINE Ints dot_i8(Ints sums, const Ints unsigned_bytes[], const Ints signed_bytes[]) {
    static const Ints ones = {0x10001, 0x10001, 0x10001, 0x10001,
                              0x10001, 0x10001, 0x10001, 0x10001};
    Ints first, second;
    __asm__(
        "vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\t"
        "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(first), "=&x"(second)
        : "x"(unsigned_bytes[0]), "x"(signed_bytes[0]), "x"(unsigned_bytes[1]),
          "x"(signed_bytes[1]), "m"(ones));
    return sums;
}

INLINE Ints dot_f32(Ints sums, Ints a, Ints b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

INLINE Floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE void store_halves(uint16_t *target, Floats x) {
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const int8_t *source) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source));
}

INLINE void store_bytes(void *target, Ints x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    __m128i shorts = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(target, _mm_packs_epi16(shorts, shorts));
}

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

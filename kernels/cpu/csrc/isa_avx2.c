// The kernels for AVX2 with FMA: Haswell, Zen and later.
#include "targets.h"

#if BUILDS_X86
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#define KERNELS avx2_kernels
#define LINEAR_ROWS 6
#define ATTENTION_ROWS 4
#define NARROW_SUMS true
#include "avx2.h"

// In assembly, or the compiler reorders the additions and runs out of registers.
INLINE Ints dot_i16(Ints sums, Ints a, Ints b) {
    Ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(a), "x"(b));
    return sums;
}

INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    Ints products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
}

// Adds each lane's two int16.
INLINE Ints widen_sums(Ints sums) {
    return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#include "kernels.h"

END_TARGET
#endif

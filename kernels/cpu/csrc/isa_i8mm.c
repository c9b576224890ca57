// The kernels for Arm with int8 matrix multiplication: Graviton3, Grace, Axion and later.
#include "targets.h"

#if BUILDS_ARM
#include <arm_neon.h>

BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")

#define KERNELS i8mm_kernels
#define HAS_I8MM
#include "neon.h"

// Each side is two runs of eight bytes, and the sums are their four dot products.
INLINE Ints dot_i8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    __asm__("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(unsigned_bytes), "w"(signed_bytes));
    return sums;
}

#include "kernels.h"

END_TARGET
#endif

// Peak bandwidth and arithmetic, for benchmarks: loops that only read, or only multiply.
#pragma once

#include "tile.h"

enum { PROBE_BYTES = 3 << 18, PROBE_SUMS = 12 };  // for each task

INLINE Ints multiply_only(Precision precision, Ints operand) {
    Ints sums[PROBE_SUMS];
    UNROLLED_FOR (int i = 0; i < PROBE_SUMS; i++) sums[i] = splat_int(0x40000000 + i);
    size_t steps = PROBE_BYTES / sizeof(Ints) / PROBE_SUMS;
#ifdef HAS_I8MM  // whose instruction does two steps' work
    if (precision == I8) steps /= 2;
#endif
    for (size_t step = 0; step < steps; step++)
        UNROLLED_FOR (int i = 0; i < PROBE_SUMS; i++)
            sums[i] = dot(precision, sums[i], operand, operand);
    UNROLLED_FOR (int i = 0; i < PROBE_SUMS; i++) operand ^= sums[i];
    return operand;
}

static void probe_task(const void *job, int64_t index, void *scratch) {
    const ProbeArgs *args = job;
    Ints result = {0};
    if (args->data) {
        const float *data = (const float *)((const char *)args->data + index * PROBE_BYTES);
        for (size_t i = 0; i < PROBE_BYTES / sizeof *data; i += LANES) {
            if (i % LINE_WORDS == 0) prefetch((const char *)(data + i) + PREFETCH_BYTES);
            result ^= (Ints)load(data + i);
        }
    } else {
        Ints operand = splat_int(0x3F800000 + (int32_t)index);
        result = args->precision == I8    ? multiply_only(I8, operand)
                 : args->precision == I16 ? multiply_only(I16, operand)
                                          : multiply_only(F32, operand);
    }
    *(Ints *)scratch = result;
}

// Reads or multiplies `bytes` bytes, rounded down to whole tasks.
static Status probe(Pool *pool, const void *job) {
    const ProbeArgs *args = job;
    if (!pool_reserve(pool, 0, sizeof(Ints))) return OUT_OF_MEMORY;
    pool_for(pool, args->bytes / PROBE_BYTES, probe_task, args);
    return OK;
}

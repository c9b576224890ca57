// The library's entry points, and the choice of instruction set.
#include "api.h"

#include <string.h>

#include "pool.h"

const Kernels *vergence_kernels(const char *isa) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && !strcmp(isa, "avx512")) return &avx512_kernels;
    if (avx2 && !strcmp(isa, "avx2")) return &avx2_kernels;
#endif
    return strcmp(isa, "portable") ? NULL : &portable_kernels;
}

Pool *vergence_open(int threads) { return pool_open(threads); }

void vergence_close(Pool *pool) { pool_close(pool); }

Status vergence_run(Pool *pool, const Kernels *kernels, const Call *calls, int64_t count) {
    Status status = OK;
    pool_acquire(pool);
    for (int64_t i = 0; i < count && status == OK; i++)
        status = kernels->ops[calls[i].op](pool, calls[i].args);
    pool_release(pool);
    return status;
}

// Addresses and element types of the paged KV cache.
#pragma once

#include "quantize.h"

INLINE int64_t element_bytes(DataType type) { return type == INT8 ? 1 : type == FLOAT16 ? 2 : 4; }

// The size of one head's keys, or of its values, in one block.
INLINE int64_t half_bytes(DataType type, const Cache *cache) {
    return BLOCK_SIZE * (cache->dim * element_bytes(type) + (type == INT8 ? sizeof(float) : 0));
}

// [dim][BLOCK_SIZE]: a vector of keys' scores then needs no sum across lanes.
INLINE char *keys_of(DataType type, const Cache *cache, int64_t block, int64_t head) {
    return (char *)cache->data + (block * cache->heads + head) * 2 * half_bytes(type, cache);
}

// [BLOCK_SIZE][dim]
INLINE char *values_of(DataType type, const Cache *cache, int64_t block, int64_t head) {
    return keys_of(type, cache, block, head) + half_bytes(type, cache);
}

// [BLOCK_SIZE], after a block's int8 keys or values.
INLINE float *scales_after(const char *elements, int64_t dim) {
    return (float *)(elements + BLOCK_SIZE * dim);
}

// Heads have a few large channels, so int8 keys and values get a Hadamard rotation. The queries get
// it too, and the outputs its inverse.
INLINE bool rotates_heads(const Cache *cache) {
    return cache->type == INT8 && cache->dim % HADAMARD_SIZE == 0;
}

INLINE Floats load_cached(DataType type, const void *base, int64_t index) {
    switch (type) {
    case INT8: return to_floats(load_bytes((const int8_t *)base + index));
    case FLOAT16: return load_halves((const uint16_t *)base + index);
    default: return load((const float *)base + index);
    }
}

// A value that the type cannot hold becomes NaN. An infinite key could score minus infinity,
// which softmax would silently ignore.
INLINE Floats within_range(DataType type, Floats x) {
    return blend(absolute(x) < (type == FLOAT16 ? 65520 : INFINITY), x, splat(NAN));
}

// Writes x [dim] as one token of a block's keys or values.
INLINE void store_cached(DataType type, char *base, bool transposed, int64_t token, const float *x,
                         int64_t dim) {
    float scale = type == INT8 ? within_range(type, splat(amax_of(x, dim)))[0] / 127 : 1;
    if (type == INT8) scales_after(base, dim)[token] = scale;
    for (int64_t i = 0; i < dim; i += LANES) {
        Floats value = within_range(type, load_up_to(x + i, dim - i));
        Ints codes = nearest(value / scale);
        uint16_t halves[LANES];
        if (type == FLOAT16) store_halves(halves, value);
        for (int64_t lane = 0; lane < min(LANES, dim - i); lane++) {
            int64_t at = transposed ? (i + lane) * BLOCK_SIZE + token : token * dim + i + lane;
            if (type == INT8) ((int8_t *)base)[at] = codes[lane];
            else if (type == FLOAT16) ((uint16_t *)base)[at] = halves[lane];
            else ((float *)base)[at] = value[lane];
        }
    }
}

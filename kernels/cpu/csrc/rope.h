// RoPE, alone or fused with the write to the KV cache.
#pragma once

#include "cache.h"

enum { ROPE_TOKENS = 4 };  // for each task

INLINE void rope_head(const RopeArgs *args, int64_t token, const float *x, float *y) {
    const float *cosines = args->cos + token * args->cos_stride;
    const float *sines = args->sin + token * args->sin_stride;
    for (int64_t i = 0, half = args->dim / 2; i < half; i += LANES) {
        int64_t rest = half - i;
        Floats low = load_up_to(x + i, rest), high = load_up_to(x + half + i, rest);
        Floats cosine = load_up_to(cosines + i, rest), sine = load_up_to(sines + i, rest);
        store_up_to(y + i, low * cosine - high * sine, rest);
        store_up_to(y + half + i, high * cosine + low * sine, rest);
    }
}

static void rope_task(const void *job, int64_t index, void *scratch) {
    const RopeArgs *args = job;
    int64_t start = index * ROPE_TOKENS, stop = min(start + ROPE_TOKENS, args->tokens);
    for (int64_t token = start; token < stop; token++)
        for (int64_t head = 0; head < args->heads; head++) {
            float *x = head_of(args->x, token, head);
            rope_head(args, token, x, x);
        }
}

INLINE void store_token(DataType type, const RopeAndCacheArgs *args, int64_t token) {
    const Cache *cache = &args->cache;
    int64_t block = args->slots[token] / BLOCK_SIZE, offset = args->slots[token] % BLOCK_SIZE;
    for (int64_t head = 0, dim = cache->dim; head < cache->heads; head++) {
        float key[MAX_HEAD_DIM], rotated[MAX_HEAD_DIM];
        const float *value = head_of(args->v, token, head);
        rope_head(&args->q, token, head_of(args->k, token, head), key);
        if (rotates_heads(cache)) {
            hadamard_span(key, dim, dim, key);
            hadamard_span(value, dim, dim, rotated);
            value = rotated;
        }
        store_cached(type, keys_of(type, cache, block, head), true, offset, key, dim);
        store_cached(type, values_of(type, cache, block, head), false, offset, value, dim);
    }
}

static void rope_and_cache_task(const void *job, int64_t index, void *scratch) {
    const RopeAndCacheArgs *args = job;
    rope_task(&args->q, index, scratch);
    int64_t start = index * ROPE_TOKENS, stop = min(start + ROPE_TOKENS, args->q.tokens);
    for (int64_t token = start; token < stop; token++) {
        if (args->cache.type == INT8) store_token(INT8, args, token);
        else if (args->cache.type == FLOAT16) store_token(FLOAT16, args, token);
        else store_token(FLOAT32, args, token);
    }
}

static Status rope(Pool *pool, const void *job) {
    const RopeArgs *args = job;
    pool_for(pool, divide_up(args->tokens, ROPE_TOKENS), rope_task, args);
    return OK;
}

static Status rope_and_cache(Pool *pool, const void *job) {
    const RopeAndCacheArgs *args = job;
    for (int64_t token = 0; token < args->q.tokens; token++)
        if (args->slots[token] < 0 || args->slots[token] >= args->cache.blocks * BLOCK_SIZE)
            return BAD_INDEX;
    pool_for(pool, divide_up(args->q.tokens, ROPE_TOKENS), rope_and_cache_task, args);
    return OK;
}

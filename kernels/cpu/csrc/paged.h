// Attention over the paged KV cache, for prefill and decode alike.
//
// A row is one query head of one token, and a task takes a few rows that share a KV head. Every sum
// runs in an order that depends only on its own row, and masked keys have a weight of exactly
// zero, so the result does not depend on how tokens were batched.
#pragma once

#include "activation.h"
#include "cache.h"

enum { PAGED_ROWS = 6, KEY_SPAN = PAGED_VECTORS * LANES };

typedef struct {
    PagedAttentionArgs args;
    int64_t *first_tiles;  // [sequences + 1]
    int64_t score_stride;
} PagedJob;

typedef struct {
    const Cache *cache;
    const int32_t *table;
    int64_t head;
    int64_t first_key, keys;  // some row attends to each of [first_key, keys)
    float soft_cap;           // in the units of the scores
    int64_t score_stride;
    float *scores;  // [row][key]
    float queries[PAGED_ROWS][MAX_HEAD_DIM];
    int64_t first_visible[PAGED_ROWS], visible[PAGED_ROWS];
    float *outputs[PAGED_ROWS], inverse_totals[PAGED_ROWS];
} Rows;

// Scores keys [start, start + KEY_SPAN), while it prefetches their values and the next keys.
INLINE void score_span(int rows, DataType type, Rows *tile, int64_t start) {
    const Cache *cache = tile->cache;
    const char *keys[PAGED_VECTORS], *next[PAGED_VECTORS];
    int64_t last = (tile->keys - 1) / BLOCK_SIZE, size = element_bytes(type);
    UNROLLED_FOR (int i = 0; i < PAGED_VECTORS; i++) {
        int64_t key = start + i * LANES, ahead = (key + max(KEY_SPAN, BLOCK_SIZE)) / BLOCK_SIZE;
        keys[i] = keys_of(type, cache, tile->table[min(key / BLOCK_SIZE, last)], tile->head) +
                  key % BLOCK_SIZE * size;
        next[i] = keys_of(type, cache, tile->table[min(ahead, last)], tile->head);
    }
    Floats sums[PAGED_ROWS][PAGED_VECTORS] = {0};
    for (int64_t d = 0, dim = cache->dim; d < dim; d++) {
        Floats key[PAGED_VECTORS];
        UNROLLED_FOR (int i = 0; i < PAGED_VECTORS; i++) {
            key[i] = load_cached(type, keys[i], d * BLOCK_SIZE);
            if (rows < PAGED_ROWS && i * LANES % BLOCK_SIZE == 0) {  // full tiles reread from L2
                prefetch(keys[i] + half_bytes(type, cache) + d * BLOCK_SIZE * size);
                prefetch(next[i] + d * BLOCK_SIZE * size);
            }
        }
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            Floats query = splat(tile->queries[row][d]);
            UNROLLED_FOR (int i = 0; i < PAGED_VECTORS; i++)
                sums[row][i] = multiply_add(query, key[i], sums[row][i]);
        }
    }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int i = 0; i < PAGED_VECTORS; i++)
            store(tile->scores + row * tile->score_stride + start + i * LANES, sums[row][i]);
}

// Multiplies each row's scores by the scales of the int8 keys, or else of the values.
static void apply_scales(const Rows *tile, int rows, bool of_keys) {
    for (int64_t key = tile->first_key / LANES * LANES; key < tile->keys; key += LANES) {
        int64_t block = tile->table[key / BLOCK_SIZE];
        const char *elements = of_keys ? keys_of(INT8, tile->cache, block, tile->head)
                                       : values_of(INT8, tile->cache, block, tile->head);
        Floats scales = load(scales_after(elements, tile->cache->dim) + key % BLOCK_SIZE);
        for (int row = 0; row < rows; row++) {
            float *scores = tile->scores + row * tile->score_stride + key;
            store(scores, load(scores) * scales);
        }
    }
}

// Replaces a row's scores by unnormalised weights, zero where it is masked. Returns 1 / their sum.
static float softmax_weights(const Rows *tile, int row) {
    float *scores = tile->scores + row * tile->score_stride, cap = tile->soft_cap;
    int64_t start = tile->first_key / LANES * LANES, stop = round_up(tile->keys, LANES);
    for (int64_t key = start; cap && key < stop; key += LANES)
        store(scores + key, 2 * cap * sigmoid(load(scores + key) * (2 / cap)) - cap);
    for (int64_t key = start; key < tile->first_visible[row]; key++) scores[key] = -INFINITY;
    for (int64_t key = tile->visible[row]; key < stop; key++) scores[key] = -INFINITY;
    Floats maxima = splat(-INFINITY), total = {0};
    for (int64_t key = start; key < stop; key += LANES)
        maxima = maximum(maxima, load(scores + key));
    float top = maximum_of(maxima);
    for (int64_t key = start; key < stop; key += LANES) {
        Floats weights = power_of_two(load(scores + key) - top);
        store(scores + key, weights);
        total += weights;
    }
    return 1 / sum_of(total);
}

// Computes `vectors` vectors of each output, from element `start`. Lanes past the end of a value
// read whatever follows it, and are dropped.
INLINE void accumulate_values(int rows, int vectors, DataType type, Rows *tile, int64_t start) {
    int64_t dim = tile->cache->dim;
    Floats sums[PAGED_ROWS][PAGED_VECTORS] = {0};
    int64_t skipped = tile->first_key % BLOCK_SIZE;
    for (int64_t first = tile->first_key - skipped; first < tile->keys; first += BLOCK_SIZE) {
        const char *values =
            values_of(type, tile->cache, tile->table[first / BLOCK_SIZE], tile->head);
        int64_t count = min(BLOCK_SIZE, tile->keys - first);
        for (int64_t key = max(tile->first_key - first, 0); key < count; key++) {
            Floats value[PAGED_VECTORS];
            UNROLLED_FOR (int i = 0; i < vectors; i++)
                value[i] = load_cached(type, values, key * dim + start + i * LANES);
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                Floats weight = splat(tile->scores[row * tile->score_stride + first + key]);
                UNROLLED_FOR (int i = 0; i < vectors; i++)
                    sums[row][i] = multiply_add(weight, value[i], sums[row][i]);
            }
        }
    }
    UNROLLED_FOR (int row = 0; row < rows; row++)
        UNROLLED_FOR (int i = 0; i < vectors; i++) {
            int64_t at = start + i * LANES;
            store_up_to(tile->outputs[row] + at, sums[row][i] * tile->inverse_totals[row],
                        dim - at);
        }
}

INLINE void attend_rows(int rows, DataType type, Rows *tile) {
    for (int64_t start = tile->first_key / KEY_SPAN * KEY_SPAN; start < tile->keys;
         start += KEY_SPAN)
        score_span(rows, type, tile, start);
    if (type == INT8) apply_scales(tile, rows, true);
    for (int row = 0; row < rows; row++) tile->inverse_totals[row] = softmax_weights(tile, row);
    if (type == INT8) apply_scales(tile, rows, false);
    int64_t start = 0, width = round_up(tile->cache->dim, LANES);
    for (; start + PAGED_VECTORS * LANES <= width; start += PAGED_VECTORS * LANES)
        accumulate_values(rows, PAGED_VECTORS, type, tile, start);
    for (; start < width; start += LANES) accumulate_values(rows, 1, type, tile, start);
}

static void paged_task(const void *context, int64_t index, void *scratch) {
    const PagedJob *job = context;
    const PagedAttentionArgs *args = &job->args;
    int64_t kv_heads = args->cache.heads, gqa_group = args->heads / kv_heads, dim = args->cache.dim;
    int64_t sequence = find_span(job->first_tiles, args->sequences, index / kv_heads);
    int64_t tiles = job->first_tiles[sequence + 1] - job->first_tiles[sequence];
    index -= job->first_tiles[sequence] * kv_heads;
    int64_t start = args->query_starts[sequence], stop = args->query_starts[sequence + 1];
    int64_t first = index % tiles * PAGED_ROWS,
            rows = min(PAGED_ROWS, (stop - start) * gqa_group - first);

    Rows tile;  // not zeroed, as it is large
    tile.cache = &args->cache;
    tile.table = args->tables + args->table_rows[sequence] * args->table_stride;
    tile.head = index / tiles;
    tile.scores = scratch;
    tile.score_stride = job->score_stride;
    tile.soft_cap = args->soft_cap * LOG2_E;
    tile.first_key = INT64_MAX, tile.keys = 0;
    float scale = LOG2_E / sqrtf(dim) * (rotates_heads(&args->cache) ? 1.0f / HADAMARD_SIZE : 1);
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = start + (first + row) / gqa_group;
        int64_t head = tile.head * gqa_group + (first + row) % gqa_group;
        const float *q = head_of(args->q, token, head);
        for (int64_t i = 0; i < dim; i += LANES)
            store(tile.queries[row] + i, load_up_to(q + i, dim - i) * scale);
        if (rotates_heads(&args->cache))
            hadamard_span(tile.queries[row], dim, dim, tile.queries[row]);
        int64_t later = stop - 1 - token, through = args->context_lengths[sequence] - later;
        int64_t ahead = args->lookahead ? min(max(args->lookahead[token], 0), later) : 0;
        tile.first_visible[row] = args->window ? max(through - args->window, 0) : 0;
        tile.visible[row] = through + ahead;
        tile.first_key = min(tile.first_key, tile.first_visible[row]);
        tile.keys = max(tile.keys, tile.visible[row]);
        tile.outputs[row] = args->y + (token * args->heads + head) * dim;
    }
    if (args->cache.type == INT8) {
        WITH_CONSTANT_ROWS(rows, PAGED_ROWS, attend_rows, INT8, &tile)
    } else if (args->cache.type == FLOAT16) {
        WITH_CONSTANT_ROWS(rows, PAGED_ROWS, attend_rows, FLOAT16, &tile)
    } else {
        WITH_CONSTANT_ROWS(rows, PAGED_ROWS, attend_rows, FLOAT32, &tile)
    }
    for (int64_t row = 0; rotates_heads(&args->cache) && row < rows; row++) {
        for (int64_t i = 0; i < dim; i++) tile.outputs[row][i] *= 1.0f / HADAMARD_SIZE;
        unrotate(tile.outputs[row], dim);
    }
}

static bool sequence_is_valid(const PagedAttentionArgs *args, int64_t sequence) {
    int64_t tokens = (int64_t)args->query_starts[sequence + 1] - args->query_starts[sequence];
    int64_t length = args->context_lengths[sequence], row = args->table_rows[sequence];
    if (tokens < 0 || length < tokens || length > args->table_width * BLOCK_SIZE) return false;
    if (row < 0 || row >= args->table_height) return false;
    const int32_t *table = args->tables + row * args->table_stride;
    for (int64_t i = 0; i < divide_up(length, BLOCK_SIZE); i++)
        if (table[i] < 0 || table[i] >= args->cache.blocks) return false;
    return true;
}

static Status paged_attention(Pool *pool, const void *context) {
    PagedJob job = {.args = *(const PagedAttentionArgs *)context};
    const PagedAttentionArgs *args = &job.args;
    const int32_t *starts = args->query_starts;
    if (starts[0] != 0 || starts[args->sequences] != args->tokens) return BAD_INDEX;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        if (!sequence_is_valid(args, sequence)) return BAD_INDEX;
        job.score_stride =
            max(job.score_stride, round_up(args->context_lengths[sequence], KEY_SPAN));
    }
    job.first_tiles = pool_reserve(pool, (args->sequences + 1) * sizeof(int64_t),
                                   PAGED_ROWS * job.score_stride * sizeof(float));
    if (!job.first_tiles) return OUT_OF_MEMORY;
    job.first_tiles[0] = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        int64_t rows =
            (starts[sequence + 1] - starts[sequence]) * (args->heads / args->cache.heads);
        job.first_tiles[sequence + 1] = job.first_tiles[sequence] + divide_up(rows, PAGED_ROWS);
    }
    pool_for(pool, job.first_tiles[args->sequences] * args->cache.heads, paged_task, &job);
    return OK;
}

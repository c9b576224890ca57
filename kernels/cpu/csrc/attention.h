// Non-causal flash attention for the vision encoder, in float32 or int16. Tokens attend within
// their own run: an image, a tile or a window.
//
// A task takes PANEL queries of one head, a query to a lane, so the softmax never crosses lanes.
// int16 multiplies twice as fast as float32 on both AVX2 and AVX-512, and keeps 12 bits or more.
#pragma once

#include "activation.h"
#include "tile.h"

enum {
    KEY_BLOCK = 128,
    VECTOR_LENGTH = 32000,  // L2 norm of a query and of the longest key, so q.k fits int32
    WEIGHT_MAX = 8191,      // KEY_BLOCK * WEIGHT_MAX * VALUE_MAX fits int32 too
    VALUE_MAX = 2047,
};

typedef struct {
    AttentionArgs args;
    int64_t *first_panels;  // [runs + 1]
    int64_t key_words;      // words in one packed key
    int64_t key_stride, value_stride, max_keys;
} AttentionJob;

// A thread's copy of the keys and values of the head that it last worked on.
typedef struct {
    int64_t tag;  // identifies the run and the head; 0 for none
    float key_scale;
    Floats value_scales[MAX_HEAD_DIM / LANES];
    Word words[];  // keys [key][word], then values [key, or pair of keys][dim]
} PackedHead;

INLINE Ints pack_int16_pair(Floats low, Floats high) {
    return (Ints)(((Bits)nearest(low) & 0xFFFF) | (Bits)nearest(high) << 16);
}

INLINE float squared_length(const float *x, int64_t dim) {
    Floats squares = {0};
    for (int64_t i = 0; i < dim; i += LANES) {
        Floats value = load_up_to(x + i, dim - i);
        squares = multiply_add(value, value, squares);
    }
    return sum_of(squares);
}

// Writes a query or a key as `count` words. int16 pairs element i with element i + count.
INLINE void pack_vector(Precision precision, const float *x, int64_t dim, float factor, Word *words,
                        int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats low = load_up_to(x + i, count - i);
        *(Ints *)(words + i) =
            precision == F32 ? (Ints)low
                             : pack_int16_pair(low * factor,
                                               load_up_to(x + count + i, dim - count - i) * factor);
    }
}

INLINE void pack_head(Precision precision, const AttentionJob *job, PackedHead *packed,
                      int64_t start, int64_t count, int64_t head) {
    const AttentionArgs *args = &job->args;
    int64_t dim = args->dim, vectors = divide_up(dim, LANES);
    Floats longest = splat(MIN_AMAX), factors[MAX_HEAD_DIM / LANES];
    for (int64_t i = 0; i < vectors; i++) factors[i] = splat(MIN_AMAX);
    for (int64_t key = 0; precision == I16 && key < count; key++) {
        const float *k = head_of(args->k, start + key, head),
                    *v = head_of(args->v, start + key, head);
        for (int64_t i = 0; i < dim; i += LINE_WORDS) {
            prefetch(k + 8 * args->k.token_stride + i);
            prefetch(v + 8 * args->v.token_stride + i);
        }
        longest = update_amax(longest, splat(squared_length(k, dim)));
        for (int64_t i = 0; i < vectors; i++)
            factors[i] = update_amax(factors[i], load_up_to(v + i * LANES, dim - i * LANES));
    }
    packed->key_scale = precision == I16 ? sqrtf(longest[0]) / VECTOR_LENGTH : 1;
    for (int64_t i = 0; i < vectors; i++) {
        packed->value_scales[i] = precision == I16 ? factors[i] / (float)VALUE_MAX : splat(1);
        factors[i] = 1 / packed->value_scales[i];
    }

    // The last key stands in for those that pad the last tile, whose weights will be zero.
    int64_t padded = round_up(count, ATTENTION_ROWS), last = start + count - 1;
    for (int64_t key = 0; key < padded; key++)
        pack_vector(precision, head_of(args->k, min(start + key, last), head), dim,
                    1 / packed->key_scale, packed->words + key * job->key_stride, job->key_words);
    Word *values = packed->words + job->max_keys * job->key_stride;
    for (int64_t key = 0; key < padded; key += precision == I16 ? 2 : 1) {
        const float *v = head_of(args->v, min(start + key, last), head);
        const float *next = head_of(args->v, min(start + key + 1, last), head);
        for (int64_t i = 0; i < vectors; i++) {
            int64_t at = i * LANES;
            Floats low = load_up_to(v + at, dim - at), high = load_up_to(next + at, dim - at);
            ((Ints *)values)[i] =
                precision == I16 ? pack_int16_pair(low * factors[i], high * factors[i]) : (Ints)low;
        }
        values += job->value_stride;
    }
}

// WEIGHT_MAX * 2^x for x <= 0, to one part in 10^4.
INLINE Bits integer_weight(Floats x) {
    static const float cubic[] = {0.07802452f, 0.22606716f, 0.69583354f, 0.99992522f};
    Floats rest = fraction(x), y = splat(WEIGHT_MAX * cubic[0]);
    UNROLLED_FOR (int i = 1; i < 4; i++) y = multiply_add(y, rest, splat(WEIGHT_MAX * cubic[i]));
    return (Bits)nearest(scale_by_floor(y, x));
}

// Replaces the scores of `count` keys by their packed softmax weights, and returns their sum.
INLINE Floats softmax_weights_of_block(Precision precision, Floats scores[][2], int side,
                                       int64_t count, Floats top, Floats scale) {
    Ints sum = {0};
    for (int64_t key = 0; key < count; key += precision == I16 ? 2 : 1) {
        Floats exponent = (scores[key][side] - top) * scale;
        if (precision == F32) {
            scores[key][side] = power_of_two(exponent);
            sum = (Ints)((Floats)sum + scores[key][side]);
            continue;
        }
        Bits low = integer_weight(exponent);
        Bits high = integer_weight((scores[key + 1][side] - top) * scale);
        Ints pair = (Ints)(low | high << 16);
        scores[key / 2][side] = (Floats)pair;
        sum += (Ints)(low + high);
    }
    return sum_as_floats(precision, sum);
}

INLINE void attend(Precision precision, const AttentionJob *job, int64_t index,
                   PackedHead *packed) {
    const AttentionArgs *args = &job->args;
    int64_t run = find_span(job->first_panels, args->runs, index / args->heads);
    int64_t panels = job->first_panels[run + 1] - job->first_panels[run];
    index -= job->first_panels[run] * args->heads;
    int64_t head = index / panels, kv_head = head / (args->heads / args->kv_heads), dim = args->dim;
    int64_t start = args->bounds[run], keys = args->bounds[run + 1] - start;
    int64_t first = start + index % panels * PANEL;
    int64_t queries = min(PANEL, min(start + keys, args->queries) - first);
    int64_t tag = 1 + run * args->kv_heads + kv_head, keys_per_word = precision == I16 ? 2 : 1;
    if (packed->tag != tag) pack_head(precision, job, packed, start, keys, kv_head);
    packed->tag = tag;

    Ints panel[MAX_HEAD_DIM][2];  // [word][query]
    Floats scales[2];             // from a dot product to an exponent of 2
    for (int64_t query = 0; query < PANEL; query++) {
        const float *q = head_of(args->q, first + min(query, queries - 1), head);
        float scale =
            precision == F32 ? 1 : sqrtf(squared_length(q, dim) + MIN_AMAX) / VECTOR_LENGTH;
        _Alignas(Ints) Word words[MAX_HEAD_DIM];
        pack_vector(precision, q, dim, 1 / scale, words, job->key_words);
        for (int64_t i = 0; i < job->key_words; i++) ((Word *)panel[i])[query] = words[i];
        ((float *)scales)[query] = scale * packed->key_scale * LOG2_E / sqrtf(dim) + MIN_AMAX;
        for (int64_t i = 0; i < dim; i += LINE_WORDS) {
            prefetch(q + PANEL * args->q.token_stride + i);
            prefetch(args->y + ((first + query) * args->heads + head) * dim + i);
        }
    }

    Floats outputs[MAX_HEAD_DIM][2], totals[2] = {0},
                                     maxima[2] = {splat(-INFINITY), splat(-INFINITY)};
    memset(outputs, 0, round_up(dim, ATTENTION_ROWS) * sizeof *outputs);
    const Word *values = packed->words + job->max_keys * job->key_stride;
    for (int64_t block = 0; block < keys; block += KEY_BLOCK) {
        int64_t count = min(KEY_BLOCK, keys - block), padded = round_up(count, ATTENTION_ROWS);
        Floats scores[KEY_BLOCK][2], block_maxima[2] = {splat(-INFINITY), splat(-INFINITY)};
        for (int64_t key = 0; key < padded; key += ATTENTION_ROWS) {
            Ints sums[ATTENTION_ROWS][2] = {0};
            multiply_tile(precision, ATTENTION_ROWS, sums, *panel,
                          packed->words + (block + key) * job->key_stride, job->key_stride, 1,
                          job->key_words, NULL);
            UNROLLED_FOR (int row = 0; row < ATTENTION_ROWS; row++)
                UNROLLED_FOR (int side = 0; side < 2; side++) {
                    Floats score = scores[key + row][side] =
                        sum_as_floats(precision, sums[row][side]);
                    block_maxima[side] = maximum(block_maxima[side], score);
                }
        }
        for (int64_t key = count; key < padded; key++)
            scores[key][0] = scores[key][1] = splat(-INFINITY);

        // Weights are relative to their own block's highest score, so they use all their bits.
        Floats old_factors[2], new_factors[2];
        UNROLLED_FOR (int side = 0; side < 2; side++) {
            Floats sum = softmax_weights_of_block(precision, scores, side, padded,
                                                  block_maxima[side], scales[side]);
            Floats top = maximum(maxima[side], block_maxima[side]);
            old_factors[side] = power_of_two((maxima[side] - top) * scales[side]);
            new_factors[side] = power_of_two((block_maxima[side] - top) * scales[side]);
            totals[side] = multiply_add(sum, new_factors[side], totals[side] * old_factors[side]);
            maxima[side] = top;
        }

        for (int64_t i = 0; i < dim; i += ATTENTION_ROWS) {
            Ints sums[ATTENTION_ROWS][2] = {0};
            multiply_tile(precision, ATTENTION_ROWS, sums, (const Ints *)scores,
                          values + block / keys_per_word * job->value_stride + i, 1,
                          job->value_stride, padded / keys_per_word, NULL);
            UNROLLED_FOR (int row = 0; row < ATTENTION_ROWS; row++)
                UNROLLED_FOR (int side = 0; side < 2; side++)
                    outputs[i + row][side] =
                        multiply_add(sum_as_floats(precision, sums[row][side]), new_factors[side],
                                     outputs[i + row][side] * old_factors[side]);
        }
    }

    for (int side = 0; side < 2; side++) {
        Floats inverse = 1 / totals[side];
        for (int64_t i = 0; i < dim; i++)
            outputs[i][side] *= inverse * ((const float *)packed->value_scales)[i];
    }
    for (int64_t query = 0; query < queries; query++) {
        float *y = args->y + ((first + query) * args->heads + head) * dim;
        for (int64_t i = 0; i < dim; i++) y[i] = ((const float *)outputs[i])[query];
    }
}

static void attend_i16(const void *job, int64_t index, void *scratch) {
    attend(I16, job, index, scratch);
}

static void attend_f32(const void *job, int64_t index, void *scratch) {
    attend(F32, job, index, scratch);
}

static Status attention(Pool *pool, const void *context) {
    AttentionJob job = {.args = *(const AttentionArgs *)context};
    const AttentionArgs *args = &job.args;
    const int32_t *bounds = args->bounds;
    if (!FAST_INT16) job.args.precision = F32;
    if (bounds[0] != 0 || bounds[args->runs] != args->tokens) return BAD_INDEX;
    if (args->queries > args->tokens || (args->queries < args->tokens && args->runs != 1))
        return BAD_INDEX;
    for (int64_t run = 0; run < args->runs; run++) {
        if (bounds[run + 1] < bounds[run]) return BAD_INDEX;
        job.max_keys = max(job.max_keys, round_up(bounds[run + 1] - bounds[run], ATTENTION_ROWS));
    }
    job.key_words = args->precision == I16 ? divide_up(args->dim, 2) : args->dim;
    job.key_stride = round_up(job.key_words, LANES);
    job.value_stride = round_up(args->dim, LANES);
    int64_t words = job.max_keys * (job.key_stride + job.value_stride);
    job.first_panels = pool_reserve(pool, (args->runs + 1) * sizeof(int64_t),
                                    sizeof(PackedHead) + words * sizeof(Word));
    if (!job.first_panels) return OUT_OF_MEMORY;
    job.first_panels[0] = 0;
    for (int64_t run = 0; run < args->runs; run++)
        job.first_panels[run + 1] =
            job.first_panels[run] +
            divide_up(min(bounds[run + 1], args->queries) - bounds[run], PANEL);
    pool_for(pool, job.first_panels[args->runs] * args->heads,
             FAST_INT16 && args->precision == I16 ? attend_i16 : attend_f32, &job);
    return OK;
}

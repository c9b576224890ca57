// The gated delta net, with its convolution. See kernels/delta_net.py.
//
// A task takes one value head of one sequence. The columns of its matrix are independent, so it is
// stored as strips that fit in L1, and each strip goes through a chunk of tokens before the next.
// Every token does the same arithmetic, so the result does not depend on how tokens were batched.
#pragma once

#include "activation.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, DELTA_CHUNK = 32 };

typedef struct {
    float q[MAX_HEAD_DIM], k[MAX_HEAD_DIM], v[MAX_HEAD_DIM];
    float decay, beta, *output;  // NULL for a token that is only replayed
} __attribute__((aligned(LINE_BYTES))) DeltaToken;

typedef struct {
    const DeltaNetArgs *args;
    int64_t channels, width;  // of x, and of a token in the ring
    int64_t start, first;     // its first token in the step, and that token's position
    int64_t seen, length, end;  // positions: of the stored state, the next state and the drafts' end
    float *recent;
} DeltaSequence;

INLINE DeltaSequence delta_sequence(const DeltaNetArgs *args, int64_t index) {
    int64_t channels = 2 * args->key_heads * args->key_dim + args->heads * args->value_dim;
    int64_t width = channels + 2 * args->heads, length = args->context_lengths[index];
    return (DeltaSequence){
        .args = args,
        .channels = channels,
        .width = width,
        .start = args->query_starts[index],
        .first = length - (args->query_starts[index + 1] - args->query_starts[index]),
        .seen = args->state_lengths[index],
        .length = length,
        .end = length + args->draft_counts[index],
        .recent = args->recent + args->table_rows[index] * args->ring * width,
    };
}

INLINE const float *inputs_at(const DeltaSequence *s, int64_t position, bool gates) {
    const DeltaNetArgs *args = s->args;
    if (position < s->first) return s->recent + position % args->ring * s->width + gates * s->channels;
    int64_t token = s->start + position - s->first;
    return gates ? args->gates + token * args->gate_stride : args->x + token * args->x_stride;
}

// `count` channels from `channel` on, scaled to the length `norm` unless that is 0.
static void convolve(const DeltaSequence *s, int64_t position, int64_t channel, int64_t count,
                     float norm, float *y) {
    int64_t taps = s->args->taps, first_tap = max(taps - 1 - position, 0);
    const float *inputs[MAX_TAPS], *weights = s->args->conv + channel;
    for (int64_t tap = first_tap; tap < taps; tap++)
        inputs[tap] = inputs_at(s, position - (taps - 1) + tap, false) + channel;
    Floats squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats sum = {0};
        for (int64_t tap = first_tap; tap < taps; tap++)
            sum = multiply_add(load_up_to(inputs[tap] + i, count - i),
                               load_up_to(weights + tap * s->channels + i, count - i), sum);
        store(y + i, sum = activate(SILU, sum));
        squares = multiply_add(sum, sum, squares);
    }
    if (!norm) return;
    float scale = norm / sqrtf(sum_of(squares) + 1e-6f);
    for (int64_t i = 0; i < count; i += LANES) store(y + i, load(y + i) * scale);
}

static void prepare_token(const DeltaSequence *s, int64_t head, int64_t position, DeltaToken *t) {
    const DeltaNetArgs *args = s->args;
    int64_t dim = args->key_dim, keys = args->key_heads * dim;
    int64_t query = head / (args->heads / args->key_heads) * dim;
    convolve(s, position, query, dim, 1 / sqrtf(dim), t->q);
    convolve(s, position, keys + query, dim, 1, t->k);
    convolve(s, position, 2 * keys + head * args->value_dim, args->value_dim, 0, t->v);
    const float *gates = inputs_at(s, position, true);
    float a = gates[args->heads + head] + args->biases[head];
    t->decay = expf(-args->rates[head] * (a > 20 ? a : log1pf(expf(a))));
    t->decay = t->decay < 1e-20f ? 0 : t->decay;  // denormals would be slow
    t->beta = sigmoid(splat(gates[head]))[0];
    int64_t token = s->start + position - s->first;
    t->output = position < s->first ? NULL : args->y + (token * args->heads + head) * args->value_dim;
}

// Takes a strip through `count` tokens, from `source` into `target`, which may be the same.
// The pass that updates it for one token also multiplies it by the next one's key.
static void advance_strip(const Floats *source, Floats *target, int64_t dim, int64_t column,
                          const DeltaToken *token, int64_t count) {
    Floats recalled[STRIP_VECTORS] = {0};
    for (int64_t d = 0; d < dim; d++)
        UNROLLED_FOR (int i = 0; i < STRIP_VECTORS; i++) {
            const Floats *at = source + d * STRIP_VECTORS + i;
            if (i * LANES % LINE_WORDS == 0) prefetch(at + 32 * STRIP_VECTORS);
            recalled[i] = multiply_add(splat(token->k[d]), *at, recalled[i]);
        }
    for (; count--; token++, source = target) {
        const float *next_key = token[count > 0].k;
        Floats change[STRIP_VECTORS], output[STRIP_VECTORS] = {0}, decay = splat(token->decay);
        UNROLLED_FOR (int i = 0; i < STRIP_VECTORS; i++) {
            change[i] = (load(token->v + column + i * LANES) - recalled[i] * decay) * token->beta;
            recalled[i] = splat(0);
        }
        for (int64_t d = 0; d < dim; d++)
            UNROLLED_FOR (int i = 0; i < STRIP_VECTORS; i++) {
                int64_t at = d * STRIP_VECTORS + i;
                Floats value = multiply_add(splat(token->k[d]), change[i], source[at] * decay);
                target[at] = value;
                output[i] = multiply_add(splat(token->q[d]), value, output[i]);
                recalled[i] = multiply_add(splat(next_key[d]), value, recalled[i]);
            }
        if (token->output)
            UNROLLED_FOR (int i = 0; i < STRIP_VECTORS; i++)
                store(token->output + column + i * LANES, output[i]);
    }
}

static void advance_head(const DeltaSequence *s, int64_t head, int64_t position, int64_t stop,
                         const float *source, float *target, DeltaToken *tokens) {
    int64_t dim = s->args->key_dim;
    for (; position < stop; position += DELTA_CHUNK, source = target) {
        int64_t count = min(DELTA_CHUNK, stop - position);
        for (int64_t i = 0; i < count; i++) prepare_token(s, head, position + i, tokens + i);
        for (int64_t column = 0; column < s->args->value_dim; column += STRIP)
            advance_strip((const Floats *)(source + column * dim), (Floats *)(target + column * dim),
                          dim, column, tokens, count);
    }
}

static void delta_task(const void *job, int64_t index, void *scratch) {
    const DeltaNetArgs *args = job;
    int64_t sequence = index / args->heads, head = index % args->heads;
    DeltaSequence s = delta_sequence(args, sequence);
    if (s.seen < 0) return;
    int64_t size = args->key_dim * args->value_dim;
    float *matrix = args->matrices + (args->table_rows[sequence] * args->heads + head) * size;
    if (!s.seen) memset(matrix, 0, size * sizeof *matrix);
    DeltaToken *tokens = scratch;
    advance_head(&s, head, s.seen, s.length, matrix, matrix, tokens);
    advance_head(&s, head, s.length, s.end, matrix, (float *)(tokens + DELTA_CHUNK), tokens);
}

static void remember_inputs(const void *job, int64_t sequence, void *scratch) {
    DeltaSequence s = delta_sequence(job, sequence);
    for (int64_t at = max(s.first, s.end - s.args->ring); s.seen >= 0 && at < s.end; at++) {
        float *slot = s.recent + at % s.args->ring * s.width;
        memcpy(slot, inputs_at(&s, at, false), s.channels * sizeof *slot);
        memcpy(slot + s.channels, inputs_at(&s, at, true), (s.width - s.channels) * sizeof *slot);
    }
}

static Status delta_net(Pool *pool, const void *job) {
    const DeltaNetArgs *args = job;
    for (int64_t i = 0; i < args->sequences; i++) {
        DeltaSequence s = delta_sequence(args, i);
        if (s.seen < 0) continue;
        bool in_order = s.seen <= s.first && s.first <= s.length && s.length <= s.end;
        bool in_step = s.start >= 0 && s.start + s.end - s.first <= args->tokens;
        bool in_ring = s.first - s.seen + args->taps - 1 <= args->ring;
        bool has_row = args->table_rows[i] >= 0 && args->table_rows[i] < args->rows;
        if (!(in_order && in_step && in_ring && has_row)) return BAD_INDEX;
    }
    int64_t matrix_bytes = args->key_dim * args->value_dim * sizeof(float);
    if (!pool_reserve(pool, 0, DELTA_CHUNK * sizeof(DeltaToken) + matrix_bytes))
        return OUT_OF_MEMORY;
    pool_for(pool, args->sequences * args->heads, delta_task, args);
    pool_for(pool, args->sequences, remember_inputs, args);
    return OK;
}

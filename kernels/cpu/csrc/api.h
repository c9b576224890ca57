// The library's interface. native.py gives this file to cffi, less the lines that start with #, so
// its declarations may use no macros.
//
// Python checks dtypes, shapes and strides. Indices held in tensors change between replays, so the
// kernels check those. Strides count elements.
#pragma once

#include <stdint.h>

typedef struct Pool Pool;

enum {
    BLOCK_SIZE = 16,  // tokens in a block of the KV cache
    MAX_HEAD_DIM = 512,
    HADAMARD_SIZE = 64,  // inputs that one Hadamard transform rotates
    OUTLIERS = 16,       // input channels of a rotated layer that are not quantized
    MAX_4_BIT_GROUP = 128,
    MAX_TAPS = 8,        // of a delta net's convolution
    LORA_PADDING = 64,   // the most columns that the LoRA kernel reads at once
    STATS_PARTS = 8,     // fixed, so that the column sums do not depend on the thread count
};

typedef enum { OK, OUT_OF_MEMORY, BAD_INDEX } Status;
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8 } DataType;
typedef enum { NO_NORM, RMS_NORM, LAYER_NORM } NormKind;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, QUICK_GELU } Activation;
typedef enum { IDENTITY_GATE, SIGMOID_GATE, SILU_GATE, GELU_TANH_GATE } GateKind;
// What a 32-bit word of an operand holds: one float, two int16 or four int8.
typedef enum { F32, I16, I8 } Precision;
// How weights are stored: float32; in 8 or 4 bits, quantized at load after a Hadamard rotation; or
// a checkpoint's own 8-bit or 4-bit codes.
typedef enum { FLOATS, ROTATED_8, ROTATED_4, CODES_8, CODES_4 } Format;

typedef struct {
    int64_t kind;
    const float *weight, *bias;
    double eps;
} Norm;

// A strided tensor [tokens, heads, dim]. The struct that holds it gives the sizes.
typedef struct {
    float *data;
    int64_t token_stride, head_stride;
} Heads;

// A linear layer, cut into panels of two vectors of outputs. A gated panel is [gate, up].
typedef struct {
    // [panel][group]: words as [word of input][column], then each column's group scale. For
    // rotated weights that is a float16 factor on the entry in `scales`; for codes, one word of
    // scale and zero point (codes.h). FLOATS has none.
    char *groups;
    float *scales, *bias;  // [panel][column]
    const int32_t *order;  // [depth]: the input at each position, or -1 for padding. May be NULL.
    const int32_t *outliers;    // [OUTLIERS], or NULL. Their weights start each panel.
    int64_t format, precision;  // of weights, and of activations
    int64_t inputs, outputs, panels, activation, gated;
    int64_t group;  // inputs that share a scale: whole cache lines of activations
    int64_t depth;  // inputs, padded to whole groups
    int64_t amx;    // whether batches of int8 rows are multiplied on AMX's tiles
} Layer;

// [block][head][keys as dim x BLOCK_SIZE, then values as BLOCK_SIZE x dim], and a vector of slack.
// In int8, both the keys and the values are followed by a float scale for each token.
typedef struct {
    void *data;
    int64_t type, blocks, heads, dim;
} Cache;

typedef struct {
    const void *data;
    int64_t type, rows, inputs;
} Matrix;

// Statistics for finding outlier channels. For each column, over each part of the rows: the sum of
// squares, the largest square, and the sum of fourth powers once each row has unit length.
typedef struct {
    Matrix weight;
    float *stats;   // [STATS_PARTS][3][depth], zeroed
    int64_t depth;  // inputs, padded to HADAMARD_SIZE
} ColumnStatsArgs;

typedef struct {
    Layer layer;
    Matrix weight;
    const float *bias;
} PackArgs;

typedef struct {
    Layer layer;
    const int8_t *codes, *zeros;  // [row][depth] and [row][group]
    const float *scales, *bias;
} PackCodesArgs;

typedef struct {
    Layer layer;
    Norm norm;
    const float *x;
    float *y;
    int64_t rows, x_stride, y_stride, add_to_y;
} LinearArgs;

typedef struct {
    Layer layer;  // not of codes
    const int32_t *ids;
    float *y;  // [count][inputs]
    int64_t count;
} WeightRowsArgs;

// kernels/lora.py explains the fields. Rows of weights are padded with zeros.
typedef struct {
    const void *down, *up;  // [rank][group][down_stride] and [rank][up_stride]
    const int32_t *starts, *tiles;
    int64_t type, slot_count, tile_count, groups, max_rank, activation, gated;
    int64_t inputs, outputs, down_stride, up_stride;
} Lora;

typedef struct {
    Lora layer;
    Norm norm;
    const float *x;
    float *y;  // a gated result is left in the first half of each row
    const int32_t *slots;
    int64_t tokens, x_stride, y_stride, slot_stride;
} LoraArgs;

typedef struct {
    const Layer *gate_up, *down;  // [count]
    const float *x, *scores;
    float *y;
    int64_t count, top_k, tokens, x_stride, score_stride, y_stride, add_to_y;
} ExpertsArgs;

typedef struct {
    float *x;
    const float *gates;
    int64_t kind, tokens, width, gate_width, x_stride, gate_stride;  // gate_width is width or 1
} GateArgs;

typedef struct {
    Norm norm;
    Heads x;
    float *y;
    int64_t tokens, heads, width, add_to_y;
} NormalizeArgs;

typedef struct {
    Heads x;
    const float *cos, *sin;
    int64_t tokens, heads, dim, cos_stride, sin_stride;
} RopeArgs;

typedef struct {
    RopeArgs q;
    Heads k, v;
    Cache cache;
    const int32_t *slots;
} RopeAndCacheArgs;

typedef struct {
    Heads q, k, v;
    float *y;
    const int32_t *bounds;
    int64_t precision, runs, tokens, heads, kv_heads, dim;
    int64_t queries;  // the rows of q and y: `tokens`, or fewer if there is one run
} AttentionArgs;

typedef struct {
    Heads q;
    Cache cache;
    float *y;
    const int32_t *query_starts, *context_lengths, *table_rows, *tables;
    int64_t sequences, tokens, heads, table_height, table_width, table_stride;
    const int32_t *lookahead;  // may be NULL. kernels/ops.py explains these three
    int64_t window;
    double soft_cap;
} PagedAttentionArgs;

// kernels/delta_net.py explains the fields.
typedef struct {
    const float *x, *gates, *conv, *rates, *biases;
    float *matrices, *recent, *y;
    const int32_t *query_starts, *context_lengths, *table_rows, *state_lengths, *draft_counts;
    int64_t sequences, tokens, rows, ring, x_stride, gate_stride;
    int64_t key_heads, heads, key_dim, value_dim, taps;
} DeltaNetArgs;

// One token to sample: a row of the table in kernels/sampling.py, which explains the fields.
typedef struct {
    int64_t logits_row, length;
    double uniform;
    const uint32_t *grammar;
    int64_t grammar_words;
    const int32_t *history;
    int64_t prompt_length, min_length, top_k, ngram_size;
    double temperature, top_p, min_p, repetition, presence, frequency;
    const int32_t *stop_ids;
    int64_t stop_count;
    const int32_t *bias_ids;
    const float *biases;
    int64_t bias_count;
    const int32_t *banned;
    int64_t banned_count, banned_width;
    const uint32_t *allowed;
    int64_t allowed_words;
} Draw;

typedef struct {
    float *logits;
    const Draw *draws;
    int64_t *tokens;
    int64_t count, rows, vocabulary, stride;
} SampleArgs;

// Measures peak bandwidth or arithmetic: reads `data`, if given, or multiplies in registers.
typedef struct {
    const void *data;
    int64_t precision, bytes;
} ProbeArgs;

// Each op takes the struct of its own name: PACK_CODES takes PackCodesArgs.
typedef enum {
    COLUMN_STATS,
    PACK,
    PACK_CODES,
    LINEAR,
    WEIGHT_ROWS,
    LORA,
    EXPERTS,
    GATE,
    NORMALIZE,
    ROPE,
    ROPE_AND_CACHE,
    ATTENTION,
    PAGED_ATTENTION,
    DELTA_NET,
    SAMPLE,
    PROBE,
    OP_COUNT,
} Op;

typedef struct {
    int64_t op;
    const void *args;
} Call;

typedef struct {
    int64_t lanes;        // floats in a vector
    int64_t narrow_sums;  // int8 products are summed in int16: see narrow.h
    Status (*ops[OP_COUNT])(Pool *, const void *args);
} Kernels;

#pragma GCC visibility push(default)

// NULL if this processor lacks the instruction set.
const Kernels *vergence_kernels(const char *isa);
Pool *vergence_open(int threads);
void vergence_close(Pool *pool);
// Runs calls in order, and stops at the first that fails.
Status vergence_run(Pool *pool, const Kernels *kernels, const Call *calls, int64_t count);

#pragma GCC visibility pop

// Linear layers. Decode and prefill run the same code, whatever the number of rows.
//
// First each row is normalised and quantized. Then each task multiplies a block of rows by a panel,
// one group of inputs at a time: the group's weights come from memory once, and serve all the rows
// from L1 while later ones are prefetched.
#pragma once

#include "activation.h"
#include "amx.h"
#include "group.h"
#include "norm.h"
#include "outliers.h"
#include "quantize.h"

enum {
    MAX_BLOCK_ROWS = 96,
    BLOCK_BYTES = 320 << 10,  // of prepared rows, which should stay in L2
    PREPARE_ROWS = 8,         // for each task
};

typedef struct {
    LinearArgs args;
    const int32_t *sources;  // the row of x that each row takes, or NULL for its own
    char *lines;             // [block][cache line of a row][row in block]
    float *outliers;         // [row][OUTLIERS]
    GroupScale *scales;      // [block][group][row in block]
    int64_t block_rows, groups, group_lines;
} LinearJob;

// Quantizes a row of `count` values, padded with zeros. `buffer` may be x.
INLINE void quantize_row(Precision precision, const LinearJob *job, const float *x, int64_t count,
                         float *buffer, char *lines, GroupScale *scales) {
    const Layer *layer = &job->args.layer;
    int64_t width = layer->group, line_stride = job->block_rows * LINE_BYTES;
    bool rotated = is_rotated(layer->format);
    float *amaxes = buffer + layer->depth;
    for (int64_t group = 0, at = 0; group < job->groups; group++, at += width)
        amaxes[group] = rotated ? hadamard_span(x + at, count - at, width, buffer + at)
                                : amax_of(x + at, width);
#if NARROW_SUMS
    if (is_bounded(layer->format)) {
        for (int64_t group = 0; group < job->groups; group++)
            amaxes[group] = bounded_amax(buffer + group * width, amaxes[group], true);
        for (int64_t group = 0; group < job->groups; group++, lines += line_stride)
            scales[group * job->block_rows] =
                quantize_bounded(buffer + group * width, amaxes[group], lines);
        return;
    }
#endif
    int zero = rotated ? middle_code(layer->format) : 0;
    for (int64_t group = 0; group < job->groups; group++, lines += job->group_lines * line_stride)
        scales[group * job->block_rows] =
            quantize_group(precision, zero, (rotated ? buffer : x) + group * width, width,
                           amaxes[group], lines, line_stride);
}

static void prepare_rows(const void *context, int64_t index, void *scratch) {
    const LinearJob *job = context;
    const LinearArgs *args = &job->args;
    const Layer *layer = &args->layer;
    int64_t line_stride = job->block_rows * LINE_BYTES;
    float *copy = scratch, *buffer = copy + layer->depth;
    for (int64_t row = index * PREPARE_ROWS; row < min((index + 1) * PREPARE_ROWS, args->rows);
         row++) {
        const float *x = args->x + (job->sources ? job->sources[row] : row) * args->x_stride;
        int64_t count = layer->inputs;
        if (args->norm.kind != NO_NORM) {
            normalize_row(&args->norm, x, copy, count);
            x = copy;
        }
        if (layer->outliers) {
            if (x != copy) x = memcpy(copy, x, count * sizeof *x);
            take_outliers(layer, copy, job->outliers + row * OUTLIERS);
        }
        if (layer->order) {
            for (int64_t i = 0; i < layer->depth; i++)
                buffer[i] = layer->order[i] < 0 ? 0 : x[layer->order[i]];
            x = buffer, count = layer->depth;
        }
        int64_t first_group = row / job->block_rows * job->groups, slot = row % job->block_rows;
        char *lines = job->lines + first_group * job->group_lines * line_stride + slot * LINE_BYTES;
        GroupScale *scales = job->scales + first_group * job->block_rows + slot;
        if (layer->precision == I8) quantize_row(I8, job, x, count, buffer, lines, scales);
        else if (layer->precision == I16) quantize_row(I16, job, x, count, buffer, lines, scales);
        else
            for (int64_t i = 0; i < layer->depth; i += LANES)
                store((float *)(lines + i / LINE_WORDS * line_stride) + i % LINE_WORDS,
                      load_up_to(x + i, count - i));
    }
}

// Applies the weights' scales, the bias, the activation and the residual.
INLINE void epilogue_rows(Activation activation, const LinearArgs *args, int64_t panel,
                          Floats totals[][2], int64_t rows, float *y, int64_t columns) {
    const Floats *scales = (const Floats *)args->layer.scales + 2 * panel;
    const Floats *bias = (const Floats *)args->layer.bias + 2 * panel;
    bool gated = args->layer.gated, add = args->add_to_y;
    for (int64_t row = 0, stride = args->y_stride; row < rows; row++, y += stride) {
        Floats left = activate(activation, multiply_add(totals[row][0], scales[0], bias[0]));
        Floats right = multiply_add(totals[row][1], scales[1], bias[1]);
        if (gated) left *= right;
        store_up_to(y, add ? left + load_up_to(y, columns) : left, columns);
        if (gated) continue;
        right = activate(activation, right);
        if (add) right += load_up_to(y + LANES, columns - LANES);
        store_up_to(y + LANES, right, columns - LANES);
    }
}

static void epilogue(const LinearArgs *args, int64_t panel, Floats totals[][2], int64_t rows,
                     float *y, int64_t columns) {
    switch (args->layer.activation) {
    case SILU: epilogue_rows(SILU, args, panel, totals, rows, y, columns); break;
    case GELU: epilogue_rows(GELU, args, panel, totals, rows, y, columns); break;
    case GELU_TANH: epilogue_rows(GELU_TANH, args, panel, totals, rows, y, columns); break;
    case QUICK_GELU: epilogue_rows(QUICK_GELU, args, panel, totals, rows, y, columns); break;
    default: epilogue_rows(IDENTITY, args, panel, totals, rows, y, columns);
    }
}

// Adds all of a panel's groups to the totals, a few rows at a time. `tile` is that of the first
// group and row.
INLINE void add_groups(Format format, Precision precision, const LinearJob *job, int64_t rows,
                       Tile first, const float *y) {
    const Layer *layer = &job->args.layer;
    int64_t tiles = divide_up(rows, LINEAR_ROWS), tile_rows = divide_up(rows, tiles);
    int64_t stride = group_bytes(layer), share = group_words(layer) * sizeof(Word) / tiles;
    first.ahead.stride = divide_up(LINE_BYTES, tiles);
    for (int64_t group = 0; group < job->groups; group++, next_group(&first, stride)) {
        const char *ahead = (const char *)first.weights + max(stride, PREFETCH_BYTES);
        for (int64_t back = trailer_bytes(format); back > 0; back -= LINE_BYTES)
            prefetch(ahead + stride - back);
        for (int64_t row = 0; row < rows; row += tile_rows, ahead += share) {
            int64_t count = min(tile_rows, rows - row);
            if (group == job->groups / 2)
                for (int64_t i = row; i < row + count; i++)
                    UNROLLED_FOR (int at = 0; at < PANEL; at += LINE_WORDS)
                        prefetch(y + i * job->args.y_stride + at);
            Tile tile = from_row(first, row);
            tile.ahead.next = ahead;
            WITH_CONSTANT_ROWS(count, LINEAR_ROWS, add_group, format, precision, tile)
        }
    }
}

INLINE void multiply_block(Format format, Precision precision, const LinearJob *job,
                           int64_t index) {
    const LinearArgs *args = &job->args;
    const Layer *layer = &args->layer;
    int64_t block = index / layer->panels, panel = index % layer->panels;
    int64_t first_row = block * job->block_rows,
            rows = min(job->block_rows, args->rows - first_row);
    int64_t column = panel * (layer->gated ? LANES : PANEL);
    float *y = args->y + first_row * args->y_stride + column;

    UNROLLED_FOR (int at = 0; at < PANEL; at += LINE_WORDS) {  // for the epilogue
        prefetch(layer->scales + panel * PANEL + at);
        prefetch(layer->bias + panel * PANEL + at);
    }
    Floats totals[MAX_BLOCK_ROWS][2];
    const char *weights = panel_of(layer, panel);
    if (layer->outliers) {
        for (int64_t at = 0; at < outlier_bytes(layer); at += LINE_BYTES)
            prefetch(weights + PREFETCH_BYTES + at);
        multiply_outliers(weights, job->outliers + first_row * OUTLIERS, rows, totals);
    } else {
        memset(totals, 0, rows * sizeof *totals);
    }
    Tile tile = {
        .weights = (const Ints *)(weights + outlier_bytes(layer)),
        .words = (const Word *)job->lines + first_row * job->groups * job->group_lines * LINE_WORDS,
        .scales = job->scales + first_row * job->groups,
        .totals = totals,
        .lines = job->group_lines,
        .block_rows = job->block_rows,
    };
    if (precision == I8 && uses_amx(layer, rows)) add_groups_on_amx(format, layer, rows, tile);
    else add_groups(format, precision, job, rows, tile, y);
    epilogue(args, panel, totals, rows, y, layer->outputs - column);
}

#define MULTIPLIER(format, precision) \
    static void multiply_##format##_##precision(const void *job, int64_t index, void *scratch) { \
        multiply_block(format, precision, job, index); \
    }

MULTIPLIER(FLOATS, F32)
MULTIPLIER(ROTATED_8, I8)
MULTIPLIER(ROTATED_4, I8)
MULTIPLIER(CODES_8, F32)
MULTIPLIER(CODES_8, I16)
MULTIPLIER(CODES_8, I8)
MULTIPLIER(CODES_4, F32)
MULTIPLIER(CODES_4, I16)
MULTIPLIER(CODES_4, I8)

static Task *const MULTIPLIERS[][3] = {
    [FLOATS] = {multiply_FLOATS_F32},
    [ROTATED_8] = {[I8] = multiply_ROTATED_8_I8},
    [ROTATED_4] = {[I8] = multiply_ROTATED_4_I8},
    [CODES_8] = {multiply_CODES_8_F32, multiply_CODES_8_I16, multiply_CODES_8_I8},
    [CODES_4] = {multiply_CODES_4_F32, multiply_CODES_4_I16, multiply_CODES_4_I8},
};

INLINE int64_t prepared_row_bytes(const Layer *layer) {
    return layer->depth * sizeof(Word) >> layer->precision;
}

// The shared memory that one row takes once it is prepared, and what a thread needs to prepare it.
INLINE int64_t slot_bytes(const Layer *layer) {
    int64_t scales = layer->depth / layer->group * sizeof(GroupScale);
    return prepared_row_bytes(layer) + OUTLIERS * sizeof(float) + scales;
}

INLINE int64_t prepare_bytes(const Layer *layer) {
    return (2 * layer->depth + layer->depth / layer->group) * sizeof(float);
}

// Cuts the rows into blocks. Returns how many there are.
static int64_t plan_blocks(LinearJob *job) {
    const Layer *layer = &job->args.layer;
    int64_t row_bytes = prepared_row_bytes(layer);
    int64_t fitting = max(BLOCK_BYTES / row_bytes / LINEAR_ROWS * LINEAR_ROWS, MAX_BLOCK_ROWS / 2);
    job->block_rows = min(job->args.rows, min(fitting, MAX_BLOCK_ROWS));
    job->groups = layer->depth / layer->group;
    job->group_lines = row_bytes / job->groups / LINE_BYTES;
    return divide_up(job->args.rows, job->block_rows);
}

static void place_slots(LinearJob *job, char *memory, int64_t slots) {
    job->lines = memory;
    job->outliers = (float *)(memory + slots * prepared_row_bytes(&job->args.layer));
    job->scales = (GroupScale *)(job->outliers + slots * OUTLIERS);
}

static Status linear(Pool *pool, const void *context) {
    LinearJob job = {.args = *(const LinearArgs *)context};
    const Layer *layer = &job.args.layer;
    if (!job.args.rows) return OK;
    int64_t blocks = plan_blocks(&job), slots = blocks * job.block_rows;
    char *memory =
        pool_reserve(pool, slots * slot_bytes(layer) + AMX_OVERREAD_BYTES, prepare_bytes(layer));
    if (!memory) return OUT_OF_MEMORY;
    place_slots(&job, memory, slots);
    pool_for(pool, divide_up(job.args.rows, PREPARE_ROWS), prepare_rows, &job);
    pool_for(pool, blocks * layer->panels, MULTIPLIERS[layer->format][layer->precision], &job);
    return OK;
}

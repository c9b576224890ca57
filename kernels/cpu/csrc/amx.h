// Multiplies int8 rows by a panel on AMX's tile registers.
//
// The packed operands are tiles already: a line of 16 rows is one, and so is each side of the
// weights that it multiplies. The integer sums are exact, and are scaled as in group.h, so the
// result is that of the vector kernels to the last bit, and small batches can stay on those.
#pragma once

#include "group_scales.h"

enum {
    AMX_ROWS = 16,     // of a tile register
    MIN_AMX_ROWS = 8,  // a product takes as long for one row as for 16
    // The last tile may reach this far past a block's lines. Those rows' sums are dropped.
    AMX_OVERREAD_BYTES = AMX_ROWS * LINE_BYTES,
};

#ifdef HAS_AMX
// GCC does not know that loading a tile, or the configuration, reads memory.
#define FLUSH_STORES() __asm__ volatile("" ::: "memory")

INLINE bool uses_amx(const Layer *layer, int64_t rows) {
    return layer->amx && rows >= MIN_AMX_ROWS;
}

// Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 the two sides of the weights.
static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} AMX_CONFIG = {
    .palette = 1,
    .row_bytes = {[0 ... 3] = sizeof(Ints), [4 ... 5] = LINE_BYTES, [6 ... 7] = sizeof(Ints)},
    .rows = {[0 ... 5] = AMX_ROWS, [6 ... 7] = LINE_WORDS},
};

// Sums a group for one tile of rows, or two.
INLINE void sum_on_amx(const Ints *bytes, Tile tile, bool two, Ints sums[][2]) {
    FLUSH_STORES();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t line = 0; line < tile.lines; line++, bytes += 2 * LINE_WORDS) {
        const Word *words = tile.words + line * tile.block_rows * LINE_WORDS;
        _tile_loadd(6, bytes, 2 * sizeof(Ints));
        _tile_loadd(4, words, LINE_BYTES);
        _tile_dpbsud(0, 4, 6);
        _tile_loadd(7, bytes + 1, 2 * sizeof(Ints));
        _tile_dpbsud(1, 4, 7);
        if (!two) continue;
        _tile_loadd(5, words + AMX_ROWS * LINE_WORDS, LINE_BYTES);
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0], sizeof *sums);
    _tile_stored(1, &sums[0][1], sizeof *sums);
    if (!two) return;
    _tile_stored(2, &sums[AMX_ROWS][0], sizeof *sums);
    _tile_stored(3, &sums[AMX_ROWS][1], sizeof *sums);
}

INLINE void add_stored_sums(Format format, Ints sums[][2], Tile tile, int64_t rows) {
    ColumnScales columns = column_scales(format, I8, tile);
    for (int64_t row = 0; row < rows; row++) {
        Ints offset = zero_offset(format, tile, row);
        add_sums(format, I8, (Ints[]){sums[row][0] + offset, sums[row][1] + offset}, columns, tile,
                 row);
    }
}

// Adds all of a panel's groups to the totals. Each pair of tiles is scaled while the next is being
// multiplied, since the two use different units.
INLINE void add_groups_on_amx(Format format, const Layer *layer, int64_t rows, Tile first) {
    Ints sums[2][2 * AMX_ROWS][2], unpacked[MAX_4_BIT_GROUP / 4][2];
    Tile waiting = first;
    int64_t waiting_rows = 0, turn = 0, stride = group_bytes(layer);
    int64_t share = divide_up(stride, divide_up(rows, 2 * AMX_ROWS));
    _tile_loadconfig(&AMX_CONFIG);  // in every task, since PyTorch may have set its own
    for (int64_t at = 0; at < layer->depth; at += layer->group, next_group(&first, stride)) {
        const Ints *bytes = weight_bits(format) == 4 ? *unpacked : first.weights;
        for (int64_t step = 0; weight_bits(format) == 4 && step < layer->group / 4; step += 2)
            UNROLLED_FOR (int i = 0; i < 4; i++)
                unpacked[step + i / 2][i % 2] =
                    extract_codes(I8, 4, first.weights[step + i % 2], i / 2);
        const char *ahead = (const char *)first.weights + max(stride, PREFETCH_BYTES);
        for (int64_t row = 0; row < rows; row += 2 * AMX_ROWS, ahead += share, turn ^= 1) {
            sum_on_amx(bytes, from_row(first, row), rows - row > AMX_ROWS, sums[turn]);
            for (int64_t i = 0; i < share; i += LINE_BYTES) prefetch(ahead + i);
            add_stored_sums(format, sums[turn ^ 1], waiting, waiting_rows);
            waiting = from_row(first, row), waiting_rows = min(2 * AMX_ROWS, rows - row);
        }
    }
    add_stored_sums(format, sums[turn ^ 1], waiting, waiting_rows);
    _tile_release();  // or every context switch would save 8 KB of registers
}
#else
INLINE bool uses_amx(const Layer *layer, int64_t rows) { return false; }
INLINE void add_groups_on_amx(Format format, const Layer *layer, int64_t rows, Tile first) {}
#endif

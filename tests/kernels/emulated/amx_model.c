// The kernels with a plain C model of AMX in place of its intrinsics, after Intel's description of
// each instruction. It aborts where the processor would fault.
#include <assert.h>
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

enum { TILES = 8, MAX_ROWS = 16, MAX_ROW_BYTES = 64 };

static _Thread_local struct {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config;
    uint8_t tiles[TILES][MAX_ROWS][MAX_ROW_BYTES];
} state;

__attribute__((visibility("default"))) _Atomic int64_t modelled_products;

static void model_release(void) { memset(&state, 0, sizeof state); }

static void model_configure(const void *config) {
    _Static_assert(sizeof state.config == 64, "");
    model_release();
    memcpy(&state.config, config, sizeof state.config);
    assert(state.config.palette == 1 && !state.config.start_row);
    for (int i = 0; i < 14; i++) assert(!state.config.reserved[i]);
    for (int i = 0; i < 16; i++) {
        int rows = state.config.rows[i], bytes = state.config.row_bytes[i];
        assert(rows <= MAX_ROWS && bytes <= MAX_ROW_BYTES && !rows == !bytes);
        assert(i < TILES || !rows);
    }
}

static int rows_of(int tile) {
    assert(state.config.palette && tile < TILES && state.config.rows[tile]);
    assert(state.config.row_bytes[tile] % 4 == 0);
    return state.config.rows[tile];
}

static void model_zero(int tile) { memset(state.tiles[tile], 0, rows_of(tile) * MAX_ROW_BYTES); }

static void model_load(int tile, const void *base, int64_t stride) {
    model_zero(tile);
    for (int row = 0; row < rows_of(tile); row++)
        memcpy(state.tiles[tile][row], (char *)base + row * stride, state.config.row_bytes[tile]);
}

static void model_store(int tile, void *base, int64_t stride) {
    for (int row = 0; row < rows_of(tile); row++)
        memcpy((char *)base + row * stride, state.tiles[tile][row], state.config.row_bytes[tile]);
}

// TDPBSUD: a's bytes are signed, and b's unsigned.
static void model_multiply(int sums, int a, int b) {
    const uint16_t *row_bytes = state.config.row_bytes;
    assert(sums != a && sums != b && a != b);
    assert(rows_of(sums) == rows_of(a) && row_bytes[a] / 4 == rows_of(b));
    assert(row_bytes[sums] == row_bytes[b]);
    for (int m = 0; m < rows_of(sums); m++)
        for (int k = 0; k < row_bytes[a]; k++)
            for (int n = 0; n < row_bytes[sums] / 4; n++)
                ((int32_t *)state.tiles[sums][m])[n] +=
                    (int8_t)state.tiles[a][m][k] * state.tiles[b][k / 4][4 * n + k % 4];
    modelled_products++;
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig model_configure
#define _tile_release model_release
#define _tile_zero model_zero
#define _tile_loadd model_load
#define _tile_stored model_store
#define _tile_dpbsud model_multiply

#define HAS_AMX
#include VECTOR_SOURCE  // AVX-512's if the host has it, or else the portable one

__attribute__((visibility("default"))) const Kernels *modelled_kernels = &KERNELS;

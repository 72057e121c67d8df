/* Packing a matrix in any format, and multiplying by it. */
#pragma once
#include "floats.h"
#include "int8.h"

static int64_t panel_bytes(const Matrix *m) {
    return m->format >= INT8_BLOCKS ? int8_panel_bytes(m->inputs, m->format)
                                    : m->inputs * PANEL * (m->format == FLOAT32 ? 4 : 2);
}

int64_t mm_packed_bytes(const Matrix *m, int64_t mode) { return panels_of(m, mode) * panel_bytes(m); }

typedef struct {
    const Matrix *m;
    const float *const *rows;
    int64_t mode;
} PackCall;

static void pack_share(void *call) {
    const PackCall *c = call;
    const Matrix *m = c->m;
    FOR_SHARE(p, panels_of(m, c->mode)) {
        char *panel = m->panels + p * panel_bytes(m);
        const float *rows[PANEL];
        for (int column = 0; column < PANEL; column++) {
            const int64_t row = row_in(m, c->mode, p, column);
            rows[column] = row < 0 ? 0 : c->rows[row];
            if (row >= 0 && m->format >= INT8_BLOCKS) pack_int8(rows[column], m->inputs, m->format, panel, column);
        }
        if (m->format < INT8_BLOCKS) pack_floats(rows, m->inputs, m->format, panel);
    }
}

/* Fills the panels, which start as zeros, from the address of each output's weights. */
void mm_pack(const Matrix *m, const float *const *rows, int64_t mode, int64_t threads) {
    omp.parallel(pack_share, &(PackCall){m, rows, mode}, threads, 0);
}

/* Bytes of scratch that a product needs. */
int64_t mm_linear_scratch(const Matrix *m, int64_t rows, int64_t digits) {
    return m->format == INT8_BLOCKS ? int8_rows_bytes(m, rows * digits) : 0;
}

/* This thread's share of y = x W^T; all threads of a parallel region call it. Only 8-bit weights heed `digits`. */
static void product(const Matrix *m, const float *x, float *y, int64_t rows, int mode, int digits, void *scratch) {
    if (m->format == INT8_BLOCKS) blocks_product(m, x, y, rows, digits, mode, scratch);
    else float_product(m, x, y, rows, mode);
}

typedef struct {
    const Matrix *m;
    const float *x;
    float *y;
    int64_t rows, mode, digits;
    void *scratch;
} LinearCall;

static void linear_share(void *call) {
    const LinearCall *c = call;
    product(c->m, c->x, c->y, c->rows, c->mode, c->digits, c->scratch);
}

void mm_linear(const Matrix *m, const float *x, float *y, int64_t rows, int64_t mode, int64_t digits, void *scratch,
               int64_t threads) {
    omp.parallel(linear_share, &(LinearCall){m, x, y, rows, mode, digits, scratch}, threads, 0);
}

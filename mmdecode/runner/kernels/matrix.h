/* A packed matrix, and the last step of a product with one. Mirrored in native.py. */
#pragma once
#include "vectors.h"

enum { FLOAT32, FLOAT16, BFLOAT16, INT8_BLOCKS, INT8_CHANNELS };
enum { STORE, ADD, GATE, GELU, QUICK_GELU }; /* GATE: a panel holds LANES gates and their LANES values */

typedef struct {
    char *panels;
    const float *bias; /* in the panels' order, and padded to whole ones; or null */
    int64_t inputs, outputs, format;
} Matrix;

/* A gated matrix has the gates' rows followed by as many rows of values, and gives one result for each pair. */
INLINE int64_t results_of(const Matrix *m, int mode) { return mode == GATE ? m->outputs / 2 : m->outputs; }
INLINE int64_t results_per_panel(int mode) { return mode == GATE ? LANES : PANEL; }
INLINE int64_t panels_of(const Matrix *m, int mode) { return WHOLE(results_of(m, mode), results_per_panel(mode)); }

/* The row of the weights that a panel's column holds; -1 for padding. */
INLINE int64_t row_in(const Matrix *m, int mode, int64_t panel, int column) {
    const int64_t step = results_per_panel(mode), result = panel * step + column % step;
    return result < results_of(m, mode) ? result + column / step * results_of(m, mode) : -1;
}

/* x * sigmoid(u), where `minus` is -u / ln(2). */
INLINE vec rough_gate(vec x, vec minus) { return x / (1.0f + rough_power((vec)X86(min_ps)(splat(60.0f), minus))); }

INLINE vec activated(vec x, int mode) {
    if (mode == GELU) return rough_gate(x, x * (-2.30220819f - 0.10294324f * x * x));
    if (mode == QUICK_GELU) return rough_gate(x, -2.45546696f * x);
    return x;
}

/* One row's sums in a panel, of which `columns` or more lie inside `y`. */
INLINE void finish(vec low, vec high, float *y, int64_t columns, int mode) {
    if (mode == GATE) return store_some(y, low / (1.0f + exponential(-low)) * high, columns);
    if (mode == ADD) low += load_some(y, columns), high += load_some(y + LANES, columns - LANES);
    store_some(y, activated(low, mode), columns);
    store_some(y + LANES, activated(high, mode), columns - LANES);
}

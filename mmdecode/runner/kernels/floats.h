/* Float32 products with weights that are kept in 16 bits where that is exact. */
#pragma once
#include "matrix.h"

typedef struct {
    const float *x, *bias;
    const char *panel, *ahead; /* `ahead` is prefetched, `pace` bytes per input */
    float *y;
    int64_t inputs, pace, stride, columns, mode;
} Tile;

/* `rows` and `format` are constants after inlining, so the sums live in registers. */
INLINE void tile_of(const Tile *t, vec *sums, const int rows, const int format) {
    vec low[ROWS], high[ROWS];
    const int64_t inputs = t->inputs, pace = t->pace;
    const char *w = t->panel, *ahead = t->ahead;
    const float *x = t->x;
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        low[r] = t->bias ? AT(t->bias) : (vec){0};
        high[r] = t->bias ? AT(t->bias + LANES) : (vec){0};
    }
    for (int64_t k = 0; k < inputs; k++, ahead += pace) {
        vec a, b;
        __builtin_prefetch(ahead, 0, 2);
        if (format == BFLOAT16) { /* each word holds one weight of either half */
            ivec both = *(const ivec *)w;
            a = (vec)(both << 16), b = (vec)(both & -65536);
        } else if (format == FLOAT16) {
            a = WIDEN(w), b = WIDEN(w + 2 * LANES);
        } else {
            __builtin_prefetch(ahead + 64, 0, 2);
            a = AT(w), b = AT(w + 4 * LANES);
        }
        w += PANEL * (format == FLOAT32 ? 4 : 2);
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * inputs + k]);
            low[r] += value * a, high[r] += value * b;
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) sums[2 * r] = low[r], sums[2 * r + 1] = high[r];
}

static void tile(const Tile *t, int rows, int format) {
    vec sums[2 * ROWS];
#define CASE(n)                                                   \
    case n:                                                       \
        if (format == BFLOAT16) tile_of(t, sums, n, BFLOAT16);    \
        else if (format == FLOAT16) tile_of(t, sums, n, FLOAT16); \
        else tile_of(t, sums, n, FLOAT32);                        \
        break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if ROWS > 6
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
    }
    for (int r = 0; r < rows; r++) finish(sums[2 * r], sums[2 * r + 1], t->y + r * t->stride, t->columns, t->mode);
}

/* This thread's share of y = x W^T; all threads of a parallel region call it. */
static void float_product(const Matrix *m, const float *x, float *y, int64_t rows, int mode) {
    const int64_t panels = panels_of(m, mode), line = PANEL * (m->format == FLOAT32 ? 4 : 2);
    const int64_t bytes = m->inputs * line, me = omp.member(), team = omp.team();
    const int64_t step = results_per_panel(mode), stride = results_of(m, mode);
    for (int64_t top = 0; top < rows; top += BLOCK) {
        const int64_t height = MIN(BLOCK, rows - top), sweeps = (height + ROWS - 1) / ROWS;
        for (int64_t p = panels * me / team; p < panels * (me + 1) / team; p++) {
            const char *panel = m->panels + p * bytes;
            for (int64_t s = 0; s < sweeps; s++) {
                const int64_t from = top + height * s / sweeps, to = top + height * (s + 1) / sweeps;
                /* Several sweeps over one panel share out the fetching of the next. */
                const char *ahead = sweeps == 1 ? panel + AHEAD : panel + bytes + bytes * s / sweeps;
                Tile t = {x + from * m->inputs, m->bias ? m->bias + p * PANEL : 0, panel, ahead,
                          y + from * stride + p * step, m->inputs, (line + sweeps - 1) / sweeps,
                          stride, stride - p * step, mode};
                tile(&t, to - from, m->format);
            }
        }
    }
    omp.barrier();
}

typedef struct {
    const float *weights;
    int64_t count, format;
    int fits;
} FitCall;

static void fit_share(void *call) {
    FitCall *c = call;
    const float *weights = c->weights;
    const int64_t count = c->count, format = c->format;
    ivec lost = {0};
    FOR_SHARE(i, WHOLE(count, LANES)) {
        const vec x = load_some(weights + i * LANES, count - i * LANES);
        __builtin_prefetch((const char *)(weights + i * LANES) + AHEAD, 0, 2);
        lost |= format == BFLOAT16 ? (ivec)x & 0xffff
                                   : (vec)X86(cvtph_ps)(X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)) != x;
    }
    if (memcmp(&lost, &(ivec){0}, sizeof(ivec))) __atomic_store_n(&c->fits, 0, __ATOMIC_RELAXED);
}

/* Whether a 16-bit format holds all these weights exactly. */
int64_t mm_fits(const float *weights, int64_t count, int64_t format, int64_t threads) {
    FitCall call = {weights, count, format, 1};
    omp.parallel(fit_share, &call, threads, 0);
    return call.fits;
}

/* One panel from its columns' rows, of which the padding's are null. */
static void pack_floats(const float *const *rows, int64_t inputs, int format, char *panel) {
    uint16_t *halves = (uint16_t *)panel;
    for (int64_t start = 0; start < inputs; start += 64) { /* so that what is written stays in the cache */
        const int64_t stop = MIN(inputs, start + 64);
        for (int column = 0; column < PANEL; column++) {
            const float *row = rows[column];
            if (!row) continue;
            for (int64_t k = stop; k < stop + 64; k += 16) __builtin_prefetch(row + k);
            if (format == FLOAT32) {
                for (int64_t k = start; k < stop; k++) ((float *)panel)[k * PANEL + column] = row[k];
            } else if (format == FLOAT16) {
                for (int64_t k = start; k < stop; k++)
                    halves[k * PANEL + column] = _cvtss_sh(row[k], _MM_FROUND_TO_NEAREST_INT);
            } else {
                uint16_t *place = halves + column % LANES * 2 + column / LANES;
#pragma GCC unroll 8
                for (int64_t k = start; k < stop; k++) place[k * PANEL] = ((const uint16_t *)row)[2 * k + 1];
            }
        }
    }
}

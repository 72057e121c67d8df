/* A vision encoder's norm, 8-bit product, activation and second product in one call; and its float32 GELU. */
#pragma once
#include "int8.h"

#define HEIGHT 48 /* tokens that a thread takes through all steps, while they are in its cache */

enum { NO_NORM, LAYER_NORM, RMS_NORM };

/* Mirrored in chains.py. */
typedef struct {
    Matrix first, second; /* INT8_CHANNELS; the second may have no panels */
    const float *norm_weight, *norm_bias;
    int64_t norm, mode; /* the mode ends the first product */
    double epsilon;
} Chain;

static void normalise(const Chain *c, const float *x, float *y) {
    const int64_t size = c->first.inputs;
    vec sum = {0}, squares = {0};
    for (int64_t i = 0; c->norm == LAYER_NORM && i < size; i += LANES) sum += load_some(x + i, size - i);
    const float mean = total(sum) / size;
    for (int64_t i = 0; i < size; i += LANES) AT(y + i) = load_some(x + i, size - i) - mean;
    for (int64_t i = 0; i < size; i += LANES) squares += load_some(y + i, size - i) * load_some(y + i, size - i);
    const float scale = 1.0f / sqrtf(total(squares) / size + (float)c->epsilon);
    for (int64_t i = 0; i < size; i += LANES)
        AT(y + i) = AT(y + i) * scale * load_some(c->norm_weight + i, size - i) + load_some(c->norm_bias + i, size - i);
}

INLINE int64_t chain_floats(const Chain *c) { return WHOLE(c->first.inputs + HEIGHT * c->second.inputs, 16) * 16 + 16; }

/* Bytes of scratch per thread. */
int64_t mm_chain_scratch(const Chain *c) {
    return chain_floats(c) * sizeof(float) +
           int8_rows_bytes(c->second.inputs > c->first.inputs ? &c->second : &c->first, HEIGHT);
}

static void run_chain(const Chain *c, const float *x, float *y, int64_t tokens, float *inner) {
    const Matrix *first = &c->first, *second = &c->second;
    float *normed = inner + HEIGHT * second->inputs;
    Block *rows = (Block *)(inner + chain_floats(c));
    for (int64_t t = 0; t < tokens; t++, x += first->inputs) {
        if (c->norm) normalise(c, x, normed);
        quantise_token(c->norm ? normed : x, first->inputs, row_of(rows, t, first));
    }
    clear_last_group(first, rows, tokens);
    int8_panels(first, rows, second->panels ? inner : y, tokens, 1, c->mode, 0, panels_of(first, c->mode));
    if (!second->panels) return;
    for (int64_t t = 0; t < tokens; t++)
        quantise_token(inner + t * second->inputs, second->inputs, row_of(rows, t, second));
    clear_last_group(second, rows, tokens);
    int8_panels(second, rows, y, tokens, 1, STORE, 0, panels_of(second, STORE));
}

typedef struct {
    const Chain *chain;
    const float *x;
    float *y;
    char *scratch;
    int64_t tokens, taken;
} ChainCall;

/* Threads take tokens as they become free, and fewer towards the end, since shared cores run at uneven speeds. */
static void chain_share(void *argument) {
    ChainCall *call = argument;
    const Chain *c = call->chain;
    const int64_t outputs = c->second.panels ? c->second.outputs : results_of(&c->first, c->mode);
    float *scratch = (float *)(call->scratch + omp.member() * mm_chain_scratch(c));
    for (;;) {
        const int64_t left = call->tokens - __atomic_load_n(&call->taken, __ATOMIC_RELAXED);
        const int64_t height = MIN(HEIGHT, MAX(1, WHOLE(left, omp.team() * TOKEN_ROWS)) * TOKEN_ROWS);
        const int64_t top = __atomic_fetch_add(&call->taken, height, __ATOMIC_RELAXED);
        if (top >= call->tokens) return;
        run_chain(c, call->x + top * c->first.inputs, call->y + top * outputs, MIN(height, call->tokens - top),
                  scratch);
    }
}

void mm_chain(const Chain *c, const float *x, float *y, int64_t tokens, char *scratch, int64_t threads) {
    omp.parallel(chain_share, &(ChainCall){c, x, y, scratch, tokens, 0}, threads, 0);
}

typedef struct {
    const float *x;
    float *y;
    int64_t vectors;
} GeluCall;

static void gelu_share(void *call) {
    const GeluCall c = *(GeluCall *)call;
    FOR_SHARE(i, c.vectors) {
        const vec v = AT(c.x + i * LANES);
        AT(c.y + i * LANES) = v / (1.0f + exponential(-1.59576912f * (v + 0.044715f * v * v * v)));
    }
}

/* GELU's tanh form, as x * sigmoid(2u), over `count` floats in whole vectors. */
void mm_gelu(const float *x, float *y, int64_t count, int64_t threads) {
    omp.parallel(gelu_share, &(GeluCall){x, y, count / LANES}, threads, 0);
}

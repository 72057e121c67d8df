/* Whole Llama layers over a few tokens. The structures are mirrored in fused.py. */
#pragma once
#include "attention.h"
#include "linear.h"

typedef struct {
    Matrix qkv, out, gate_up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm; /* all but mlp_norm may be null */
    int64_t heads, kv_heads, head_size;
    double epsilon, scale;
} Layer;

/* A token's sequence in the cache. Keys and values are [kv_heads][capacity][head_size]; distances count floats. */
typedef struct {
    float *keys; /* in the step's first layer */
    int64_t to_layer, to_values, to_head;
    int64_t entry; /* where the token's own key and value go */
    int64_t last_seen; /* of the entries; in a wave, it may come after the token's own */
} Place;

typedef struct {
    int64_t tokens, width, threads;
    const Place *places;        /* [tokens] */
    const float *cos, *sin;     /* [tokens][head_size] */
    const float *mask;          /* [tokens][width], additive */
    float *scratch;
} Step;

static void rms_norm(const float *x, const float *weight, float *y, int64_t size, float epsilon) {
    vec squares = {0};
    for (int64_t i = 0; i < size; i += LANES) squares += AT(x + i) * AT(x + i);
    const float scale = 1.0f / sqrtf(total(squares) / size + epsilon);
    for (int64_t i = 0; i < size; i += LANES) AT(y + i) = AT(weight + i) * (AT(x + i) * scale);
}

void mm_rms_norm(const float *x, const float *weight, float *y, int64_t rows, int64_t size, double epsilon) {
    for (int64_t r = 0; r < rows; r++) rms_norm(x + r * size, weight, y + r * size, size, epsilon);
}

static void rotate(const float *x, const float *cos, const float *sin, float *restrict y, int64_t size) {
    const int64_t half = size / 2;
    int64_t i = 0;
    for (; i + LANES <= half; i += LANES) {
        AT(y + i) = AT(x + i) * AT(cos + i) - AT(x + i + half) * AT(sin + i);
        AT(y + i + half) = AT(x + i + half) * AT(cos + i + half) + AT(x + i) * AT(sin + i + half);
    }
    for (; i < half; i++) {
        y[i] = x[i] * cos[i] - x[i + half] * sin[i];
        y[i + half] = x[i + half] * cos[i + half] + x[i] * sin[i + half];
    }
}

/* Dot products of one query with LANES consecutive keys. */
INLINE vec dots(const float *query, const float *keys, const int64_t size) {
    vec sums[LANES] = {{0}};
    for (int64_t i = 0; i < size; i += LANES)
#pragma GCC unroll 16
        for (int j = 0; j < LANES; j++) sums[j] += AT(query + i) * AT(keys + j * size + i);
#pragma GCC unroll 4
    for (int n = LANES / 2; n; n /= 2)
#pragma GCC unroll 8
        for (int j = 0; j < n; j++) sums[j] = pair_sums(sums[2 * j], sums[2 * j + 1]);
    return sums[0];
}

/* Memory to fetch while a head is worked out: `pace` floats per key in either of its two sweeps. */
typedef struct {
    const float *first, *second;
    int64_t pace;
} Ahead;

INLINE void fetch(const float *from, int64_t floats) {
    for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(from + i, 0, 2);
}

/* One head of one token. `count` is rounded up to whole vectors; the mask hides the excess. */
INLINE void attend_of(const float *query, const float *keys, const float *values, const float *mask, int64_t count,
                      float scale, float *weights, float *out, Ahead ahead, const int64_t size) {
    for (int64_t j = 0; j < count; j += LANES) {
        fetch(ahead.first + j * ahead.pace, LANES * ahead.pace);
        AT(weights + j) = dots(query, keys + j * size, size) * scale + AT(mask + j);
    }
    const float share = 1.0f / exponentiate(weights, count);
    for (int64_t i = 0; i < size; i += 4 * LANES) {
        const int parts = MIN(4, (size - i) / LANES);
        vec even[4] = {{0}}, odd[4] = {{0}};
        for (int64_t j = 0; j < count; j += 2) {
            if (!i) fetch(ahead.second + j * ahead.pace, 2 * ahead.pace);
#pragma GCC unroll 4
            for (int c = 0; c < parts; c++) {
                even[c] += weights[j] * AT(values + j * size + i + c * LANES);
                odd[c] += weights[j + 1] * AT(values + (j + 1) * size + i + c * LANES);
            }
        }
#pragma GCC unroll 4
        for (int c = 0; c < parts; c++) AT(out + i + c * LANES) = (even[c] + odd[c]) * share;
    }
}

static void attend(const float *query, const float *keys, const float *values, const float *mask, int64_t count,
                   float scale, float *weights, float *out, Ahead ahead, int64_t size) {
    if (size == 64) attend_of(query, keys, values, mask, count, scale, weights, out, ahead, 64);
    else if (size == 128) attend_of(query, keys, values, mask, count, scale, weights, out, ahead, 128);
    else attend_of(query, keys, values, mask, count, scale, weights, out, ahead, size);
}

/* The parts of a step's scratch. */
typedef struct {
    float *normed, *qkv, *queries, *mixed, *inner, *weights, *bytes;
} Room;

INLINE Room room_of(const Layer *l, const Step *s) {
    Room r = {s->scratch};
    r.qkv = r.normed + s->tokens * l->qkv.inputs;
    r.queries = r.qkv + s->tokens * l->qkv.outputs;
    r.mixed = r.queries + s->tokens * l->out.inputs;
    r.inner = r.mixed + s->tokens * l->out.inputs;
    r.weights = r.inner + s->tokens * l->down.inputs;
    r.bytes = r.weights + s->threads * s->width;
    return r;
}

/* Floats of scratch that a layer needs. */
int64_t mm_scratch(const Layer *l, const Step *s) {
    const Matrix *wider = l->qkv.inputs > l->out.inputs ? &l->qkv : &l->out;
    const Matrix *widest = wider->inputs > l->down.inputs ? wider : &l->down;
    return s->tokens * (l->qkv.inputs + l->qkv.outputs + 2 * l->out.inputs + l->down.inputs) + s->threads * s->width +
           mm_linear_scratch(widest, s->tokens, EXACT_DIGITS) / sizeof(float);
}

INLINE float *keys_of(const Place *p, int64_t layer, int64_t head) {
    return p->keys + layer * p->to_layer + head * p->to_head;
}

/* This thread's share of attention. Key heads are outermost, so that it meets the same keys again while they are in
 * its cache. Meanwhile, the query heads that share them also share out the fetching of the next keys and values. */
static void attend_all(const Layer *l, const Step *s, int64_t layer, const float *queries, float *mixed,
                       float *weights) {
    const int64_t n = s->tokens, d = l->head_size, group = l->heads / l->kv_heads, pace = (d + group - 1) / group;
    const int64_t me = omp.member(), team = omp.team();
    const int64_t begin = n * l->heads * me / team, end = n * l->heads * (me + 1) / team;
    for (int64_t job = begin; job < end; job++) {
        const int64_t pair = job / group, member = job % group, g = pair / n, t = pair % n;
        const Place *p = s->places + t, *next = s->places + (pair + 1) % n;
        const float *keys = keys_of(p, layer, g), *values = keys + p->to_values;
        const int64_t head = (t * l->heads + g * group + member) * d, count = (p->last_seen / LANES + 1) * LANES;
        Ahead ahead = {values, values, job == begin ? d : 0}; /* nothing has fetched the first job's own values */
        if (job > begin && (pair + 1) * group < end) {
            const float *share = keys_of(next, layer, (pair + 1) / n) + member * count * pace;
            ahead = (Ahead){share, share + next->to_values, pace};
        }
        attend(queries + head, keys, values, s->mask + t * s->width, count, l->scale, weights + me * s->width,
               mixed + head, ahead, d);
    }
    omp.barrier();
}

/* Like `product`, the next three do this thread's share, and all threads of a parallel region call them. */

static void project(const Layer *l, const Step *s, const float *hidden, float *qkv, int digits) {
    const int64_t size = l->qkv.inputs;
    const Room r = room_of(l, s);
    if (l->attention_norm) {
        FOR_SHARE(t, s->tokens) rms_norm(hidden + t * size, l->attention_norm, r.normed + t * size, size, l->epsilon);
        omp.barrier();
    }
    product(&l->qkv, l->attention_norm ? r.normed : hidden, qkv, s->tokens, STORE, digits, r.bytes);
}

static void feed_forward(const Layer *l, const Step *s, float *hidden, const float *mixed, int digits) {
    const int64_t n = s->tokens, size = l->qkv.inputs;
    const Room r = room_of(l, s);
    product(&l->out, mixed, hidden, n, ADD, digits, r.bytes);
    FOR_SHARE(t, n) rms_norm(hidden + t * size, l->mlp_norm, r.normed + t * size, size, l->epsilon);
    omp.barrier();
    product(&l->gate_up, r.normed, r.inner, n, GATE, digits, r.bytes);
    product(&l->down, r.inner, hidden, n, ADD, digits, r.bytes);
}

/* Norms and rotates one of a token's query or key heads. */
INLINE void position(const Layer *l, const Step *s, int64_t token, int64_t head, float *x, float *y) {
    const int64_t d = l->head_size;
    const float *norm = head < l->heads ? l->query_norm : l->key_norm;
    if (norm) rms_norm(x, norm, x, d, l->epsilon);
    rotate(x, s->cos + token * d, s->sin + token * d, y, d);
}

static void run_layer(const Layer *l, const Step *s, float *hidden, int64_t layer, int digits) {
    const int64_t d = l->head_size, heads = l->heads, kv = l->kv_heads;
    const Room r = room_of(l, s);
    project(l, s, hidden, r.qkv, digits);
    FOR_SHARE(job, s->tokens * (heads + kv)) {
        const int64_t t = job / (heads + kv), h = job % (heads + kv);
        float *x = r.qkv + t * l->qkv.outputs + h * d, *y = r.queries + (t * heads + h) * d;
        if (h >= heads) {
            const Place *p = s->places + t;
            y = keys_of(p, layer, h - heads) + p->entry * d;
            memcpy(y + p->to_values, x + kv * d, d * sizeof(float));
        }
        position(l, s, t, h, x, y);
    }
    omp.barrier();
    attend_all(l, s, layer, r.queries, r.mixed, r.weights);
    feed_forward(l, s, hidden, r.mixed, digits);
}

typedef struct {
    const Layer *layers;
    const Step *step;
    float *hidden;
    int64_t count, first;
} LayersCall;

static void layers_share(void *call) {
    const LayersCall *c = call;
    for (int64_t i = 0; i < c->count; i++) run_layer(c->layers + i, c->step, c->hidden, c->first + i, EXACT_DIGITS);
}

/* `count` layers in a row, on `hidden` [tokens][size] in place. `first` counts from the step's first layer. */
void mm_layers(const Layer *layers, int64_t count, const Step *s, float *hidden, int64_t first) {
    omp.parallel(layers_share, &(LayersCall){layers, s, hidden, count, first}, s->threads, 0);
}

/* A prompt's pass attends by itself, so it takes a layer in two halves. Its step has no places and no mask. */
typedef struct {
    const Layer *layer;
    const Step *step;
    float *hidden, *heads;
    int64_t digits;
} HalfCall;

static void before_share(void *call) {
    const HalfCall *c = call;
    const Layer *l = c->layer;
    const int64_t d = l->head_size, rotated = l->heads + l->kv_heads;
    float *qkv = room_of(l, c->step).qkv;
    project(l, c->step, c->hidden, qkv, c->digits);
    FOR_SHARE(t, c->step->tokens) {
        float *x = qkv + t * l->qkv.outputs, *y = c->heads + t * l->qkv.outputs;
        for (int64_t h = 0; h < rotated; h++) position(l, c->step, t, h, x + h * d, y + h * d);
        memcpy(y + rotated * d, x + rotated * d, l->kv_heads * d * sizeof(float));
    }
}

static void after_share(void *call) {
    const HalfCall *c = call;
    feed_forward(c->layer, c->step, c->hidden, c->heads, c->digits);
}

/* Each token's queries, keys and values, side by side in `heads`. */
void mm_before_attention(const Layer *l, const Step *s, float *hidden, float *heads, int64_t digits) {
    omp.parallel(before_share, &(HalfCall){l, s, hidden, heads, digits}, s->threads, 0);
}

/* The rest of the layer, on `hidden` in place. */
void mm_after_attention(const Layer *l, const Step *s, float *hidden, float *mixed, int64_t digits) {
    omp.parallel(after_share, &(HalfCall){l, s, hidden, mixed, digits}, s->threads, 0);
}

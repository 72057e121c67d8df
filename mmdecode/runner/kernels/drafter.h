/* A level of a drafter's tree in one call, and its likeliest tokens in another. The structures are mirrored in
 * drafter.py. Between a target's passes the caches are cold, and each operator that Python calls costs tens of
 * microseconds: more in all than a small drafter's arithmetic. */
#pragma once
#include "decoder.h"

typedef struct {
    Matrix fc, head;
    const Layer *layer;
    const float *cos, *sin; /* [positions][head_size] */
    int64_t digits, threads;
} Drafter;

typedef struct {
    Place place;
    int64_t position;
    int64_t settled;    /* it sees this many entries, */
    uint64_t ancestors; /* and those after them whose bits are set */
    int64_t state;      /* its row of the states */
    int64_t result;     /* its row of the outputs; -1 for none */
} Slot;

typedef struct {
    const Drafter *drafter;
    const Slot *slots;
    int64_t count, results, width;
    const float *embeds, *states;
    float *outputs, *logits; /* the logits may be null */
    float *scratch;
} Level;

typedef struct {
    float *joined, *hidden, *cos, *sin, *mask, *rest;
    Place *places;
} LevelRoom;

INLINE LevelRoom level_room(const Level *v) {
    const int64_t n = v->count, size = v->drafter->fc.outputs, head = v->drafter->layer->head_size;
    LevelRoom r = {.places = (Place *)v->scratch};
    r.joined = (float *)(r.places + n);
    r.hidden = r.joined + 2 * n * size;
    r.cos = r.hidden + n * size;
    r.sin = r.cos + n * head;
    r.mask = r.sin + n * head;
    r.rest = r.mask + n * v->width;
    return r;
}

/* Floats of scratch that a level needs. The products before and after the layer use the layer's. */
int64_t mm_level_scratch(const Level *v) {
    const Drafter *d = v->drafter;
    const int64_t own = sizeof(Place) / sizeof(float) + 3 * d->fc.outputs + 2 * d->layer->head_size + v->width;
    const int64_t joining = mm_linear_scratch(&d->fc, v->count, d->digits) / sizeof(float);
    return v->count * own + MAX(joining, mm_scratch(d->layer, &(Step){v->count, v->width, d->threads}));
}

static void lay_out(const Level *v, const LevelRoom *r, int64_t t) {
    const Drafter *d = v->drafter;
    const Slot *s = v->slots + t;
    const int64_t size = d->fc.outputs, head = d->layer->head_size;
    r->places[t] = s->place;
    memcpy(r->joined + 2 * t * size, v->embeds + t * size, size * sizeof(float));
    memcpy(r->joined + (2 * t + 1) * size, v->states + s->state * size, size * sizeof(float));
    memcpy(r->cos + t * head, d->cos + s->position * head, head * sizeof(float));
    memcpy(r->sin + t * head, d->sin + s->position * head, head * sizeof(float));
    for (int64_t j = 0, node = -s->settled; j < v->width; j++, node++)
        r->mask[t * v->width + j] = node < 0 || (node < 64 && s->ancestors >> node & 1) ? 0.0f : HIDDEN;
}

static void level_share(void *call) {
    const Level *v = call;
    const Drafter *d = v->drafter;
    const LevelRoom r = level_room(v);
    const Step step = {v->count, v->width, d->threads, r.places, r.cos, r.sin, r.mask, r.rest};
    const int64_t size = d->fc.outputs;
    FOR_SHARE(t, v->count) lay_out(v, &r, t);
    omp.barrier();
    product(&d->fc, r.joined, r.hidden, v->count, STORE, d->digits, r.rest);
    run_layer(d->layer, &step, r.hidden, 0, d->digits);
    FOR_SHARE(t, v->count)
        if (v->slots[t].result >= 0)
            memcpy(v->outputs + v->slots[t].result * size, r.hidden + t * size, size * sizeof(float));
    omp.barrier();
    if (v->logits) product(&d->head, v->outputs, v->logits, v->results, STORE, d->digits, r.rest);
}

void mm_level(const Level *v) { omp.parallel(level_share, (void *)v, v->drafter->threads, 0); }

typedef struct {
    const float *logits;       /* [rows][width] */
    const float *const *noise; /* per row, by token; it or any of them may be null */
    const int64_t *ids;        /* [width] each column's token; null if that is itself */
    int64_t rows, width, count, threads;
    double sharpness;
    float *scratch; /* [rows][width, in whole vectors] */
    float *chances;  /* [rows][count] */
    int64_t *tokens; /* [rows][count] */
} Choice;

/* Keeps the best `count` in falling order. They start as zeros, so that nothing impossible or NaN gets in. */
INLINE void insert(float *chances, int64_t *tokens, int64_t count, float chance, int64_t token) {
    int64_t at = count - 1;
    for (; at && chances[at - 1] < chance; at--) chances[at] = chances[at - 1], tokens[at] = tokens[at - 1];
    chances[at] = chance, tokens[at] = token;
}

static void choose_row(const Choice *c, int64_t row) {
    const int64_t whole = WHOLE(c->width, LANES) * LANES, count = c->count;
    const float *noise = c->noise ? c->noise[row] : 0, sharpness = c->sharpness;
    float *scores = c->scratch + row * whole, *chances = c->chances + row * count;
    int64_t *tokens = c->tokens + row * count;
    memcpy(scores, c->logits + row * c->width, c->width * sizeof(float));
    for (int64_t j = c->width; j < whole; j++) scores[j] = HIDDEN;
    for (int64_t j = 0; noise && j < c->width; j++) scores[j] += noise[c->ids ? c->ids[j] : j];
    for (int64_t j = 0; j < whole; j += LANES) AT(scores + j) *= sharpness;
    const float sum = exponentiate(scores, whole);
    for (int64_t k = 0; k < count; k++) chances[k] = 0, tokens[k] = 0;
    for (int64_t j = 0; j < whole; j += LANES) {
        if (!ANY(AT(scores + j) > chances[count - 1])) continue;
        for (int64_t k = j; k < MIN(j + LANES, c->width); k++)
            if (scores[k] > chances[count - 1]) insert(chances, tokens, count, scores[k], c->ids ? c->ids[k] : k);
    }
    for (int64_t k = 0; k < count; k++) chances[k] /= sum;
}

static void choice_share(void *call) {
    const Choice *c = call;
    FOR_SHARE(row, c->rows) choose_row(c, row);
}

/* The likeliest tokens of each row under softmax(sharpness * (logits + noise)). */
void mm_likeliest(const Choice *c) { omp.parallel(choice_share, (void *)c, c->threads, 0); }

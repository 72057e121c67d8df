/* Float32 attention for many queries, with keys and values packed like weights.
 *
 * A query's result is summed key by key, so it is the same to the bit whatever other queries and hidden keys there are.
 */
#pragma once
#include "floats.h"

/* [batch][heads][tokens][size], by the floats between neighbours. Mirrored in flash.py, as is the next. */
typedef struct {
    const float *data;
    int64_t to_batch, to_head, to_token;
} Heads;

typedef struct {
    Heads query, key, value;
    const float *bias;      /* [batch][keys], added to the scores; or null */
    const uint8_t *visible; /* [queries][keys]; or null */
    float *out;             /* [batch][queries][heads][size] */
    char *scratch;
    int64_t batch, heads, kv_heads, queries, keys, size, causal, threads;
    double scale;
} Attention;

INLINE const float *head_of(const Heads *h, int64_t batch, int64_t head) {
    return h->data + batch * h->to_batch + head * h->to_head;
}

/* Turns `count` scores, in whole vectors, into softmax weights times the returned sum. */
static float exponentiate(float *scores, int64_t count) {
    vec top = splat(HIDDEN), sum = {0};
    for (int64_t j = 0; j < count; j += LANES) top = larger(top, AT(scores + j));
    for (int n = LANES; n > 1; n /= 2) top = larger(PICK(top, top, EVEN), PICK(top, top, ODD));
    for (int64_t j = 0; j < count; j += LANES) sum += AT(scores + j) = exponential(AT(scores + j) - top);
    return total(sum);
}

/* Whole panels, and never a large power of two: rows that far apart would evict each other from the cache. */
INLINE int64_t padded(int64_t tokens) { return (WHOLE(tokens, PANEL) | (tokens > 128)) * PANEL; }

/* Bytes of scratch per thread. */
int64_t mm_attention_scratch(const Attention *a) {
    return sizeof(float) * (padded(a->keys) * (2 * a->size + PANEL + ROWS + 1) + ROWS * a->size);
}

/* One more than the last key that a query sees. */
static int64_t horizon(const Attention *a, int64_t query) {
    int64_t count = a->causal ? query + 1 : a->keys;
    while (a->visible && count > 1 && !a->visible[query * a->keys + count - 1]) count--;
    return count;
}

static void pack_head(const Attention *a, int64_t batch, int64_t head, float *keys, float *values, float *bias) {
    const float *key = head_of(&a->key, batch, head), *value = head_of(&a->value, batch, head), scale = a->scale;
    const int64_t size = a->size, length = padded(a->keys);
    memset(keys, 0, length * (2 * size + PANEL + 1) * sizeof(float));
    for (int64_t j = 0; j < a->keys; j++, key += a->key.to_token, value += a->value.to_token) {
        for (int64_t c = 0; c < size; c++) keys[(j / PANEL * size + c) * PANEL + j % PANEL] = key[c] * scale;
        for (int64_t c = 0; c < size; c += PANEL)
            memcpy(values + c * length + j * PANEL, value + c, MIN(PANEL, size - c) * sizeof(float));
        if (a->bias) bias[j] = MAX(a->bias[batch * a->keys + j], HIDDEN);
    }
}

static void attention_share(void *call) {
    const Attention *a = call;
    const int64_t size = a->size, length = padded(a->keys), row = a->heads * size, group = a->heads / a->kv_heads;
    const int64_t sweeps = WHOLE(a->queries, ROWS);
    float *keys = (float *)(a->scratch + omp.member() * mm_attention_scratch(a)), *values = keys + length * size;
    float *bias = values + length * (size + PANEL), *weights = bias + length, *queries = weights + ROWS * length;
    int64_t packed = -1;
    FOR_SHARE(job, a->batch * a->heads * sweeps) {
        const int64_t batch = job / sweeps / a->heads, head = job / sweeps % a->heads, top = job % sweeps * ROWS;
        if (packed != job / sweeps / group) pack_head(a, batch, head / group, keys, values, bias);
        packed = job / sweeps / group;
        const int rows = MIN(ROWS, a->queries - top);
        float *y = a->out + (batch * a->queries + top) * row + head * size, shares[ROWS];
        int64_t seen[ROWS], reach = 0;
        for (int r = 0; r < rows; r++) {
            memcpy(queries + r * size, head_of(&a->query, batch, head) + (top + r) * a->query.to_token,
                   size * sizeof(float));
            seen[r] = horizon(a, top + r);
            reach = MAX(reach, padded(seen[r]));
        }
        for (int64_t j = 0; j < reach; j += PANEL) {
            const char *panel = (char *)(keys + j * size);
            tile(&(Tile){queries, bias + j, panel, panel, weights + j, size, 0, reach, PANEL, STORE}, rows, FLOAT32);
        }
        for (int r = 0; r < rows; r++) {
            float *scores = weights + r * reach;
            for (int64_t j = 0; a->visible && j < seen[r]; j++)
                if (!a->visible[(top + r) * a->keys + j]) scores[j] = HIDDEN;
            for (int64_t j = seen[r]; j < reach; j++) scores[j] = HIDDEN;
            shares[r] = 1.0f / exponentiate(scores, reach);
        }
        for (int64_t c = 0; c < size; c += PANEL) {
            const char *panel = (char *)(values + c * length);
            tile(&(Tile){weights, 0, panel, panel, y + c, reach, 0, row, size - c, STORE}, rows, FLOAT32);
        }
        for (int r = 0; r < rows; r++)
            for (int64_t c = 0; c < size; c += LANES)
                store_some(y + r * row + c, load_some(y + r * row + c, size - c) * shares[r], size - c);
    }
}

void mm_attention(Attention *a) { omp.parallel(attention_share, a, a->threads, 0); }

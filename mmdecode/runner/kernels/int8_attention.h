/* An encoder's attention with both products in 8 bits, after SageAttention (Zhang et al., arXiv 2410.02367).
 *
 * Queries take the place of weights, one in each lane, so that the softmax never adds across lanes. What all queries,
 * keys or values have in common is taken out before rounding, and put back exactly. Scores are in powers of two.
 */
#pragma once
#include "attention.h"
#include "int8.h"

#define KEYS 64              /* keys whose weights share a scale */
#define AT_ONCE (LANES / 2)  /* keys, or dimensions of the values, that are multiplied at once */
#define WIDEST 256           /* head */
#define TOKENS_AHEAD 8       /* a head's rows lie too far apart for the CPU to foresee */
#define APART static __attribute__((noinline)) /* so that its sums have the registers to themselves */
#define LOG2_E 1.44269504f
#define LOG2_PEAK (NARROW == 127 ? 7.985f : 6.975f) /* of the byte that stands for the largest weight */

typedef struct {
    float scale, bias;
    int32_t start;
} Key;

/* One head's keys and values. `width` is its size in whole blocks. */
typedef struct {
    int64_t width, length;
    Key *keys;
    int8_t *key_bytes;    /* [length][width] */
    int32_t *value_bytes; /* [length / 4][width], four keys to a word */
    float query_mean[WIDEST], value_centre[WIDEST], value_scale[WIDEST];
} Head;

/* Bytes of scratch per thread. */
int64_t mm_int8_attention_scratch(const Attention *a) {
    return WHOLE(a->keys, KEYS) * KEYS * (2 * WHOLE(a->size, SPAN) * SPAN + sizeof(Key));
}

INLINE ivec four_bytes(const ivec *x) { return x[0] | x[1] << 8 | x[2] << 16 | x[3] << 24; }

static void mean_of(const float *x, int64_t stride, int64_t tokens, int64_t size, float *mean) {
    memset(mean, 0, WIDEST * sizeof(float));
    for (int64_t j = 0; j < tokens; j++)
        for (int64_t c = 0; c < size; c += LANES) {
            __builtin_prefetch(x + (j + TOKENS_AHEAD) * stride + c);
            AT(mean + c) += load_some(x + j * stride + c, size - c);
        }
    for (int64_t c = 0; c < size; c += LANES) AT(mean + c) /= (float)tokens;
}

static void quantise_keys(const Attention *a, const float *key, const float *bias, Head *h) {
    float mean[WIDEST], centred[WIDEST];
    const float scale = a->scale * LOG2_E;
    mean_of(key, a->key.to_token, a->keys, a->size, mean);
    for (int64_t j = 0; j < a->keys; j++, key += a->key.to_token) {
        vec shared = {0}, sum = {0};
        for (int64_t c = 0; c < h->width; c += LANES) {
            AT(centred + c) = load_some(key + c, a->size - c) - AT(mean + c);
            shared += AT(centred + c) * AT(h->query_mean + c);
        }
        const float own = magnitude(centred, h->width) / 127;
        for (int64_t c = 0; c < h->width; c += LANES) {
            const ivec digit = rounded(AT(centred + c) * inverse(own));
            store_bytes(h->key_bytes + j * h->width + c, digit);
            sum += floats(digit);
        }
        const float given = bias ? MAX(bias[j], HIDDEN) * LOG2_E : 0;
        h->keys[j] = (Key){own * scale, total(shared) * scale + given, (int32_t)(-(NARROW + 1.0f) * total(sum))};
    }
    for (int64_t j = a->keys; j < h->length; j++) h->keys[j] = (Key){0, 2 * HIDDEN, 0};
}

static void quantise_values(const Attention *a, const float *value, Head *h) {
    const int64_t stride = a->value.to_token, size = a->size;
    vec least[WIDEST / LANES], most[WIDEST / LANES], factor[WIDEST / LANES];
    for (int64_t c = 0; c < size; c += LANES) least[c / LANES] = most[c / LANES] = load_some(value + c, size - c);
    for (int64_t j = 1; j < a->keys; j++)
        for (int64_t c = 0; c < size; c += LANES) {
            const vec x = load_some(value + j * stride + c, size - c);
            __builtin_prefetch(value + (j + TOKENS_AHEAD) * stride + c);
            least[c / LANES] = (vec)X86(min_ps)(least[c / LANES], x);
            most[c / LANES] = (vec)X86(max_ps)(most[c / LANES], x);
        }
    for (int64_t c = 0; c < size; c += LANES) {
        AT(h->value_centre + c) = (most[c / LANES] + least[c / LANES]) / 2;
        AT(h->value_scale + c) = (most[c / LANES] - least[c / LANES]) / 254;
        factor[c / LANES] = 1.0f / larger(AT(h->value_scale + c), splat(1e-30f));
    }
    for (int64_t j = 0; j < h->length; j += 4)
        for (int64_t c = 0; c < size; c += LANES) {
            ivec bytes[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                const vec x =
                    load_some(value + MIN(j + i, a->keys - 1) * stride + c, size - c) - AT(h->value_centre + c);
                const vec within = (vec)X86(min_ps)(splat(127), (vec)X86(max_ps)(splat(-127), x * factor[c / LANES]));
                bytes[i] = rounded(within) & 255;
            }
            *(ivec *)(h->value_bytes + j / 4 * h->width + c) = four_bytes(bytes);
        }
}

/* One half of a panel, as every second vector of it: the bytes, and then the scales. */
static void quantise_queries(const Attention *a, const Head *h, const float *query, int64_t count, int half,
                             ivec *panel) {
    vec centred[WIDEST];
    xvec top = {0};
    for (int64_t c = 0; c < a->size; c += LANES) {
        UNROLLED for (int i = 0; i < LANES; i++) {
            const float *own = query + MIN(half * LANES + i, count - 1) * a->query.to_token;
            centred[c + i] = load_some(own + c, a->size - c) - AT(h->query_mean + c);
        }
        transpose(centred + c);
        UNROLLED for (int i = 0; i < LANES; i++) top = X86(max_epi32)(top, (xvec)((ivec)centred[c + i] & INT32_MAX));
    }
    const vec scale = (vec)top / (float)NARROW, factor = 1.0f / larger(scale, splat(1e-30f));
    for (int64_t c = 0; c < a->size; c += 4) {
        ivec bytes[4];
        UNROLLED for (int i = 0; i < 4; i++) bytes[i] = rounded(centred[c + i] * factor) + NARROW + 1;
        panel[c / 2] = four_bytes(bytes);
    }
    panel[h->width / 2] = (ivec)scale;
}

/* A panel of queries against KEYS keys, as [KEYS][2] vectors. */
APART void score(const Head *h, int64_t first, const char *panel, int64_t size, vec *scores, vec *top) {
    const int64_t width = WHOLE(size, SPAN) * SPAN;
    const vec *scales = (const vec *)(panel + width * PANEL);
    vec peak[2] = {splat(2 * HIDDEN), splat(2 * HIDDEN)};
    for (int64_t j = first; j < first + KEYS; j += AT_ONCE, scores += 2 * AT_ONCE) {
        const Key *keys = h->keys + j;
        const int8_t *bytes = h->key_bytes + j * width;
        ivec sums[2 * AT_ONCE];
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; r++) sums[r] = (ivec)X86(set1_epi32)(keys[r / 2].start);
        for (int64_t k = 0; k < size; k += 4)
            multiply4(sums, panel + k * PANEL, bytes + k, width, AT_ONCE, UNSIGNED_PANEL);
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; r++) {
            scores[r] = floats(sums[r]) * (scales[r % 2] * keys[r / 2].scale) + keys[r / 2].bias;
            peak[r % 2] = (vec)X86(max_ps)(peak[r % 2], scores[r]);
        }
    }
    top[0] = peak[0], top[1] = peak[1];
}

/* Scores become a panel of bytes, of which each query's largest is the peak. Returns their sum. */
INLINE vec weigh(const vec *scores, vec top, ivec *weights) {
    const vec shift = LOG2_PEAK - top;
    ivec sum = {0};
    for (int j = 0; j < KEYS; j += 4) {
        ivec bytes[4];
        UNROLLED for (int i = 0; i < 4; i++) bytes[i] = rounded(rough_power(scores[2 * (j + i)] + shift));
        weights[j / 2] = four_bytes(bytes);
        sum = dot4(sum, weights[j / 2], (ivec)X86(set1_epi8)(1));
    }
    return floats(sum);
}

/* mixed = mixed * fade + weights . values * share, with `mixed` as [size][2] vectors. */
APART void mix(const Head *h, int64_t first, const ivec *weights, int64_t size, const vec *fade, const vec *share,
               vec *mixed) {
    const int64_t width = h->width;
    for (int64_t c = 0; c < size; c += AT_ONCE, mixed += 2 * AT_ONCE) {
        const int32_t *values = h->value_bytes + first / 4 * width + c;
        ivec sums[2 * AT_ONCE];
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; r++) sums[r] = (ivec){0};
        for (int j = 0; j < KEYS / 4; j++, values += width)
            multiply4(sums, (const char *)(weights + 2 * j), (const int8_t *)values, 4, AT_ONCE, UNSIGNED_PANEL);
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; r++)
            mixed[r] = mixed[r] * fade[r % 2] + floats(sums[r]) * share[r % 2];
    }
}

#define ALIGNED __attribute__((aligned(64)))

static void attend_panel(const Attention *a, const Head *h, const float *query, int64_t count, float *y) {
    const int64_t size = a->size;
    char panel[WIDEST * PANEL + 4 * PANEL] ALIGNED;
    vec scores[2 * KEYS] ALIGNED, mixed[2 * WIDEST] ALIGNED;
    ivec weights[KEYS / 2] ALIGNED;
    for (int half = 0; half < 2; half++) quantise_queries(a, h, query, count, half, (ivec *)panel + half);
    memset(mixed, 0, 2 * h->width * sizeof(vec));
    vec highest[2] = {splat(2 * HIDDEN), splat(2 * HIDDEN)}, totals[2] = {{0}};
    for (int64_t first = 0; first < h->length; first += KEYS) {
        vec top[2], fade[2], share[2];
        score(h, first, panel, size, scores, top);
        UNROLLED for (int half = 0; half < 2; half++) {
            const vec now = (vec)X86(max_ps)(highest[half], top[half]);
            fade[half] = exponential((highest[half] - now) / LOG2_E);
            share[half] = exponential((top[half] - now) / LOG2_E);
            totals[half] = totals[half] * fade[half] + weigh(scores + half, top[half], weights + half) * share[half];
            highest[half] = now;
        }
        mix(h, first, weights, size, fade, share, mixed);
    }
    const vec shares[2] = {1.0f / totals[0], 1.0f / totals[1]};
    for (int64_t c = 0; c < 2 * size; c++)
        mixed[c] = mixed[c] * shares[c % 2] * h->value_scale[c / 2] + h->value_centre[c / 2];
    for (int64_t c = 0; c < size; c += LANES)
        for (int half = 0; half * LANES < count; half++) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = mixed[2 * (c + i) + half];
            transpose(square);
            for (int q = half * LANES; q < MIN(count, (half + 1) * LANES); q++)
                store_some(y + q * a->heads * size + c, square[q % LANES], size - c);
        }
}

static void int8_attention_share(void *call) {
    const Attention *a = call;
    const int64_t panels = WHOLE(a->queries, PANEL);
    Head h = {WHOLE(a->size, SPAN) * SPAN, WHOLE(a->keys, KEYS) * KEYS};
    h.key_bytes = (int8_t *)a->scratch + omp.member() * mm_int8_attention_scratch(a);
    h.value_bytes = (int32_t *)(h.key_bytes + h.length * h.width);
    h.keys = (Key *)(h.key_bytes + 2 * h.length * h.width);
    int64_t prepared = -1;
    FOR_SHARE(job, a->batch * a->heads * panels) {
        const int64_t batch = job / panels / a->heads, head = job / panels % a->heads, top = job % panels * PANEL;
        const float *query = head_of(&a->query, batch, head);
        if (prepared != job / panels) {
            mean_of(query, a->query.to_token, a->queries, a->size, h.query_mean);
            quantise_keys(a, head_of(&a->key, batch, head), a->bias ? a->bias + batch * a->keys : 0, &h);
            quantise_values(a, head_of(&a->value, batch, head), &h);
            prepared = job / panels;
        }
        float *y = a->out + ((batch * a->queries + top) * a->heads + head) * a->size;
        attend_panel(a, &h, query + top * a->query.to_token, MIN(PANEL, a->queries - top), y);
    }
}

/* Takes a bias, but no other mask and no grouped heads. */
void mm_int8_attention(Attention *a) { omp.parallel(int8_attention_share, a, a->threads, 0); }

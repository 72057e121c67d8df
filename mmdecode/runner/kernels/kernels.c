/* Float32 arithmetic on packed weights: a matrix product, a whole Llama layer over a few tokens, and
 * the slowest operators of a vision encoder.
 *
 * Decoding on a CPU is bound by reading the weights, so they are kept in 16 bits where that is exact,
 * and the next ones are fetched while the current ones are multiplied. Every output is summed in
 * the same order however many rows share the call. Built for the local CPU by build.py.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define ROWS 12
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define WIDEN(p) ((vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define ROWS 6
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#define WIDEN(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#else
#error "these kernels need AVX2 or AVX-512"
#endif

#define PANEL (2 * LANES) /* outputs per panel; a panel is stored as [inputs][PANEL] */
#define BLOCK (16 * ROWS) /* rows of activations that stay in cache while all panels go by */
#define AHEAD 4096        /* bytes between the weights in use and those being fetched */
#define HIDDEN -1e30f     /* below any score of a visible key */
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(p) (*(vec *)(p))
#if defined(__clang__)
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

/* The structures below are mirrored in native.py. */
enum { FLOAT32, FLOAT16, BFLOAT16 };
enum { STORE, ADD, GATE }; /* GATE: a panel holds LANES gates and their LANES values */

typedef struct {
    const char *panels;
    const float *bias; /* padded to whole panels, or null */
    int64_t inputs, outputs, format;
} Matrix;

typedef struct {
    Matrix qkv, out, gate_up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm; /* the last two may be null */
    int64_t heads, kv_heads, head_size;
    double epsilon, scale;
} Layer;

/* A token's sequence in the cache. Keys and values are [kv_heads][capacity][head_size]; distances count floats. */
typedef struct {
    float *keys; /* in the step's first layer */
    int64_t to_layer, to_values, to_head;
    int64_t entry; /* where the token's own key and value go */
} Place;

typedef struct {
    int64_t tokens, width, threads;
    const Place *places;        /* [tokens] */
    const float *cos, *sin;     /* [tokens][head_size] */
    const float *mask;          /* [tokens][width], additive */
    float *scratch;
} Step;

/* The entry points of torch's own OpenMP runtime. With pragmas, clang would link a second runtime, whose threads would
 * fight torch's and ask the wrong runtime for their numbers. */
static struct {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*member)(void), (*team)(void);
} omp;

void mm_use_openmp(void *parallel, void *barrier, void *member, void *team) {
    omp.parallel = parallel, omp.barrier = barrier, omp.member = member, omp.team = team;
}

/* Loops over this thread's share of `count` jobs. */
#define SHARE_START(count, member) ((count) * (member) / omp.team())
#define FOR_SHARE(job, count) \
    for (int64_t job = SHARE_START(count, omp.member()), end = SHARE_START(count, omp.member() + 1); job < end; job++)

int64_t mm_lanes(void) { return LANES; }

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec larger(vec a, vec b) {
    ivec first = a > b;
    return (vec)((first & (ivec)a) | (~first & (ivec)b));
}

INLINE vec pair_sums(vec a, vec b) { return PICK(a, b, EVEN) + PICK(a, b, ODD); }

INLINE float total(vec x) {
    for (int n = LANES; n > 1; n /= 2) x = pair_sums(x, x);
    return x[0];
}

/* 2^n * e^r with |r| <= ln(2)/2, where a degree-7 Taylor series is exact to float32. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < -80.0f;
    x = -larger(splat(-80.0f), -larger(splat(-80.0f), x));
    vec n = (x * 1.44269504f + 12582912.0f) - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec p = r * (1.0f / 5040) + 1.0f / 720;
    p = (((((p * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    vec power = (vec)((__builtin_convertvector(n, ivec) + 127) << 23);
    return (vec)((ivec)(p * power) & ~vanishes);
}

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
    for (int r = 0; r < rows; r++) {
        const vec low = sums[2 * r], high = sums[2 * r + 1];
        float *y = t->y + r * t->stride;
        if (t->mode == GATE) {
            AT(y) = low / (1.0f + exponential(-low)) * high;
        } else if (t->columns < PANEL) {
            for (int c = 0; c < t->columns; c++) y[c] = ((float *)(sums + 2 * r))[c] + (t->mode == ADD ? y[c] : 0);
        } else if (t->mode == ADD) {
            AT(y) += low, AT(y + LANES) += high;
        } else {
            AT(y) = low, AT(y + LANES) = high;
        }
    }
}

/* This thread's share of y = x W^T; all threads of a parallel region call it. */
static void product(const Matrix *m, const float *x, float *y, int64_t rows, int mode) {
    const int64_t panels = (m->outputs + PANEL - 1) / PANEL, line = PANEL * (m->format == FLOAT32 ? 4 : 2);
    const int64_t bytes = m->inputs * line, me = omp.member(), team = omp.team();
    const int64_t step = mode == GATE ? LANES : PANEL, stride = mode == GATE ? m->outputs / 2 : m->outputs;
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
                          stride, m->outputs - p * PANEL, mode};
                tile(&t, to - from, m->format);
            }
        }
    }
    omp.barrier();
}

typedef struct {
    const Matrix *m;
    const float *x;
    float *y;
    int64_t rows, mode;
} LinearCall;

static void linear_share(void *call) {
    const LinearCall *c = call;
    product(c->m, c->x, c->y, c->rows, c->mode);
}

void mm_linear(const Matrix *m, const float *x, float *y, int64_t rows, int64_t mode, int64_t threads) {
    omp.parallel(linear_share, &(LinearCall){m, x, y, rows, mode}, threads, 0);
}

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
    for (int64_t i = 0; i < half; i++) y[i] = x[i] * cos[i] - x[i + half] * sin[i];
    for (int64_t i = half; i < size; i++) y[i] = x[i] * cos[i] + x[i - half] * sin[i];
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

/* Turns `count` scores, in whole vectors, into softmax weights times the returned sum. */
static float exponentiate(float *scores, int64_t count) {
    vec top = splat(HIDDEN), sum = {0};
    for (int64_t j = 0; j < count; j += LANES) top = larger(top, AT(scores + j));
    for (int n = LANES; n > 1; n /= 2) top = larger(PICK(top, top, EVEN), PICK(top, top, ODD));
    for (int64_t j = 0; j < count; j += LANES) sum += AT(scores + j) = exponential(AT(scores + j) - top);
    return total(sum);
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

/* Floats of scratch that a layer needs. */
int64_t mm_scratch(const Layer *l, const Step *s) {
    return s->tokens * (l->qkv.inputs + l->qkv.outputs + 2 * l->out.inputs + l->down.inputs) + s->threads * s->width;
}

INLINE float *keys_of(const Place *p, int64_t layer, int64_t head) { return p->keys + layer * p->to_layer + head * p->to_head; }

/* This thread's share of attention. Key heads are outermost, so that it meets the same keys again while they are in
 * its cache. Meanwhile, the query heads that share them also share out the fetching of the next keys and values. */
static void attend_all(const Layer *l, const Step *s, int64_t layer, const float *queries, float *mixed, float *weights) {
    const int64_t n = s->tokens, d = l->head_size, group = l->heads / l->kv_heads, pace = (d + group - 1) / group;
    const int64_t me = omp.member(), team = omp.team();
    const int64_t begin = n * l->heads * me / team, end = n * l->heads * (me + 1) / team;
    for (int64_t job = begin; job < end; job++) {
        const int64_t pair = job / group, member = job % group, g = pair / n, t = pair % n;
        const Place *p = s->places + t, *next = s->places + (pair + 1) % n;
        const float *keys = keys_of(p, layer, g), *values = keys + p->to_values;
        const int64_t head = (t * l->heads + g * group + member) * d, count = (p->entry / LANES + 1) * LANES;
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

/* This thread's share of one layer; all threads of a parallel region call it. */
static void run_layer(const Layer *l, const Step *s, float *hidden, int64_t layer) {
    const int64_t n = s->tokens, size = l->qkv.inputs, d = l->head_size, heads = l->heads, kv = l->kv_heads;
    float *normed = s->scratch, *qkv = normed + n * size, *queries = qkv + n * l->qkv.outputs;
    float *mixed = queries + n * heads * d, *inner = mixed + n * heads * d, *weights = inner + n * l->down.inputs;
    FOR_SHARE(t, n) rms_norm(hidden + t * size, l->attention_norm, normed + t * size, size, l->epsilon);
    omp.barrier();
    product(&l->qkv, normed, qkv, n, STORE);
    FOR_SHARE(job, n * (heads + kv)) {
        const int64_t t = job / (heads + kv), h = job % (heads + kv);
        float *x = qkv + t * l->qkv.outputs + h * d, *y = queries + (t * heads + h) * d;
        const float *norm = h < heads ? l->query_norm : l->key_norm;
        if (h >= heads) {
            const Place *p = s->places + t;
            y = keys_of(p, layer, h - heads) + p->entry * d;
            memcpy(y + p->to_values, x + kv * d, d * sizeof(float));
        }
        if (norm) rms_norm(x, norm, x, d, l->epsilon);
        rotate(x, s->cos + t * d, s->sin + t * d, y, d);
    }
    omp.barrier();
    attend_all(l, s, layer, queries, mixed, weights);
    product(&l->out, mixed, hidden, n, ADD);
    FOR_SHARE(t, n) rms_norm(hidden + t * size, l->mlp_norm, normed + t * size, size, l->epsilon);
    omp.barrier();
    product(&l->gate_up, normed, inner, n, GATE);
    product(&l->down, inner, hidden, n, ADD);
}

typedef struct {
    const Layer *layers;
    const Step *step;
    float *hidden;
    int64_t count, first;
} LayersCall;

static void layers_share(void *call) {
    const LayersCall *c = call;
    for (int64_t i = 0; i < c->count; i++) run_layer(c->layers + i, c->step, c->hidden, c->first + i);
}

/* `count` layers in a row, on `hidden` [tokens][size] in place. `first` counts from the step's first layer. */
void mm_layers(const Layer *layers, int64_t count, const Step *s, float *hidden, int64_t first) {
    omp.parallel(layers_share, &(LayersCall){layers, s, hidden, count, first}, s->threads, 0);
}

/* Whole panels, and never a power of two: rows that far apart would evict each other from the cache. */
INLINE int64_t padded(int64_t tokens) { return ((tokens + PANEL - 1) / PANEL | 1) * PANEL; }

/* Floats of scratch that mm_attention needs per thread. */
int64_t mm_attention_scratch(int64_t tokens, int64_t size) {
    const int64_t length = padded(tokens);
    return length * (2 * size + PANEL + ROWS) + ROWS * size;
}

typedef struct {
    const float *query, *key, *value;
    float *out, *scratch, scale;
    int64_t batch, tokens, heads, size;
} AttentionCall;

static void attention_share(void *call) {
    const AttentionCall *a = call;
    const float *query = a->query, *key = a->key, *value = a->value, scale = a->scale;
    const int64_t tokens = a->tokens, heads = a->heads, size = a->size, length = padded(tokens), row = heads * size;
    FOR_SHARE(job, a->batch * heads) {
        const int64_t origin = job / heads * tokens * row + job % heads * size;
        float *keys = a->scratch + omp.member() * mm_attention_scratch(tokens, size), *values = keys + length * size;
        float *weights = values + length * (size + PANEL), *queries = weights + ROWS * length, shares[ROWS];
        memset(keys, 0, length * (2 * size + PANEL) * sizeof(float));
        for (int64_t j = 0; j < tokens; j++)
            for (int64_t c = 0; c < size; c++) {
                keys[(j / PANEL * size + c) * PANEL + j % PANEL] = key[origin + j * row + c] * scale;
                values[(c / PANEL * length + j) * PANEL + c % PANEL] = value[origin + j * row + c];
            }
        for (int64_t top = 0; top < tokens; top += ROWS) {
            const int rows = MIN(ROWS, tokens - top);
            float *y = a->out + origin + top * row;
            for (int r = 0; r < rows; r++) memcpy(queries + r * size, query + origin + (top + r) * row, size * sizeof(float));
            for (int64_t j = 0; j < length; j += PANEL) {
                const char *panel = (char *)(keys + j * size);
                tile(&(Tile){queries, 0, panel, panel, weights + j, size, 0, length, PANEL, STORE}, rows, FLOAT32);
            }
            for (int r = 0; r < rows; r++) {
                for (int64_t j = tokens; j < length; j++) weights[r * length + j] = HIDDEN;
                shares[r] = 1.0f / exponentiate(weights + r * length, length);
            }
            for (int64_t c = 0; c < size; c += PANEL) {
                const char *panel = (char *)(values + c * length);
                tile(&(Tile){weights, 0, panel, panel, y + c, length, 0, row, size - c, STORE}, rows, FLOAT32);
            }
            for (int r = 0; r < rows; r++)
                for (int64_t c = 0; c < size; c++) y[r * row + c] *= shares[r];
        }
    }
}

/* An encoder's unmasked self-attention, on [batch][tokens][heads][size]. Keys and values are packed like weights. */
void mm_attention(const float *query, const float *key, const float *value, float *out, int64_t batch, int64_t tokens,
                  int64_t heads, int64_t size, double scale, float *scratch, int64_t threads) {
    AttentionCall call = {query, key, value, out, scratch, scale, batch, tokens, heads, size};
    omp.parallel(attention_share, &call, threads, 0);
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

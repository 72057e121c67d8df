/* What all the kernels are written in: vectors of this CPU's width, and torch's threads. */
#pragma once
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
#define X86(name) _mm512_##name
#define ANY(mask) _mm512_test_epi32_mask((__m512i)(mask), (__m512i)(mask))
typedef __m512i xvec;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define ROWS 6
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#define WIDEN(p) ((vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#define X86(name) _mm256_##name
#define ANY(mask) _mm256_movemask_ps((__m256)(mask))
typedef __m256i xvec;
#else
#error "these kernels need AVX2 or AVX-512"
#endif

#define PANEL (2 * LANES) /* outputs per panel; a panel is stored as [inputs][PANEL] */
#define BLOCK (16 * ROWS) /* rows of activations that stay in cache while all panels go by */
#define AHEAD 4096        /* bytes between the weights in use and those being fetched */
#define HIDDEN -1e30f     /* below any score of a visible key */
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WHOLE(count, unit) (((count) + (unit) - 1) / (unit)) /* units that hold `count` */
#define UNROLLED _Pragma("GCC unroll 24")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
#define AT(p) (*(vec *)(p))
#if defined(__clang__)
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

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

/* The first `count` floats, and zeros after them. */
INLINE vec load_some(const float *x, int64_t count) {
    if (count >= LANES) return AT(x);
    const ivec lanes = (ivec){EVEN} / 2, wanted = lanes < (int32_t)MAX(count, 0);
#if LANES == 16
    return (vec)_mm512_maskz_loadu_ps(_mm512_movepi32_mask((xvec)wanted), x);
#else
    return (vec)_mm256_maskload_ps(x, (xvec)wanted);
#endif
}

INLINE void store_some(float *y, vec x, int64_t count) {
    if (count >= LANES) AT(y) = x;
    else
        for (int c = 0; c < count; c++) y[c] = x[c];
}

INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int n = LANES; n > 1; n /= 2) {
        vec before[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) before[i] = square[i];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            square[i] = PICK(before[2 * i], before[2 * i + 1], EVEN);
            square[i + LANES / 2] = PICK(before[2 * i], before[2 * i + 1], ODD);
        }
    }
}

/* 2^x within 0.2%, which is all that an 8-bit result can use. For x up to 60. */
INLINE vec rough_power(vec x) {
    x = (vec)X86(max_ps)(splat(-60.0f), x);
#if LANES == 16
    const vec part = (vec)_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
    return (vec)_mm512_scalef_ps((0.33718944f * part + 0.65763628f) * part + 1.00172476f, x);
#else
    const vec whole = (vec)_mm256_floor_ps(x), part = x - whole;
    const vec power = (0.33718944f * part + 0.65763628f) * part + 1.00172476f;
    return (vec)((ivec)power + (__builtin_convertvector(whole, ivec) << 23));
#endif
}

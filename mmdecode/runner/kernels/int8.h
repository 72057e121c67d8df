/* Products of 8-bit weights and 8-bit activations.
 *
 * INT8_BLOCKS has a scale for every 32 inputs on both sides, as llama.cpp's Q8_0. INT8_CHANNELS has one per output and
 * one per token. The CPU multiplies unsigned by signed bytes, so one side is stored raised by 128, and each sum starts
 * from minus what that adds. It is the weights in INT8_BLOCKS, and the activations in INT8_CHANNELS.
 */
#pragma once
#include "matrix.h"

#define SPAN 32 /* inputs per block */
#define BLOCK_ROWS (ROWS / 2)
#define EXACT_DIGITS 3 /* bytes per activation that come as close as float32 does */

#if defined(__AVX512VNNI__)
#define VNNI "vpdpbusd"
#elif defined(HAS_AVX_VNNI) && __has_include(<avxvnniintrin.h>) /* compilers from before 2021 do not know it */
#define VNNI "%{vex%} vpdpbusd"
#endif

/* Without VNNI, pairs of products are first added in 16 bits. That takes registers, and leaves one side only 7 bits,
 * unless `channel_scale` can make room. */
#if defined(VNNI)
#define NARROW 127
#define TOKEN_ROWS ROWS
#else
#define NARROW 63
#define TOKEN_ROWS (LANES == 16 ? 12 : 4)
#endif
#define GROUP(format) ((format) == INT8_BLOCKS ? BLOCK_ROWS : TOKEN_ROWS) /* rows that are multiplied at once */

/* Activations are stored as [rows / GROUP][blocks][GROUP]. A whole token's numbers are in its first block. */
typedef struct {
    int8_t bytes[SPAN];
    float scale;
    int32_t start; /* of the sums, in INT8_BLOCKS */
    float centre;  /* what the values were lowered by, in steps, in INT8_CHANNELS */
} Block;

/* A panel is [blocks][SPAN / 4][PANEL][4] bytes. float16 scales follow each block; or the last is followed by
 * float32 scales, and by the sums of the weights. */
INLINE int64_t block_bytes(int format) { return PANEL * (format == INT8_BLOCKS ? SPAN + 2 : SPAN); }

INLINE int64_t int8_panel_bytes(int64_t inputs, int format) {
    return WHOLE(inputs, SPAN) * block_bytes(format) + (format == INT8_CHANNELS ? 8 * PANEL : 0);
}

/* In each lane, `sums` plus four products of an unsigned and a signed byte. */
INLINE ivec dot4(ivec sums, ivec unsigned_bytes, ivec signed_bytes) {
#if defined(VNNI)
    /* With the intrinsic, gcc copies every sum to another register and back. */
    __asm__(VNNI " %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    const xvec pairs = X86(maddubs_epi16)((xvec)unsigned_bytes, (xvec)signed_bytes);
    sums += (ivec)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
    __asm__("" : "+v"(sums)); /* or gcc would gather the terms on the stack first */
#endif
    return sums;
}

enum { UNSIGNED_PANEL, UNSIGNED_ROWS }; /* the other side is signed */

/* Four inputs of some rows, which are `stride` bytes apart, times those of a panel. */
INLINE void multiply4(ivec *sums, const char *panel, const int8_t *x, int64_t stride, const int rows, const int side) {
    const ivec low = *(const ivec *)panel, high = *(const ivec *)(panel + 4 * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
        const ivec four = (ivec)X86(set1_epi32)(*(const int32_t *)(x + r * stride));
        sums[2 * r] = side == UNSIGNED_ROWS ? dot4(sums[2 * r], four, low) : dot4(sums[2 * r], low, four);
        sums[2 * r + 1] = side == UNSIGNED_ROWS ? dot4(sums[2 * r + 1], four, high) : dot4(sums[2 * r + 1], high, four);
    }
}

INLINE ivec rounded(vec x) { return (ivec)X86(cvtps_epi32)(x); }
INLINE vec floats(ivec x) { return __builtin_convertvector(x, vec); }

/* Saturates. */
INLINE void store_bytes(int8_t *y, ivec x) {
#if LANES == 16
    _mm_storeu_si128((__m128i *)y, _mm512_cvtsepi32_epi8((xvec)x));
#else
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((xvec)x), _mm256_extracti128_si256((xvec)x, 1));
    _mm_storel_epi64((__m128i *)y, _mm_packs_epi16(words, words));
#endif
}

INLINE void store_raised(int8_t *y, ivec x) { store_bytes(y, (x + 128) << 24 >> 24); }

/* Compared as integers, so that a NaN wins and spoils the result as it would in float32. */
INLINE float magnitude(const float *x, int64_t count) {
    xvec top = {0};
    for (int64_t i = 0; i < count; i += LANES)
        top = X86(max_epi32)(top, (xvec)((ivec)load_some(x + i, count - i) & INT32_MAX));
    UNROLLED for (int n = LANES; n > 1; n /= 2)
        top = X86(max_epi32)((xvec)PICK((ivec)top, (ivec)top, EVEN), (xvec)PICK((ivec)top, (ivec)top, ODD));
    return ((vec)top)[0];
}

INLINE float inverse(float scale) { return scale > 1e-30f ? 1.0f / scale : 0.0f; }

/* Up to SPAN weights of one output, into its column of a panel's block. Returns their sums in each lane. */
INLINE ivec pack_span(const float *x, int64_t count, float scale, int format, char *block, int column) {
    int8_t bytes[SPAN];
    ivec sum = {0};
    UNROLLED for (int i = 0; i < SPAN; i += LANES) {
        const ivec digit = rounded(load_some(x + i, count - i) * inverse(scale));
        if (format == INT8_BLOCKS) store_raised(bytes + i, digit);
        else store_bytes(bytes + i, digit);
        sum += digit;
    }
    UNROLLED for (int i = 0; i < SPAN; i += 4) memcpy(block + i * PANEL + 4 * column, bytes + i, 4);
    return sum;
}

/* Without VNNI, 16 bits hold a pair of products if its weights add up to 128 steps at most. Two large weights are
 * seldom neighbours, so that costs far less than a bit. */
static float channel_scale(const float *row, int64_t inputs) {
    float scale = magnitude(row, inputs) / 127;
#if !defined(VNNI)
    vec pairs = {0};
    for (int64_t k = 0; k < inputs; k += 2 * LANES) {
        const vec sums = pair_sums(load_some(row + k, inputs - k), load_some(row + k + LANES, inputs - k - LANES));
        pairs = larger(pairs, larger(sums, -sums));
    }
    const float pair_scale = magnitude((const float *)&pairs, LANES) / 126; /* even, and leaves room for rounding */
    if (pair_scale > scale) scale = pair_scale;
#endif
    return scale;
}

static void pack_int8(const float *row, int64_t inputs, int format, char *panel, int column) {
    float scale = format == INT8_CHANNELS ? channel_scale(row, inputs) : 0;
    ivec sum = {0};
    for (int64_t k = 0; k < inputs; k += SPAN, panel += block_bytes(format)) {
        if (format == INT8_BLOCKS) { /* rounded up, so that the largest weight still fits */
            const uint16_t half = _cvtss_sh(magnitude(row + k, MIN(SPAN, inputs - k)) / 127, _MM_FROUND_TO_POS_INF);
            ((uint16_t *)(panel + SPAN * PANEL))[column] = half;
            scale = _cvtsh_ss(half);
        }
        sum += pack_span(row + k, inputs - k, scale, format, panel, column);
    }
    if (format == INT8_CHANNELS)
        ((float *)panel)[column] = scale, ((float *)panel)[PANEL + column] = total(floats(sum));
}

INLINE Block *row_of(Block *rows, int64_t row, const Matrix *m) {
    return rows + row / GROUP(m->format) * GROUP(m->format) * WHOLE(m->inputs, SPAN) + row % GROUP(m->format);
}

INLINE int64_t int8_rows_bytes(const Matrix *m, int64_t rows) {
    return WHOLE(rows, GROUP(m->format)) * GROUP(m->format) * WHOLE(m->inputs, SPAN) * sizeof(Block);
}

/* One token with a scale per block. Each digit after the first is a row of its own, with what those before lost. */
static void quantise_blocks(const float *x, int64_t inputs, int digits, Block *y) {
    for (int64_t k = 0; k < inputs; k += SPAN, y += BLOCK_ROWS) {
        float scale = magnitude(x + k, MIN(SPAN, inputs - k)) / NARROW;
        vec rest[SPAN / LANES];
        UNROLLED for (int i = 0; i < SPAN / LANES; i++)
            rest[i] = load_some(x + k + i * LANES, inputs - k - i * LANES) * inverse(scale);
        for (int d = 0; d < digits; d++, scale *= 1.0f / (2 * NARROW)) {
            vec sum = {0};
            UNROLLED for (int i = 0; i < SPAN / LANES; i++) {
                const ivec digit = rounded(rest[i]);
                store_bytes(y[d].bytes + i * LANES, digit);
                sum += floats(digit);
                rest[i] = (rest[i] - floats(digit)) * (2.0f * NARROW);
            }
            y[d].scale = scale, y[d].start = (int32_t)(-128.0f * total(sum));
        }
    }
}

/* One token with one scale. Its range need not be even: after a GELU, that would waste half of the steps. */
static void quantise_token(const float *x, int64_t inputs, Block *y) {
    xvec highest = {0}, lowest = {0}; /* as signed and unsigned integers, floats are in order above and below zero */
    for (int64_t k = 0; k < inputs; k += LANES) {
        const xvec bits = (xvec)load_some(x + k, inputs - k);
        highest = X86(max_epi32)(highest, bits), lowest = X86(max_epu32)(lowest, bits);
    }
    const ivec negative = (ivec)lowest & ((ivec)lowest < 0);
    const float above = magnitude((float *)&highest, LANES), below = magnitude((const float *)&negative, LANES);
    const float scale = (above + below) / 254, factor = inverse(scale);
    const float centre = rounded(splat((above - below) / 2 * factor))[0]; /* whole, so that zero stays zero */
    for (int64_t k = 0; k < WHOLE(inputs, SPAN) * SPAN; k += LANES) {
        const ivec digit = rounded((vec)X86(min_ps)(splat(127), load_some(x + k, inputs - k) * factor - centre));
        store_raised(y[k / SPAN * TOKEN_ROWS].bytes + k % SPAN, digit);
    }
    y->scale = scale, y->centre = centre;
}

/* The rest of the last group is multiplied too, and must not hold numbers that are slow to work with. */
static void clear_last_group(const Matrix *m, Block *x, int64_t rows) {
    for (int64_t r = rows; r % GROUP(m->format); r++)
        for (int64_t b = 0; b < WHOLE(m->inputs, SPAN); b++)
            row_of(x, r, m)[b * GROUP(m->format)] = (Block){{0}, 0, 0, 0};
}

typedef struct {
    const Block *x;
    const char *panel, *ahead; /* `ahead` is prefetched, `pace` bytes for every four inputs */
    int64_t blocks, pace;
} Int8Tile;

INLINE void blocks_tile(Int8Tile t, vec *results, const int rows) {
    vec totals[2 * BLOCK_ROWS] = {{0}};
    for (int64_t b = 0; b < t.blocks; b++, t.x += BLOCK_ROWS, t.panel += block_bytes(INT8_BLOCKS)) {
        ivec sums[2 * BLOCK_ROWS];
        UNROLLED for (int r = 0; r < 2 * rows; r++) sums[r] = (ivec)X86(set1_epi32)(t.x[r / 2].start);
        UNROLLED for (int k = 0; k < SPAN; k += 4, t.ahead += t.pace) {
            __builtin_prefetch(t.ahead, 0, 2);
            if (LANES == 16) __builtin_prefetch(t.ahead + 64, 0, 2);
            multiply4(sums, t.panel + k * PANEL, t.x->bytes + k, sizeof(Block), rows, UNSIGNED_PANEL);
        }
        __builtin_prefetch(t.ahead - 1, 0, 2);
        const vec scales[2] = {WIDEN(t.panel + SPAN * PANEL), WIDEN(t.panel + SPAN * PANEL + 2 * LANES)};
        UNROLLED for (int r = 0; r < 2 * rows; r++) totals[r] += floats(sums[r]) * (scales[r % 2] * t.x[r / 2].scale);
    }
    UNROLLED for (int r = 0; r < 2 * rows; r++) results[r] = totals[r];
}

INLINE void channels_tile(Int8Tile t, vec *results) {
    const Block *first = t.x;
    const vec *scales = (const vec *)(t.panel + t.blocks * block_bytes(INT8_CHANNELS)), *weight_sums = scales + 2;
    ivec sums[2 * TOKEN_ROWS];
    UNROLLED for (int r = 0; r < 2 * TOKEN_ROWS; r++) sums[r] = rounded(weight_sums[r % 2]) * -128;
    for (int64_t b = 0; b < t.blocks; b++, t.x += TOKEN_ROWS) {
#pragma GCC unroll 2
        for (int k = 0; k < SPAN; k += 4, t.panel += 4 * PANEL, t.ahead += t.pace) {
            __builtin_prefetch(t.ahead, 0, 2);
            multiply4(sums, t.panel, t.x->bytes + k, sizeof(Block), TOKEN_ROWS, UNSIGNED_ROWS);
        }
    }
    UNROLLED for (int r = 0; r < 2 * TOKEN_ROWS; r++)
        results[r] = (floats(sums[r]) + weight_sums[r % 2] * first[r / 2].centre) * (scales[r % 2] * first[r / 2].scale);
}

/* Some panels of y = x W^T, for `tokens` of `digits` rows each. */
static void int8_panels(const Matrix *m, const Block *x, float *y, int64_t tokens, int digits, int mode, int64_t first,
                        int64_t last) {
    const int64_t blocks = WHOLE(m->inputs, SPAN), bytes = int8_panel_bytes(m->inputs, m->format);
    const int64_t group = GROUP(m->format), each = group / digits, sweeps = WHOLE(tokens, each);
    const int64_t stride = results_of(m, mode), step = results_per_panel(mode);
    const int64_t line = block_bytes(m->format) / (SPAN / 4);
    for (int64_t p = first; p < last; p++) {
        const char *panel = m->panels + p * bytes;
        const vec low_bias = m->bias ? AT(m->bias + p * PANEL) : (vec){0};
        const vec high_bias = m->bias ? AT(m->bias + p * PANEL + LANES) : (vec){0};
        for (int64_t s = 0; s < sweeps; s++) {
            /* Several sweeps over one panel share out the fetching of the next. */
            const char *ahead = sweeps == 1 ? panel + AHEAD : panel + bytes + bytes * s / sweeps;
            const Int8Tile t = {x + s * group * blocks, panel, ahead, blocks, WHOLE(line, sweeps)};
            const int64_t count = MIN(each, tokens - s * each);
            vec results[2 * TOKEN_ROWS];
            if (m->format == INT8_CHANNELS) channels_tile(t, results);
            else if (count * digits <= EXACT_DIGITS) blocks_tile(t, results, EXACT_DIGITS);
            else blocks_tile(t, results, BLOCK_ROWS);
            for (int64_t r = 0; r < count; r++) {
                vec low = low_bias, high = high_bias;
                for (int64_t d = r * digits; d < (r + 1) * digits; d++)
                    low += results[2 * d], high += results[2 * d + 1];
                finish(low, high, y + (s * each + r) * stride + p * step, stride - p * step, mode);
            }
        }
    }
}

/* This thread's share of y = x W^T with INT8_BLOCKS; all threads of a parallel region call it. */
static void blocks_product(const Matrix *m, const float *x, float *y, int64_t tokens, int digits, int mode,
                           Block *rows) {
    FOR_SHARE(t, tokens) quantise_blocks(x + t * m->inputs, m->inputs, digits, row_of(rows, t * digits, m));
    if (!omp.member()) clear_last_group(m, rows, tokens * digits);
    omp.barrier();
    const int64_t panels = panels_of(m, mode), height = BLOCK / digits;
    for (int64_t top = 0; top < tokens; top += height)
        int8_panels(m, row_of(rows, top * digits, m), y + top * results_of(m, mode), MIN(height, tokens - top), digits,
                    mode, SHARE_START(panels, omp.member()), SHARE_START(panels, omp.member() + 1));
    omp.barrier();
}

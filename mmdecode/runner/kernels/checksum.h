/* Noticing that weights have changed, without reading them all. */
#pragma once
#include "vectors.h"

#define RUN 64        /* bytes that are read of each row */
#define ROWS_AHEAD 24 /* each lies on a page of its own, so many must be on their way at once */

typedef struct {
    const char *bytes;
    int64_t rows, width; /* in bytes */
} Table;

typedef struct {
    const Table *tables;
    int64_t count;
    uint64_t sum;
} SampleCall;

INLINE uint64_t stirred(uint64_t x) {
    x = (x ^ x >> 32) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9u;
    return x ^ x >> 32;
}

/* Runs along diagonals, which meet every row and every column. A small table is read whole. */
static void sample_share(void *call) {
    SampleCall *c = call;
    uint64_t sum = 0;
    for (int64_t number = 0; number < c->count; number++) {
        const Table t = c->tables[number];
        const int64_t size = t.rows * t.width, is_large = t.rows * RUN >= 2 * t.width && t.width >= 2 * RUN;
        const int64_t step = is_large ? t.width - RUN : RUN;
        FOR_SHARE(run, WHOLE(size, step)) {
            uint64_t words[RUN / 8] = {0}, own = stirred(number << 40 | run);
            __builtin_prefetch(t.bytes + (run + ROWS_AHEAD) * step);
            if (size - run * step >= RUN) memcpy(words, t.bytes + run * step, RUN);
            else memcpy(words, t.bytes + run * step, size - run * step);
            UNROLLED for (int i = 0; i < RUN / 8; i++) sum += stirred(words[i] + own + i);
        }
    }
    __atomic_fetch_add(&c->sum, sum, __ATOMIC_RELAXED);
}

int64_t mm_sampled_checksum(const Table *tables, int64_t count, int64_t threads) {
    SampleCall call = {tables, count, 0};
    omp.parallel(sample_share, &call, threads, 0);
    return call.sum;
}

/* Small helpers, and threads that go through the phases of a call together. */
#ifndef COMMON_H
#define COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define MAX_THREADS 256

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } FloatType;

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t runs_in(size_t count, size_t run) { return (count + run - 1) / run; }
INLINE size_t float_bytes(FloatType type) { return type == FLOAT32 ? 4 : 2; }

/* One of `count` threads that go through the phases of a call together. */
typedef struct {
    struct Team *team;
    size_t index, count, shares_done;
    size_t next, end; /* the items that it has claimed */
    uint64_t phase, unreported, earlier_items;
} Worker;

/* Runs `work` on each thread. A thread may lag whole phases behind the others, so `work` may change things only
   inside a PARALLEL_FOR, and a phase's number of items must never change once it is known. */
void run_team(size_t threads, void (*work)(Worker *worker, const void *job), const void *job);
bool next_item(Worker *worker, size_t items, size_t *item);
#define PARALLEL_FOR(worker, item, items) for (size_t item; next_item(worker, items, &item);)

#endif

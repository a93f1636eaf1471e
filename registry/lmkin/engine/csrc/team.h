/* Threads that go through the phases of one call together. They are OpenMP's, which torch's operations use too. */
#include <sched.h>
#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

#define SPINS_BEFORE_YIELD 4000
#define ITEM_BITS 40

typedef struct {
    _Alignas(64) _Atomic uint64_t value;
} Counter;

typedef struct {
    Counter finished; /* items, over all phases */
    Counter shares[]; /* for each thread's share: the phase, above ITEM_BITS, and the items taken in it */
} Team;

typedef struct {
    Team *team;
    size_t index, count, shares_done;
    uint64_t phase, unreported, earlier_items;
} Worker;

static Team *new_team(int threads) {
    size_t size = sizeof(Team) + threads * sizeof(Counter);
    Team *team = aligned_alloc(64, size);
    return team ? memset(team, 0, size) : NULL;
}

INLINE Worker join(Team *team) {
    return (Worker){.team = team, .index = omp_get_thread_num(), .count = omp_get_num_threads()};
}

/* Waits for the items, not for the threads: on a busy machine, one that has no core just now holds nobody up. */
static void end_phase(Worker *worker, size_t items) {
    _Atomic uint64_t *finished = &worker->team->finished.value;
    if (worker->unreported) atomic_fetch_add(finished, worker->unreported);
    worker->earlier_items += items;
    worker->phase++;
    worker->unreported = worker->shares_done = 0;
    for (size_t spins = 0; atomic_load(finished) < worker->earlier_items; spins++) {
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

/* Hands out the items of a phase: first the thread's own share, so that it reads memory in one stream, then what is
   left of the others'. When none is left, waits until all are finished and returns false. */
static bool next_item(Worker *worker, size_t items, size_t *item) {
    uint64_t untouched = worker->phase << ITEM_BITS;
    for (; worker->shares_done < worker->count; worker->shares_done++) {
        size_t owner = (worker->index + worker->shares_done) % worker->count;
        size_t first = (items * owner + worker->count - 1) / worker->count;
        size_t end = (items * (owner + 1) + worker->count - 1) / worker->count;
        _Atomic uint64_t *share = &worker->team->shares[owner].value;
        for (uint64_t seen = first < end ? atomic_load(share) : 0;;) {
            uint64_t taken = seen > untouched ? seen - untouched : 0; /* huge if the share is in a later phase */
            if (first + taken >= end) break;
            if (atomic_compare_exchange_weak(share, &seen, untouched + taken + 1)) {
                worker->unreported++;
                *item = first + taken;
                return true;
            }
        }
    }
    end_phase(worker, items);
    return false;
}

#define PARALLEL_FOR(worker, item, items) for (size_t item; next_item(worker, items, &item);)

static void *allocate(size_t count, size_t size) {
    void *memory;
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes)) return NULL;
    return posix_memalign(&memory, 64, bytes ? bytes : 1) ? NULL : memory;
}

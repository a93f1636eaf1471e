/* Threads that go through the phases of one call together. They are OpenMP's, which torch's operations use too. */
#include <sched.h>
#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

#define SPINS_BEFORE_YIELD 10000

typedef struct {
    _Alignas(64) atomic_size_t value;
} Counter;

typedef struct {
    Counter arrivals;
    Counter taken[][2]; /* items taken from each thread's share, in even and in odd phases */
} Team;

typedef struct {
    Team *team;
    size_t index, count, phase, shares_done;
} Worker;

static Team *new_team(int threads) {
    size_t size = sizeof(Team) + 2 * threads * sizeof(Counter);
    Team *team = aligned_alloc(64, size);
    return team ? memset(team, 0, size) : NULL;
}

INLINE Worker join(Team *team) { return (Worker){team, omp_get_thread_num(), omp_get_num_threads(), 0, 0}; }

static void end_phase(Worker *worker) {
    atomic_size_t *arrivals = &worker->team->arrivals.value;
    worker->phase++;
    worker->shares_done = 0;
    atomic_store_explicit(&worker->team->taken[worker->index][worker->phase % 2].value, 0, memory_order_relaxed);
    atomic_fetch_add(arrivals, 1);
    for (size_t spins = 0; atomic_load(arrivals) < worker->phase * worker->count; spins++) {
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

/* Hands out the items of a phase: first the thread's own run, so that it reads memory in one stream, then what is
   left of the others'. When none is left, waits until all threads have finished theirs and returns false. */
static bool next_item(Worker *worker, size_t items, size_t *item) {
    for (; worker->shares_done < worker->count; worker->shares_done++) {
        size_t owner = (worker->index + worker->shares_done) % worker->count;
        size_t first = items * owner / worker->count, end = items * (owner + 1) / worker->count;
        atomic_size_t *taken = &worker->team->taken[owner][worker->phase % 2].value;
        if (first + atomic_load_explicit(taken, memory_order_relaxed) >= end) continue;
        *item = first + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
        if (*item < end) return true;
    }
    end_phase(worker);
    return false;
}

#define PARALLEL_FOR(worker, item, items) for (size_t item; next_item(worker, items, &item);)

static void *allocate(size_t count, size_t size) {
    void *memory;
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes)) return NULL;
    return posix_memalign(&memory, 64, bytes ? bytes : 1) ? NULL : memory;
}

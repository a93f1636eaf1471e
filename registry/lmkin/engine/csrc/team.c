/* Threads that go through the phases of one call together. */
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "common.h"

#define SPINS_BEFORE_YIELD 4000
#define ITEM_BITS 40
#define MAX_CLAIM 16

typedef struct {
    _Alignas(64) _Atomic uint64_t value;
} Counter;

typedef struct Team {
    void (*work)(Worker *worker, const void *job);
    const void *job;
    size_t size;
    Counter finished;            /* items, over all phases */
    Counter shares[MAX_THREADS]; /* for each thread's share: the phase, above ITEM_BITS, and the items taken in it */
} Team;

static void relax(size_t spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Waits for the items, not for the threads: on a busy machine, one that has no core just now holds nobody up. */
static void end_phase(Worker *worker, size_t items) {
    _Atomic uint64_t *finished = &worker->team->finished.value;
    if (worker->unreported) atomic_fetch_add(finished, worker->unreported);
    worker->earlier_items += items;
    worker->phase++;
    worker->unreported = worker->shares_done = 0;
    for (size_t spins = 0; atomic_load(finished) < worker->earlier_items; spins++) relax(spins);
}

/* Hands out the items of a phase: first the thread's own share, so that it reads memory in one stream, then what is
   left of the others'. When none is left, waits until all are finished and returns false. */
bool next_item(Worker *worker, size_t items, size_t *item) {
    if (worker->next < worker->end) return *item = worker->next++, true;
    uint64_t untouched = worker->phase << ITEM_BITS;
    for (; worker->shares_done < worker->count; worker->shares_done++) {
        size_t owner = (worker->index + worker->shares_done) % worker->count;
        size_t first = runs_in(items * owner, worker->count), end = runs_in(items * (owner + 1), worker->count);
        _Atomic uint64_t *share = &worker->team->shares[owner].value;
        for (uint64_t seen = first < end ? atomic_load(share) : 0;;) {
            uint64_t taken = seen > untouched ? seen - untouched : 0; /* huge if the share is in a later phase */
            if (first + taken >= end) break;
            /* An atomic operation stalls the stream of weights, so it claims several while many are left. */
            size_t claimed = smaller(runs_in(end - first - taken, 8), MAX_CLAIM);
            if (atomic_compare_exchange_weak(share, &seen, untouched + taken + claimed)) {
                worker->unreported += claimed;
                *item = first + taken;
                worker->next = *item + 1, worker->end = *item + claimed;
                return true;
            }
        }
    }
    end_phase(worker, items);
    return false;
}

static void take_part(Team *team, size_t index) {
    team->work(&(Worker){.team = team, .index = index, .count = team->size}, team->job);
}

#ifdef _OPENMP
/* torch's operations use these threads too. A pool of our own would compete with them while they spin. */
#include <omp.h>

static void run_together(Team *team) {
#pragma omp parallel num_threads(team->size)
    take_part(team, omp_get_thread_num());
}
#else
#include <pthread.h>

#define SPINS_BEFORE_SLEEP (SPINS_BEFORE_YIELD + 2000)

static struct Pool {
    pthread_mutex_t turn, lock; /* `turn` is held for a whole call */
    pthread_cond_t wake;
    size_t helpers;
    _Atomic size_t round, inside;
    Team *_Atomic team;
} pool;

/* Also after a fork, which leaves the helpers behind. */
static void empty_pool(void) {
    pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void prepare_pool(void) {
    empty_pool();
    pthread_atfork(NULL, NULL, empty_pool);
}

static void *help(void *number) {
    for (size_t index = (uintptr_t)number, round = 0;;) {
        for (size_t spins = 0; pool.round == round && spins < SPINS_BEFORE_SLEEP; spins++) relax(spins);
        if (pool.round == round) {
            pthread_mutex_lock(&pool.lock);
            while (pool.round == round) pthread_cond_wait(&pool.wake, &pool.lock);
            pthread_mutex_unlock(&pool.lock);
        }
        round = pool.round;
        pool.inside++;
        Team *team = pool.team;
        if (team && index < team->size) take_part(team, index);
        pool.inside--;
    }
    return NULL;
}

/* The others take over the share of a helper that could not be started, or that wakes late. */
static void run_together(Team *team) {
    pthread_mutex_lock(&pool.turn);
    for (pthread_t thread; pool.helpers + 1 < team->size; pool.helpers++) {
        if (pthread_create(&thread, NULL, help, (void *)(uintptr_t)(pool.helpers + 1))) break;
        pthread_detach(thread);
    }
    pool.team = team;
    pthread_mutex_lock(&pool.lock);
    pool.round++;
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
    take_part(team, 0);
    pool.team = NULL;
    for (size_t spins = 0; pool.inside; spins++) relax(spins);
    pthread_mutex_unlock(&pool.turn);
}
#endif

void run_team(size_t threads, void (*work)(Worker *worker, const void *job), const void *job) {
    Team team;
    team.work = work, team.job = job, team.size = larger(threads, 1), team.finished.value = 0;
    memset(team.shares, 0, team.size * sizeof(Counter));
    if (threads > 1) run_together(&team);
    else take_part(&team, 0);
}

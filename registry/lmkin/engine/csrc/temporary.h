/* A call's temporary memory. */

/* Lies before the bytes that it stands for, and keeps them on a cache line. */
typedef struct Allocation {
    _Alignas(64) struct Allocation *next;
    size_t bytes, borrower;
} Allocation;

typedef struct Memory {
    Allocation *own, *shared;
    size_t borrower; /* who is borrowing now */
    bool failed;
} Memory;

static void *add_allocation(Memory *memory, Allocation **list, size_t count, size_t size) {
    void *new;
    size_t bytes, total;
    memory->failed = memory->failed || __builtin_mul_overflow(count, size, &bytes) ||
                     __builtin_add_overflow(bytes, sizeof(Allocation), &total) || posix_memalign(&new, 64, total);
    if (memory->failed) return NULL;
    *(Allocation *)new = (Allocation){*list, bytes, memory->borrower};
    return (*list = new) + 1;
}

/* For the whole call. NULL if this or anything before it could not be had. */
static void *allocate(Memory *memory, size_t count, size_t size) {
    return add_allocation(memory, &memory->own, count, size);
}

/* The same for the time that the borrower runs. Borrowers run one after another, so they get the same memory. */
static void *borrow(Memory *memory, size_t count, size_t size) {
    Allocation *best = NULL;
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes)) bytes = SIZE_MAX;
    for (Allocation *one = memory->shared; one; one = one->next)
        if (one->borrower != memory->borrower && one->bytes >= bytes && (!best || one->bytes < best->bytes)) best = one;
    if (!best) return add_allocation(memory, &memory->shared, count, size);
    best->borrower = memory->borrower;
    return best + 1;
}

static void free_allocations(Allocation *list) {
    for (Allocation *next; list; list = next) {
        next = list->next;
        free(list);
    }
}

/* Returns whether all of it could be had. */
static bool free_memory(Memory *memory) {
    free_allocations(memory->own);
    free_allocations(memory->shared);
    return !memory->failed;
}

/* What a part gets to work with. */
#include <stdio.h>

/* Tokens that go through a part together, one sequence after another. */
typedef struct {
    Token *tokens;
    size_t count;
} Batch;

/* One part in one step. */
typedef struct Task {
    const Decoder *decoder;
    const Step *step;
    const Part *part;
    size_t threads;
    float *const *turns; /* for each rotary and token, the cosines and then the sines of its angles */
    Inputs inputs;       /* the normed residual */
    Batch onward;        /* those of its tokens that need an output. Only a part with a state may get fewer than all */
    float *out;          /* [onward][hidden] */
} Task;

INLINE const Buffer *state_of(const Task *task, const Sequence *sequence) {
    return sequence->buffers + task->part->first_buffer;
}

/* Room for a projection's inputs, from `allocate` or `borrow`. */
static Inputs make_inputs(void *(*get)(Memory *, size_t, size_t), Memory *memory, Batch batch, size_t columns,
                          size_t rank) {
    return (Inputs){.count = batch.count,
                    .columns = columns,
                    .blocks = get(memory, batch.count, blocks_in(columns) * sizeof(InputBlock)),
                    .floats = get(memory, batch.count, columns * sizeof(float)),
                    .tokens = batch.tokens,
                    .rank = rank,
                    .reduced = get(memory, batch.count, MAX_MATRICES * rank * sizeof(float)),
                    .own_blocks = get(memory, batch.count, MAX_MATRICES * blocks_in(columns) * sizeof(InputBlock))};
}

/* The same memory, for these tokens. */
INLINE Inputs inputs_for(Inputs buffers, Batch batch) {
    buffers.tokens = batch.tokens, buffers.count = batch.count;
    return buffers;
}

/* For a mixer's last projection. Its own inputs are used up by then, and their memory is still in the CPU's cache. */
static Inputs inner_inputs(const Task *task, Memory *memory, size_t columns) {
    if (columns == task->inputs.columns) return inputs_for(task->inputs, task->onward);
    return make_inputs(borrow, memory, task->onward, columns, task->inputs.rank);
}

/* A field's or a role's name, made of two pieces. It lasts until the end of the enclosing block. */
#define NAMED(start, end) named((char[64]){0}, start, end)

INLINE const char *named(char name[64], const char *start, const char *end) {
    snprintf(name, 64, "%s%s", start, end);
    return name;
}

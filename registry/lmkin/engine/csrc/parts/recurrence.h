/* What the mixers share whose state does not grow. engine/recurrence.py holds that state.

   It is some floats that sum up the settled tokens, and then rows of inputs: those that the convolution still needs,
   and one for each token that is not settled. The next step goes through the unsettled tokens that were kept once more,
   so going back costs nothing. A step reads one state and writes another, so one that fails loses nothing. */

enum { MARKS, BEFORE, AFTER, RECURRENCE_BUFFERS };

/* Lengths of the sequence. A step may take several calls, of which the later ones go on from the state AFTER. */
typedef struct {
    uint32_t start, settled_before, settled_after;
} Marks;

/* The sizes of a state. */
typedef struct {
    size_t summary, row; /* in floats */
    size_t history;      /* rows before the first unsettled token's */
} Recurrence;

/* One sequence's share of a call. It goes from `from` to `end`, and leaves a state that is settled up to `settled`. */
typedef struct {
    const Sequence *sequence;
    Recurrence sizes;
    const float *before;
    float *after;
    size_t from, settled, end;
    size_t input;          /* where its first new token is among the inputs */
    size_t wanted, output; /* the first position that needs an output, and where that goes */
} Passage;

static Passage passage_of(Recurrence sizes, const Sequence *sequence, const Buffer *state) {
    Marks marks = LOAD(Marks, state[MARKS].data);
    size_t past = sequence->past, end = past + sequence->length;
    bool goes_on = past > marks.start;
    return (Passage){.sequence = sequence,
                     .sizes = sizes,
                     .before = (const float *)state[goes_on ? AFTER : BEFORE].data,
                     .after = (float *)state[AFTER].data,
                     .from = goes_on ? smaller(marks.settled_after, past) : marks.settled_before,
                     .settled = smaller(marks.settled_after, end),
                     .end = end};
}

INLINE bool holds(Recurrence sizes, Buffer buffer, size_t unsettled) {
    size_t floats = buffer.bytes / sizeof(float);
    return floats >= sizes.summary && (floats - sizes.summary) / sizes.row >= sizes.history + unsettled;
}

/* For settings that start with their `Recurrence`. */
static bool recurrence_fits(const void *settings, const Sequence *sequence, const Buffer *state) {
    if (state[MARKS].bytes != sizeof(Marks)) return false;
    Passage one = passage_of(*(const Recurrence *)settings, sequence, state);
    Buffer before = state[one.before == one.after ? AFTER : BEFORE];
    return one.from <= smaller(sequence->past, one.settled) && holds(one.sizes, before, sequence->past - one.from) &&
           holds(one.sizes, state[AFTER], one.end - one.settled);
}

static Passage *plan_passages(const Task *task, Memory *memory, Recurrence sizes) {
    Passage *all = allocate(memory, task->step->sequence_count, sizeof *all);
    for (size_t index = 0, input = 0, output = 0; all && index < task->step->sequence_count; index++) {
        const Sequence *sequence = &task->step->sequences[index];
        size_t outputs = task->onward.count == task->inputs.count ? sequence->length : sequence->wanted;
        all[index] = passage_of(sizes, sequence, state_of(task, sequence));
        all[index].input = input, all[index].output = output, all[index].wanted = all[index].end - outputs;
        input += sequence->length, output += outputs;
    }
    return all;
}

/* Some channels of the rows, which one thread looks after. */
typedef struct {
    size_t first, count;
    float *fresh; /* where the call's first token has them */
    size_t stride;
} Channels;

/* `late` is a position plus the rows of history, so that the zeros before the first token have a place too. */
INLINE const float *values_at(const Passage *one, Channels channels, size_t late) {
    size_t first_fresh = one->sequence->past + one->sizes.history;
    if (late >= first_fresh) return channels.fresh + (one->input + late - first_fresh) * channels.stride;
    return one->before + one->sizes.summary + (late - one->from) * one->sizes.row + channels.first;
}

static void clear_padding(const Passage *one, Channels channels) {
    const Sequence *sequence = one->sequence;
    for (size_t token = 0; sequence->key_ranks && token < sequence->length; token++)
        if (sequence->key_ranks[sequence->past + token] == 0)
            memset(channels.fresh + (one->input + token) * channels.stride, 0, channels.count * sizeof(float));
}

static void keep_rows(const Passage *one, Channels channels) {
    float *row = one->after + one->sizes.summary + channels.first;
    for (size_t late = one->settled; late < one->end + one->sizes.history; late++, row += one->sizes.row)
        memmove(row, values_at(one, channels, late), channels.count * sizeof(float));
}

typedef struct {
    size_t channels;
    const float *weights; /* [tap][channel] */
    const float *bias;    /* or NULL */
} Convolution;

static void convolve(const Passage *one, Convolution filter, Channels channels, size_t position, float *restrict out) {
    size_t count = channels.count;
    if (filter.bias) memcpy(out, filter.bias + channels.first, count * sizeof(float));
    else memset(out, 0, count * sizeof(float));
    const float *weights = filter.weights + channels.first, *values = NULL;
    for (size_t tap = 0; tap <= one->sizes.history; tap++, weights += filter.channels) {
        values = values_at(one, channels, position + tap);
        EACH_RUN (at, left, count)
            store_some(
                out + at, left,
                multiply_add(load_some(weights + at, left), load_some(values + at, left), load_some(out + at, left)));
    }
    /* The tokens' rows lie too far apart for the CPU to guess. */
    for (size_t at = 0; at < count; at += 16) prefetch(values + at, 2 * channels.stride * sizeof(float));
}

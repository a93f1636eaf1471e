/* The gated delta rule, token by token, so that it does not matter how many go at once. A state's summary is
   [value head][panel][key_dim][PANEL]: the columns do not depend on each other, and a panel of them stays in L1 while
   the tokens go past. Its rows are q, k and v before the convolution, then b and a. */

#define DELTA_TOKENS 16 /* that go past a panel at once */
#define PANEL_VECTORS (PANEL / LANES)
#define ACROSS_PANEL UNROLL for (int vector = 0; vector < PANEL_VECTORS; vector++)

typedef struct {
    Recurrence sizes;
    size_t key_heads, group, key_dim, value_dim; /* `group` value heads share a key head */
    Convolution filter;
    const float *decay, *bias, *gain;
    Projection qkvz, ba, out; /* Where either of the first two is one matrix, its rows come by key head. */
} GatedDelta;

INLINE size_t padded_values(const GatedDelta *part) { return panels_in(part->value_dim) * PANEL; }

static size_t read_gated_delta(Fields *fields, const Decoder *decoder, void *settings) {
    GatedDelta *part = settings;
    size_t heads = read_size(fields, "value_heads"), taps = read_size(fields, "taps");
    part->key_heads = read_size(fields, "key_heads");
    part->key_dim = read_size(fields, "key_dim");
    part->value_dim = read_size(fields, "value_dim");
    size_t values = heads * part->value_dim, channels = 2 * part->key_heads * part->key_dim + values;
    part->qkvz = read_projection(fields, (Role[]){{"q", channels}, {"z", values}}, 2, decoder->hidden);
    part->ba = read_projection(fields, (Role[]){{"b", heads}, {"a", heads}}, 2, decoder->hidden);
    part->out = read_projection(fields, &(Role){"out", decoder->hidden}, 1, values);
    part->filter = (Convolution){channels, read_vector(fields, "delta_conv", taps * channels, true)};
    part->decay = read_vector(fields, "delta_decay", heads, true);
    part->bias = read_vector(fields, "delta_bias", heads, true);
    part->gain = read_vector(fields, "delta_gain", part->value_dim, true);
    if (expect(fields, part->key_heads && heads % part->key_heads == 0, "the heads do not divide into groups"))
        part->group = heads / part->key_heads;
    part->sizes = (Recurrence){heads * part->key_dim * padded_values(part), channels + 2 * heads, taps - 1};
    return RECURRENCE_BUFFERS;
}

/* One token, as one value head sees it. */
typedef struct {
    const float *query, *key;
    float overlap; /* query . key */
    float decay, strength;
} DeltaToken;

/* Takes a panel past one token. Its `values` become its outputs. `after` may be `before`. */
static void apply_delta(size_t key_dim, const DeltaToken *token, float *values, const float *before, float *after) {
    const float *query = token->query, *key = token->key;
    Floats recalled[PANEL_VECTORS] = {0}, answers[PANEL_VECTORS] = {0}, news[PANEL_VECTORS];
    Floats decay = splat(token->decay);
    for (size_t dim = 0; dim < key_dim; dim++) {
        const float *line = before + dim * PANEL;
        for (size_t at = 0; before != after && at < PANEL; at += 16) {
            prefetch(line + at, PREFETCH_BYTES);
            prefetch(after + dim * PANEL + at, 0);
        }
        ACROSS_PANEL {
            Floats held = load(line + vector * LANES);
            IN_REGISTER(held);
            recalled[vector] = multiply_add(splat(key[dim]), held, recalled[vector]);
            answers[vector] = multiply_add(splat(query[dim]), held, answers[vector]);
        }
    }
    ACROSS_PANEL {
        news[vector] = token->strength * (load(values + vector * LANES) - decay * recalled[vector]);
        store(values + vector * LANES, decay * answers[vector] + token->overlap * news[vector]);
    }
    for (size_t dim = 0; dim < key_dim; dim++) {
        Floats factor = splat(key[dim]);
        ACROSS_PANEL {
            size_t at = dim * PANEL + vector * LANES;
            store(after + at, multiply_add(factor, news[vector], decay * load(before + at)));
        }
    }
}

typedef struct {
    const GatedDelta *part;
    float eps;
    Passage *passages;
    float *qkvz, *ba;
    Inputs mixed;
    float *scratch; /* `scratch_size` floats for each thread */
    size_t scratch_size;
} DeltaPlan;

enum { DELTA_Q, DELTA_K, DELTA_V, DELTA_Z, DELTA_B, DELTA_A, DELTA_ROLES };

/* Where a key head has each of its inputs. */
static void find_channels(const DeltaPlan *plan, size_t head, Channels *found) {
    const GatedDelta *part = plan->part;
    size_t values = part->group * part->value_dim, heads = part->key_heads;
    size_t counts[] = {part->key_dim, part->key_dim, values, values, part->group, part->group};
    for (size_t role = 0, earlier = 0, kept = 0; role < DELTA_ROLES; role++) {
        const Projection *source = role < DELTA_B ? &part->qkvz : &part->ba;
        if (role == DELTA_B) earlier = 0;
        size_t row =
            source->count == 1 ? head * (source->rows / heads) + earlier : earlier * heads + head * counts[role];
        found[role] = (Channels){kept * heads + head * counts[role], counts[role],
                                 (role < DELTA_B ? plan->qkvz : plan->ba) + row, source->rows};
        earlier += counts[role], kept += role == DELTA_Z ? 0 : counts[role];
    }
}

static void convolve_and_activate(const GatedDelta *part, const Passage *one, Channels channels, size_t position,
                                  float *out) {
    convolve(one, part->filter, channels, position, out);
    EACH_RUN (at, left, channels.count) store_some(out + at, left, activate(SILU, load_some(out + at, left)));
}

static float dot_product(const float *a, const float *b, size_t count) {
    Floats sums = {0};
    EACH_RUN (at, left, count) sums = multiply_add(load_some(a + at, left), load_some(b + at, left), sums);
    return sum_lanes(sums);
}

/* Writes the query and then the key to `out`. */
static DeltaToken query_and_key(const GatedDelta *part, const Passage *one, const Channels *inputs, size_t position,
                                float *out) {
    size_t size = part->key_dim;
    for (size_t role = DELTA_Q; role <= DELTA_K; role++) {
        float *head = out + role * size;
        convolve_and_activate(part, one, inputs[role], position, head);
        float scale = 1 / sqrtf((dot_product(head, head, size) + 1e-6f) * (role == DELTA_Q ? size : 1));
        for (size_t dim = 0; dim < size; dim++) head[dim] *= scale;
    }
    return (DeltaToken){out, out + size, dot_product(out, out + size, size)};
}

static void set_gates(const GatedDelta *part, size_t head, float b, float a, DeltaToken *token) {
    float time = a + part->bias[head], decay = expf(-expf(part->decay[head]) * (time > 20 ? time : log1pf(expf(time))));
    token->decay = decay < 1e-20f ? 0 : decay; /* Subnormal products would be slow. */
    token->strength = 1 / (1 + expf(-b));
}

static void write_head(const DeltaPlan *plan, size_t token, size_t head, const float *values, const float *gate) {
    size_t size = plan->part->value_dim;
    float *out = plan->mixed.floats + token * plan->mixed.columns + head * size;
    normalize((Norm){plan->part->gain, NULL, plan->eps}, values, size, out);
    EACH_RUN (at, left, size)
        store_some(out + at, left, load_some(out + at, left) * activate(SILU, load_some(gate + at, left)));
    if (size % BLOCK == 0) round_values(&plan->mixed, token, head * size, out, size);
}

/* All that a key head and its value heads do for one sequence. Unsettled tokens change only a copy in `scratch`. */
static void run_key_head(const DeltaPlan *plan, const Passage *one, size_t key_head, float *scratch) {
    const GatedDelta *part = plan->part;
    size_t size = part->value_dim, padded = padded_values(part), square = part->key_dim * padded;
    size_t history = part->sizes.history, own = key_head * part->group * square;
    float *values = scratch + part->group * square, *keys = values + DELTA_TOKENS * padded;
    const float *before = one->before + own;
    float *settled = one->after + own;
    Channels inputs[DELTA_ROLES];
    find_channels(plan, key_head, inputs);
    for (size_t role = 0; role < DELTA_ROLES; role++) clear_padding(one, inputs[role]);
    if (one->settled == one->from) memmove(settled, before, part->group * square * sizeof(float));
    for (size_t first = one->from; first < one->end; first += DELTA_TOKENS) {
        size_t count = smaller(DELTA_TOKENS, one->end - first);
        DeltaToken tokens[DELTA_TOKENS];
        for (size_t token = 0; token < count; token++)
            tokens[token] = query_and_key(part, one, inputs, first + token, keys + token * 2 * part->key_dim);
        for (size_t member = 0; member < part->group; member++) {
            size_t head = key_head * part->group + member;
            Channels all = inputs[DELTA_V],
                     v = {all.first + member * size, size, all.fresh + member * size, all.stride};
            for (size_t token = 0, late = first + history; token < count; token++, late++) {
                convolve_and_activate(part, one, v, first + token, values + token * padded);
                memset(values + token * padded + size, 0, (padded - size) * sizeof(float));
                set_gates(part, head, values_at(one, inputs[DELTA_B], late)[member],
                          values_at(one, inputs[DELTA_A], late)[member], &tokens[token]);
            }
            for (size_t column = 0, at = member * square; column < padded; column += PANEL, at += part->key_dim * PANEL)
                for (size_t token = 0, position = first; token < count; token++, position++) {
                    const float *state = position == one->from ? before : position <= one->settled ? settled : scratch;
                    apply_delta(part->key_dim, &tokens[token], values + token * padded + column, state + at,
                                (position < one->settled ? settled : scratch) + at);
                }
            for (size_t position = larger(first, one->wanted); position < first + count; position++)
                write_head(plan, one->output + position - one->wanted, head, values + (position - first) * padded,
                           values_at(one, inputs[DELTA_Z], position + history) + member * size);
        }
    }
    for (size_t role = 0; role < DELTA_ROLES; role++)
        if (role != DELTA_Z) keep_rows(one, inputs[role]);
}

static void plan_gated_delta(const Task *task, Memory *memory, void *plan) {
    const GatedDelta *part = task->part->settings;
    size_t scratch = part->sizes.summary / part->key_heads + DELTA_TOKENS * (padded_values(part) + 2 * part->key_dim);
    *(DeltaPlan *)plan = (DeltaPlan){.part = part,
                                     .eps = task->decoder->final_norm.eps,
                                     .passages = plan_passages(task, memory, part->sizes),
                                     .qkvz = borrow(memory, task->inputs.count, part->qkvz.rows * sizeof(float)),
                                     .ba = borrow(memory, task->inputs.count, part->ba.rows * sizeof(float)),
                                     .mixed = inner_inputs(task, memory, part->out.matrices->columns),
                                     .scratch = borrow(memory, task->threads, scratch * sizeof(float)),
                                     .scratch_size = scratch};
}

static void run_gated_delta(Worker *worker, const Task *task, void *place) {
    const DeltaPlan *plan = place;
    const GatedDelta *part = plan->part;
    project(worker, &part->ba, task->inputs, 0, plan->ba);
    project(worker, &part->qkvz, task->inputs, 0, plan->qkvz);
    float *scratch = plan->scratch + worker->index * plan->scratch_size;
    size_t sequences = task->step->sequence_count;
    PARALLEL_FOR (worker, item, part->key_heads * sequences)
        run_key_head(plan, &plan->passages[item % sequences], item / sequences, scratch);
    if (part->value_dim % BLOCK)
        PARALLEL_FOR (worker, token, plan->mixed.count) round_token(&plan->mixed, token);
    project(worker, &part->out, plan->mixed, 0, task->out);
}

static const PartKind gated_delta_kind = {.name = "gated_delta",
                                          .settings_size = sizeof(GatedDelta),
                                          .plan_size = sizeof(DeltaPlan),
                                          .read = read_gated_delta,
                                          .fits = recurrence_fits,
                                          .plan = plan_gated_delta,
                                          .run = run_gated_delta};

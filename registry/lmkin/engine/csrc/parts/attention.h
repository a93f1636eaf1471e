/* Causal attention. For each key/value head, its state has keys as [page][head_dim][PAGE_TOKENS] and values as
   [panel][capacity][PANEL]. A page is as wide as a panel, so one product serves both. With a window, a third
   buffer says at which position the state starts. */

#define PAGE_TOKENS 32
#define PANEL PAGE_TOKENS
#define MAX_QUERIES 8 /* per pass over a head's keys */

INLINE size_t pages_in(size_t tokens) { return runs_in(tokens, PAGE_TOKENS); }
INLINE size_t panels_in(size_t dims) { return runs_in(dims, PANEL); }

typedef struct {
    size_t heads, kv_heads, head_dim;
    size_t window; /* 0 if a query sees all earlier keys */
    size_t rotary; /* among the decoder's, from 1. 0 is none */
    bool grouped_qkv, gated, whole_norms, value_norm;
    size_t own_roles;   /* how many of k and v it projects. With k alone, that gives the values too */
    const Part *lender; /* whose state it reads if it projects neither */
    float scale, softcap;
    const float *slopes, *sinks; /* for each head, or NULL. The first is ALiBi */
    Norm q_norm, k_norm;
    Projection qkv, out;
} Attention;

enum { KEYS, VALUES, FIRST_HELD };

static const PartKind attention_kind;

/* `number` counts the parts from 1. */
static const Part *find_lender(Fields *fields, const Decoder *decoder, const Attention *part, size_t number) {
    const Part *lender = number <= decoder->part_count ? &decoder->parts[number - 1] : NULL;
    const Attention *other =
        lender && lender->kind == &attention_kind && lender->buffer_count ? lender->settings : NULL;
    expect(fields,
           other && other->kv_heads == part->kv_heads && other->head_dim == part->head_dim &&
               other->window == part->window,
           "no earlier attention has such keys");
    return lender;
}

static size_t read_attention(Fields *fields, const Decoder *decoder, void *settings) {
    Attention *part = settings;
    part->heads = read_size(fields, "num_heads");
    part->kv_heads = read_size(fields, "num_kv_heads");
    part->head_dim = read_size(fields, "head_dim");
    part->window = read_count(fields, "window");
    part->rotary = read_count(fields, "rotary");
    part->grouped_qkv = read_flag(fields, "grouped_qkv");
    part->scale = read_number(fields, "score_scale");
    part->softcap = read_number(fields, "attention_softcap");
    part->slopes = read_floats(fields, "slopes", part->heads);
    part->sinks = read_vector(fields, "sinks", part->heads, false);
    part->gated = read_flag(fields, "gated_output");
    part->whole_norms = read_flag(fields, "whole_qk_norms");
    part->value_norm = read_flag(fields, "value_norm");
    part->own_roles = read_flag(fields, "keys_as_values") ? 1 : 2;
    size_t lender = read_count(fields, "keys_from");
    if (lender) part->lender = find_lender(fields, decoder, part, lender), part->own_roles = 0;
    size_t queries = part->heads * part->head_dim, keys = part->kv_heads * part->head_dim;
    part->q_norm = read_norm(fields, "q_norm", part->whole_norms ? queries : part->head_dim);
    part->k_norm = read_norm(fields, "k_norm", part->whole_norms ? keys : part->head_dim);
    Role roles[] = {{"q", queries * (1 + part->gated)}, {"k", keys}, {"v", keys}};
    part->qkv = read_projection(fields, roles, 1 + part->own_roles, decoder->hidden);
    expect(fields,
           part->gated + part->whole_norms + part->grouped_qkv < 2 && !(part->whole_norms && part->own_roles == 1),
           "these kinds of attention do not go together");
    part->out = read_projection(fields, &(Role){"out", decoder->hidden}, 1, queries);
    expect(fields, part->kv_heads && part->heads % part->kv_heads == 0, "the heads do not divide into groups");
    if (expect(fields, part->rotary <= decoder->rotary_count, "unknown rotary") && part->rotary)
        expect(fields, decoder->rotaries[part->rotary - 1].dims <= part->head_dim, "too many rotary dimensions");
    return part->lender ? 0 : part->window ? 3 : 2;
}

INLINE size_t first_held(const Attention *part, const Buffer *state) {
    return part->window ? LOAD(uint32_t, state[FIRST_HELD].data) : 0;
}

INLINE size_t first_key(const Attention *part, size_t position) {
    return part->window && position >= part->window ? position + 1 - part->window : 0;
}

INLINE size_t capacity_of(const Attention *part, const Sequence *sequence, const Buffer *state) {
    return state[KEYS].bytes / (part->kv_heads * part->head_dim * float_bytes(sequence->cache_type));
}

static bool attention_fits(const void *settings, const Sequence *sequence, const Buffer *state) {
    const Attention *part = settings;
    if (part->window && state[FIRST_HELD].bytes != sizeof(uint32_t)) return false;
    size_t capacity = capacity_of(part, sequence, state), first = first_held(part, state);
    size_t per_dim = capacity * part->kv_heads * float_bytes(sequence->cache_type);
    return capacity % PAGE_TOKENS == 0 && first % PAGE_TOKENS == 0 && first <= first_key(part, sequence->past) &&
           sequence->past + sequence->length <= first + capacity && state[KEYS].bytes == per_dim * part->head_dim &&
           state[VALUES].bytes == per_dim * panels_in(part->head_dim) * PANEL;
}

/* out[row][0..31] = sum over k of factors[row][k] * panel[k][0..31]. */
typedef struct {
    const float *factors;
    const uint8_t *panel;
    float *out;
    size_t depth, factor_stride, out_stride;
} PanelProduct;

INLINE void multiply_panel_as(FloatType type, int rows, PanelProduct job) {
    size_t item = float_bytes(type);
    for (int column = 0; column < PANEL; column += 2 * LANES) {
        Floats sums[QUERIES_AT_ONCE][2] = {0};
        for (size_t k = 0; k < job.depth; k++) {
            const uint8_t *line = job.panel + (k * PANEL + column) * item;
            prefetch(line, PREFETCH_BYTES);
            if (2 * LANES * item > 64) prefetch(line, PREFETCH_BYTES + 64);
            Floats left = load_as(type, line), right = load_as(type, line + LANES * item);
            UNROLL for (int row = 0; row < rows; row++) {
                sums[row][0] += job.factors[row * job.factor_stride + k] * left;
                sums[row][1] += job.factors[row * job.factor_stride + k] * right;
            }
        }
        UNROLL for (int row = 0; row < rows; row++) {
            store(job.out + row * job.out_stride + column, sums[row][0]);
            store(job.out + row * job.out_stride + column + LANES, sums[row][1]);
        }
    }
}

static void multiply_panel(FloatType type, size_t rows, PanelProduct job) {
    UNROLL for (int size = QUERIES_AT_ONCE; size > 0; size--) for (; rows >= (size_t)size; rows -= size) {
        if (type == FLOAT32) multiply_panel_as(FLOAT32, size, job);
        else if (type == FLOAT16) multiply_panel_as(FLOAT16, size, job);
        else multiply_panel_as(BFLOAT16, size, job);
        job.factors += size * job.factor_stride;
        job.out += size * job.out_stride;
    }
}

/* A sequence's queries that share a key/value head are numbered token by token. A pass attends for some of them. */
typedef struct {
    size_t first_token, first, count;
} Pass;

typedef struct {
    const Task *task;
    const Attention *part;
    Rotary rotary;
    const float *turns, *query_scales;
    Pass *passes;
    size_t pass_count;
    float *qkv;
    Inputs attended;
    float *scratch; /* `scratch_size` floats for each thread */
    size_t scratch_size;
} AttentionPlan;

/* Of the heads that belong to key/value head `head`: its queries, then its key, then its value. A query's gate follows
   it. `row` counts the task's inputs. */
INLINE float *head_in(const AttentionPlan *plan, size_t row, size_t head, size_t member) {
    const Attention *part = plan->part;
    size_t group = part->heads / part->kv_heads;
    size_t number = part->grouped_qkv ? head * (group + part->own_roles) + member
                    : member < group  ? (head * group + member) * (1 + part->gated)
                                      : part->heads * (1 + part->gated) + (member - group) * part->kv_heads + head;
    return plan->qkv + row * part->qkv.rows + number * part->head_dim;
}

typedef struct {
    uint8_t *keys, *values;
    size_t capacity, first;
} HeadCache;

INLINE HeadCache head_cache(const AttentionPlan *plan, const Sequence *sequence, size_t head) {
    const Attention *part = plan->part;
    const Buffer *state =
        part->lender ? sequence->buffers + part->lender->first_buffer : state_of(plan->task, sequence);
    size_t capacity = capacity_of(part, sequence, state), size = part->head_dim;
    size_t before = head * capacity * float_bytes(sequence->cache_type);
    return (HeadCache){state[KEYS].data + before * size, state[VALUES].data + before * panels_in(size) * PANEL,
                       capacity, first_held(part, state)};
}

static void norm_whole(const Attention *part, float *queries) {
    size_t size = part->heads * part->head_dim;
    normalize(part->q_norm, queries, size, queries);
    if (part->own_roles) normalize(part->k_norm, queries + size, part->kv_heads * part->head_dim, queries + size);
}

static void norm_and_rotate(const AttentionPlan *plan, Norm norm, const Token *token, float *restrict head) {
    if (!plan->part->whole_norms) normalize(norm, head, plan->part->head_dim, head);
    if (!plan->turns) return;
    Rotary rotary = plan->rotary;
    size_t pairs = rotary.dims / 2;
    const float *restrict cosines = plan->turns + token->row * rotary.dims, *restrict sines = cosines + pairs;
    for (size_t pair = 0; pair < pairs; pair++) {
        size_t first = rotary.interleaved ? 2 * pair : pair, second = rotary.interleaved ? first + 1 : first + pairs;
        float a = head[first], b = head[second];
        head[first] = a * cosines[pair] - b * sines[pair];
        head[second] = b * cosines[pair] + a * sines[pair];
    }
}

static void append(const AttentionPlan *plan, const Token *token, size_t head) {
    HeadCache cache = head_cache(plan, token->sequence, head);
    FloatType type = token->sequence->cache_type;
    const Attention *part = plan->part;
    size_t size = part->head_dim, group = part->heads / part->kv_heads, at = token->position - cache.first;
    float *key = head_in(plan, token->row, head, group),
          *value = head_in(plan, token->row, head, group + part->own_roles - 1);
    float scale = part->value_norm ? inverse_rms(value, size, plan->task->decoder->final_norm.eps) : 1;
    for (size_t panel = 0; panel < panels_in(size); panel++)
        for (size_t lane = 0, dim = panel * PANEL; lane < PANEL; lane++, dim++)
            store_as(type, cache.values, (panel * cache.capacity + at) * PANEL + lane,
                     dim < size ? scale * value[dim] : 0);
    norm_and_rotate(plan, part->k_norm, token, key);
    for (size_t dim = 0; dim < size; dim++)
        store_as(type, cache.keys, (at / PAGE_TOKENS * size + dim) * PAGE_TOKENS + at % PAGE_TOKENS, key[dim]);
}

/* Turns a query's scores for the keys from `start` to `end`, whole pages, into weights, and returns 1 / their sum.
   A key that it cannot see gets exactly 0, so the result does not depend on the other queries of the pass. */
static float weigh_keys(const Attention *part, const Token *token, size_t head, float *scores, size_t start,
                        size_t end) {
    const float *ranks = token->sequence->key_ranks;
    float slope = part->slopes ? part->slopes[head] : 0, cap = part->softcap;
    size_t first = first_key(part, token->position), last = token->position;
    for (size_t key = start; cap && key < end; key += LANES) store(scores + key, soft_cap(load(scores + key), cap));
    if (ranks) {
        float own = ranks[last];
        for (size_t key = first; key <= last; key++) {
            float hidden = ranks[key] != 0 ? 0 : -INFINITY;
            scores[key] += slope * (ranks[key] - own) + hidden;
        }
    } else if (slope != 0) {
        for (int key = first; key <= (int)last; key++) scores[key] += slope * (key - (int)last);
    }
    for (size_t key = start; key < first; key++) scores[key] = -INFINITY;
    for (size_t key = last + 1; key < end; key++) scores[key] = -INFINITY;
    return softmax(scores + start, end - start, part->sinks ? part->sinks[head] : -INFINITY);
}

/* Writes the floats of `attended`, and its blocks too if a head is whole blocks. */
static void attend(const AttentionPlan *plan, Pass pass, size_t head, float *scratch) {
    const Attention *part = plan->part;
    const Inputs *out = &plan->attended;
    size_t size = part->head_dim, group = part->heads / part->kv_heads, stride = panels_in(size) * PANEL;
    const Token *tokens[MAX_QUERIES];
    size_t heads[MAX_QUERIES];
    const float *gates[MAX_QUERIES];
    bool has_all = plan->task->inputs.count == plan->task->step->tokens; /* else it has those that go on */
    float *vectors = scratch, *scores = scratch + MAX_QUERIES * stride, normalisers[MAX_QUERIES];
    for (size_t row = 0; row < pass.count; row++) {
        size_t member = (pass.first + row) % group;
        tokens[row] = &out->tokens[pass.first_token + (pass.first + row) / group], heads[row] = head * group + member;
        float *query = head_in(plan, has_all ? tokens[row]->row : (size_t)(tokens[row] - out->tokens), head, member);
        gates[row] = query + size;
        float scale = part->scale * (plan->query_scales ? plan->query_scales[tokens[row]->row] : 1);
        norm_and_rotate(plan, part->q_norm, tokens[row], query);
        for (size_t dim = 0; dim < size; dim++) vectors[row * stride + dim] = query[dim] * scale;
    }
    const Sequence *sequence = tokens[0]->sequence;
    HeadCache cache = head_cache(plan, sequence, head);
    size_t first = first_key(part, tokens[0]->position), seen = tokens[pass.count - 1]->position + 1;
    size_t line = PANEL * float_bytes(sequence->cache_type);
    size_t start = first / PAGE_TOKENS * PAGE_TOKENS, end = pages_in(seen) * PAGE_TOKENS;
    size_t score_stride = end + 16; /* rows a power of two apart would evict each other from L1 */
    for (size_t key = start; key < end; key += PAGE_TOKENS)
        multiply_panel(sequence->cache_type, pass.count,
                       (PanelProduct){vectors, cache.keys + (key - cache.first) / PAGE_TOKENS * size * line,
                                      scores + key, size, stride, score_stride});
    for (size_t row = 0; row < pass.count; row++)
        normalisers[row] = weigh_keys(part, tokens[row], heads[row], scores + row * score_stride, start, end);
    for (size_t panel = 0; panel < panels_in(size); panel++)
        multiply_panel(sequence->cache_type, pass.count,
                       (PanelProduct){scores + first,
                                      cache.values + (panel * cache.capacity + first - cache.first) * line,
                                      vectors + panel * PANEL, seen - first, score_stride, stride});
    for (size_t row = 0; row < pass.count; row++) {
        size_t token = tokens[row] - out->tokens;
        float *result = out->floats + token * out->columns + heads[row] * size;
        for (size_t dim = 0; dim < size; dim++) result[dim] = vectors[row * stride + dim] * normalisers[row];
        EACH_RUN (at, left, part->gated ? size : 0)
            store_some(result + at, left, load_some(result + at, left) * sigmoid(load_some(gates[row] + at, left)));
        if (size % BLOCK == 0) round_values(out, token, heads[row] * size, result, size);
    }
}

/* Fewer queries go together where that gives every thread a pass. */
static void plan_passes(const Task *task, Memory *memory, AttentionPlan *plan) {
    Batch batch = task->onward;
    size_t group = plan->part->heads / plan->part->kv_heads, together = MAX_QUERIES;
    while (together > 1 && batch.count * plan->part->heads <= together / 2 * task->threads) together /= 2;
    plan->passes = allocate(memory, batch.count * group / together + task->step->sequence_count, sizeof(Pass));
    for (size_t token = 0, length; token < batch.count && !memory->failed; token += length) {
        const Sequence *sequence = batch.tokens[token].sequence;
        length = sequence->past + sequence->length - batch.tokens[token].position;
        for (size_t first = 0; first < length * group; first += together)
            plan->passes[plan->pass_count++] = (Pass){token, first, smaller(together, length * group - first)};
    }
}

static void plan_attention(const Task *task, Memory *memory, void *place) {
    const Attention *part = task->part->settings;
    const Step *step = task->step;
    AttentionPlan plan = {task, part};
    if (part->rotary) {
        plan.rotary = task->decoder->rotaries[part->rotary - 1], plan.turns = task->turns[part->rotary - 1];
        plan.query_scales = step->positions[part->rotary - 1].query_scales;
    }
    plan_passes(task, memory, &plan);
    size_t longest = 0;
    for (size_t index = 0; index < step->sequence_count; index++)
        longest = larger(longest, step->sequences[index].past + step->sequences[index].length);
    plan.scratch_size = MAX_QUERIES * (panels_in(part->head_dim) * PANEL + (pages_in(longest) + 1) * PAGE_TOKENS);
    plan.scratch = borrow(memory, task->threads, plan.scratch_size * sizeof(float));
    plan.qkv = borrow(memory, task->inputs.count, part->qkv.rows * sizeof(float));
    plan.attended = inner_inputs(task, memory, part->heads * part->head_dim);
    *(AttentionPlan *)place = plan;
}

static void run_attention(Worker *worker, const Task *task, void *place) {
    const AttentionPlan *plan = place;
    const Attention *part = plan->part;
    size_t count = task->inputs.count, runs = part->lender ? 0 : pages_in(count);
    project(worker, &part->qkv, task->inputs, 0, plan->qkv);
    if (part->whole_norms)
        PARALLEL_FOR (worker, token, count) norm_whole(part, plan->qkv + token * part->qkv.rows);
    PARALLEL_FOR (worker, item, part->kv_heads * runs)
        for (size_t first = item % runs * PAGE_TOKENS, token = first; token < smaller(count, first + PAGE_TOKENS);
             token++)
            append(plan, &task->inputs.tokens[token], item / runs);
    float *scratch = plan->scratch + worker->index * plan->scratch_size;
    PARALLEL_FOR (worker, item, part->kv_heads * plan->pass_count)
        attend(plan, plan->passes[item % plan->pass_count], item / plan->pass_count, scratch);
    if (part->head_dim % BLOCK)
        PARALLEL_FOR (worker, token, plan->attended.count) round_token(&plan->attended, token);
    project(worker, &part->out, plan->attended, 0, task->out);
}

static const PartKind attention_kind = {.name = "attention",
                                        .settings_size = sizeof(Attention),
                                        .plan_size = sizeof(AttentionPlan),
                                        .read = read_attention,
                                        .fits = attention_fits,
                                        .plan = plan_attention,
                                        .run = run_attention};

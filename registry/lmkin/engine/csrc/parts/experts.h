/* A mixture of MLPs, of which a router chooses a few for each token. */

typedef struct {
    size_t count, chosen;
    bool renormalized, sigmoid_router, rounds_inner;
    float routed_scale;
    const float *choice_bias, *expert_scales; /* or NULL */
    Projection router;
    Mlp *mlps;
    Mlp shared;                /* of size 0 if there is none */
    Projection shared_router;  /* with no rows if there is none */
    const float *router_scale; /* Only a mixture with this has the norms. */
    Norm shared_norm, shared_post_norm, experts_norm, experts_post_norm;
} Mixture;

static void read_shared_expert(Fields *fields, size_t hidden, Mixture *part) {
    if (has_layer(fields, "down"))
        part->shared = with_weights(read_mlp_fields(fields, "shared_expert."), fields, "", hidden);
    if (has_layer(fields, "shared_router"))
        part->shared_router = read_projection(fields, &(Role){"shared_router", 1}, 1, hidden);
    part->router_scale = read_vector(fields, "router_scale", hidden, false);
    part->shared_norm = read_norm(fields, "mlp_norm", hidden);
    part->shared_post_norm = read_norm(fields, "shared_post_norm", hidden);
    part->experts_norm = read_norm(fields, "experts_norm", hidden);
    part->experts_post_norm = read_norm(fields, "experts_post_norm", hidden);
}

static size_t read_experts(Fields *fields, const Decoder *decoder, void *settings) {
    Mixture *part = settings;
    size_t count = part->count = read_size(fields, "experts.count");
    part->chosen = read_size(fields, "experts.chosen");
    part->renormalized = read_flag(fields, "experts.renormalized");
    part->sigmoid_router = read_flag(fields, "experts.sigmoid_router");
    part->routed_scale = read_number(fields, "experts.routed_scale");
    part->choice_bias = read_vector(fields, "choice_bias", count, false);
    part->expert_scales = read_vector(fields, "expert_scales", count, false);
    part->router = read_projection(fields, &(Role){"router", count}, 1, decoder->hidden);
    read_shared_expert(fields, decoder->hidden, part);
    Mlp mlp = read_mlp_fields(fields, "mlp.");
    part->mlps = keep(fields, part->count, sizeof(Mlp));
    expect(fields, part->chosen <= part->count, "more experts are chosen than there are");
    for (size_t expert = 0; part->mlps && expert < part->count; expert++) {
        char suffix[24];
        snprintf(suffix, sizeof suffix, ".%zu", expert);
        part->mlps[expert] = with_weights(mlp, fields, suffix, decoder->hidden);
        part->rounds_inner |= any_rounds_its_own(&part->mlps[expert].down);
    }
    return 0;
}

/* One of a token's experts. Its input and output are at `slot`, among those of that expert's other tokens. */
typedef struct {
    size_t expert, slot;
    float weight;
} Choice;

/* A chunk of slots that go to one expert. */
typedef struct {
    size_t expert, first, count;
} Group;

typedef struct {
    Choice *choices;     /* [token][chosen] */
    size_t *slot_tokens; /* whose input each slot holds */
    size_t *next_slots;  /* for each expert */
    Group *groups;
    size_t group_count; /* here and not in borrowed memory, since a thread that lags behind still needs it */
    float *logits;      /* [token][expert] */
    float *scores;      /* [thread][the weights, the merits][padded count] */
    Inputs for_router, for_experts, for_shared; /* all the task's own, unless the mixture has norms */
    Token *tokens;                              /* of the slots */
    Inputs gathered, inner, shared_inner;
    float *outputs, *shared_outputs, *shared_logits;
} Routing;

/* Whole vectors, and whole cache lines. */
INLINE size_t padded_count(const Mixture *part) { return runs_in(part->count, 16) * 16; }

static void choose_experts(const Mixture *part, const float *logits, float *scores, Choice *choices) {
    size_t padded = padded_count(part);
    for (size_t expert = 0; expert < padded; expert++)
        scores[expert] = expert < part->count ? logits[expert] : -INFINITY;
    float normaliser = part->sigmoid_router ? 1 : softmax(scores, padded, -INFINITY), *merits = scores + padded;
    for (size_t expert = 0; part->sigmoid_router && expert < padded; expert += LANES)
        store(scores + expert, sigmoid(load(scores + expert)));
    for (size_t expert = 0; expert < padded; expert++) {
        float bias = expert >= part->count ? -INFINITY : part->choice_bias ? part->choice_bias[expert] : 0;
        merits[expert] = (scores[expert] *= normaliser) + bias;
    }
    float total = part->sigmoid_router ? 1e-6f : 0;
    for (size_t rank = 0; rank < part->chosen; rank++) {
        Floats peaks = splat(-INFINITY);
        for (size_t expert = 0; expert < padded; expert += LANES) peaks = maximum_of(load(merits + expert), peaks);
        float peak = REDUCE(Floats, peaks, maximum_of);
        size_t best = 0;
        while (merits[best] < peak && best + 1 < part->count) best++;
        choices[rank] = (Choice){.expert = best, .weight = scores[best]};
        total += scores[best];
        merits[best] = -INFINITY;
    }
    float scale = part->routed_scale / (part->renormalized ? total : 1);
    for (Choice *choice = choices; choice < choices + part->chosen; choice++)
        choice->weight *= part->expert_scales ? scale * part->expert_scales[choice->expert] : scale;
}

/* A counting sort of the choices by expert. Returns the number of groups. */
static size_t group_by_expert(const Mixture *part, const Routing *routing, size_t slots) {
    size_t *next = memset(routing->next_slots, 0, part->count * sizeof *next), groups = 0;
    for (size_t index = 0; index < slots; index++) next[routing->choices[index].expert]++;
    for (size_t expert = 0, first = 0; expert < part->count; expert++) {
        size_t end = first + next[expert];
        for (next[expert] = first; first < end; first += routing->groups[groups++].count)
            routing->groups[groups] = (Group){expert, first, smaller(TOKEN_CHUNK, end - first)};
    }
    for (size_t index = 0; index < slots; index++) {
        routing->choices[index].slot = next[routing->choices[index].expert]++;
        routing->slot_tokens[routing->choices[index].slot] = index / part->chosen;
    }
    return groups;
}

static void gather_inputs(const Routing *routing, Group group, Inputs inputs, bool with_floats, Inputs out) {
    for (size_t index = 0; index < group.count; index++) {
        size_t token = routing->slot_tokens[group.first + index];
        Inputs chunk = chunk_of(inputs, token / TOKEN_CHUNK);
        for (size_t block = 0; block < blocks_in(inputs.columns); block++)
            out.blocks[block * group.count + index] = chunk.blocks[block * chunk.count + token % TOKEN_CHUNK];
        routing->tokens[group.first + index] = inputs.tokens[token];
        if (with_floats || out.rank)
            memcpy(out.floats + index * out.columns, inputs.floats + token * out.columns, out.columns * sizeof(float));
    }
}

/* What `prepare_inputs` does, for one group. */
static void prepare_slots(const Projection *projection, Inputs group) {
    for (size_t token = 0; token < group.count; token++) round_for_each(projection, group, token, 0, group.columns);
    for (size_t member = 0; member < projection->count; member++)
        for (size_t first = 0; first < group.rank; first += FLOAT_ROWS) reduce_inputs(projection, member, group, first);
}

static void plan_experts(const Task *task, Memory *memory, void *place) {
    const Mixture *part = task->part->settings;
    size_t hidden = task->decoder->hidden, tokens = task->inputs.count, rank = task->inputs.rank;
    Batch slots = {borrow(memory, tokens * part->chosen, sizeof(Token)), tokens * part->chosen};
    Routing plan = {.choices = borrow(memory, slots.count, sizeof(Choice)),
                    .slot_tokens = borrow(memory, slots.count, sizeof(size_t)),
                    .next_slots = borrow(memory, part->count, sizeof(size_t)),
                    .groups = borrow(memory, slots.count, sizeof(Group)),
                    .logits = borrow(memory, tokens, part->count * sizeof(float)),
                    .scores = borrow(memory, task->threads, 2 * padded_count(part) * sizeof(float)),
                    .tokens = slots.tokens,
                    .gathered = make_inputs(borrow, memory, slots, hidden, rank),
                    .inner = make_inputs(borrow, memory, slots, part->mlps->size, rank),
                    .outputs = borrow(memory, slots.count, hidden * sizeof(float)),
                    .shared_logits = borrow(memory, tokens, sizeof(float))};
    plan.for_router = plan.for_experts = plan.for_shared = task->inputs;
    if (part->router_scale) {
        plan.for_experts = make_inputs(borrow, memory, task->onward, hidden, rank);
        plan.for_shared = make_inputs(borrow, memory, task->onward, hidden, rank);
    }
    if (part->shared.size) {
        plan.shared_inner = make_inputs(borrow, memory, task->onward, part->shared.size, rank);
        plan.shared_outputs = borrow(memory, tokens, hidden * sizeof(float));
    }
    *(Routing *)place = plan;
}

static void norm_token(Norm norm, const float *values, const Inputs *out, size_t token) {
    normalize(norm, values, out->columns, out->floats + token * out->columns);
    round_token(out, token);
}

static void norm_inputs(const Mixture *part, const Routing *routing, size_t token) {
    size_t hidden = routing->for_router.columns;
    float *residual = routing->for_router.floats + token * hidden;
    norm_token(part->experts_norm, residual, &routing->for_experts, token);
    norm_token(part->shared_norm, residual, &routing->for_shared, token);
    float scale = inverse_rms(residual, hidden, part->experts_norm.eps) / sqrtf(hidden);
    for (size_t index = 0; index < hidden; index++) residual[index] *= scale * part->router_scale[index];
    round_token(&routing->for_router, token);
}

static void add_outputs(const Mixture *part, const Routing *routing, size_t token, size_t hidden, float *restrict sum) {
    memset(sum, 0, hidden * sizeof(float));
    for (size_t rank = 0; rank < part->chosen; rank++) {
        Choice choice = routing->choices[token * part->chosen + rank];
        for (size_t index = 0; index < hidden; index++)
            sum[index] += choice.weight * routing->outputs[choice.slot * hidden + index];
    }
    if (!part->shared.size) return;
    float *shared = routing->shared_outputs + token * hidden;
    float weight = part->shared_router.rows ? 1 / (1 + expf(-routing->shared_logits[token])) : 1;
    for (size_t index = 0; index < hidden; index++) shared[index] *= weight;
    normalize(part->shared_post_norm, shared, hidden, shared);
    normalize(part->experts_post_norm, sum, hidden, sum);
    for (size_t index = 0; index < hidden; index++) sum[index] += shared[index];
}

/* Each chosen expert is read once for all its tokens, and the others not at all. */
static void run_experts(Worker *worker, const Task *task, void *plan) {
    const Mixture *part = task->part->settings;
    Routing *routing = plan;
    size_t hidden = task->decoder->hidden, blocks = blocks_in(part->mlps->size), tiles = tiles_in(hidden);
    Inputs inputs = routing->for_experts, gathered = routing->gathered, inner = routing->inner;
    if (part->router_scale)
        PARALLEL_FOR (worker, token, inputs.count) norm_inputs(part, routing, token);
    if (part->shared_router.rows) project(worker, &part->shared_router, routing->for_shared, 0, routing->shared_logits);
    if (part->shared.size)
        apply_mlp(worker, &part->shared, routing->for_shared, routing->shared_inner, routing->shared_outputs);
    project(worker, &part->router, routing->for_router, 0, routing->logits);
    float *scores = routing->scores + worker->index * 2 * padded_count(part);
    PARALLEL_FOR (worker, token, inputs.count)
        choose_experts(part, routing->logits + token * part->count, scores, routing->choices + token * part->chosen);
    PARALLEL_FOR (worker, once, 1) routing->group_count = group_by_expert(part, routing, gathered.count);
    size_t groups = routing->group_count;
    PARALLEL_FOR (worker, item, groups) {
        Group group = routing->groups[item];
        const Projection *first = &part->mlps[group.expert].gate_up;
        bool with_floats = reads_floats(first->matrices) || reads_floats(first->matrices + first->count - 1);
        gather_inputs(routing, group, inputs, with_floats, slice(gathered, group.first, group.count));
        prepare_slots(first, slice(gathered, group.first, group.count));
    }
    PARALLEL_FOR (worker, item, groups * blocks) {
        Group group = routing->groups[item / blocks];
        activate_block(&part->mlps[group.expert], slice(gathered, group.first, group.count), item % blocks,
                       slice(inner, group.first, group.count));
    }
    if (part->rounds_inner || inner.rank)
        PARALLEL_FOR (worker, item, groups) {
            Group group = routing->groups[item];
            prepare_slots(&part->mlps[group.expert].down, slice(inner, group.first, group.count));
        }
    PARALLEL_FOR (worker, item, groups * tiles) {
        Group group = routing->groups[item / tiles];
        write_tile(&part->mlps[group.expert].down, item % tiles, slice(inner, group.first, group.count), 0,
                   routing->outputs + group.first * hidden);
    }
    PARALLEL_FOR (worker, token, inputs.count) add_outputs(part, routing, token, hidden, task->out + token * hidden);
}

static const PartKind experts_kind = {.name = "experts",
                                      .settings_size = sizeof(Mixture),
                                      .plan_size = sizeof(Routing),
                                      .read = read_experts,
                                      .plan = plan_experts,
                                      .run = run_experts};

/* A mixture of MLPs, of which a router chooses a few for each token. */

typedef struct {
    size_t count, chosen;
    bool renormalized, rounds_inner;
    Projection router;
    Mlp *mlps;
} Mixture;

static size_t read_experts(Fields *fields, const Decoder *decoder, void *settings) {
    Mixture *part = settings;
    part->count = read_size(fields, "experts.count");
    part->chosen = read_size(fields, "experts.chosen");
    part->renormalized = read_flag(fields, "experts.renormalized");
    part->router = read_projection(fields, &(Role){"router", part->count}, 1, decoder->hidden);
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
    float *scores;      /* [thread][padded count] */
    Inputs gathered, inner;
    float *outputs;
} Routing;

/* Whole vectors, and whole cache lines. */
INLINE size_t padded_count(const Mixture *part) { return runs_in(part->count, 16) * 16; }

static void choose_experts(const Mixture *part, const float *logits, float *scores, Choice *choices) {
    size_t padded = padded_count(part);
    for (size_t expert = 0; expert < padded; expert++)
        scores[expert] = expert < part->count ? logits[expert] : -INFINITY;
    float normaliser = softmax(scores, padded), total = 0;
    for (size_t rank = 0; rank < part->chosen; rank++) {
        size_t best = 0;
        for (size_t expert = 1; expert < part->count; expert++) best = scores[expert] > scores[best] ? expert : best;
        choices[rank] = (Choice){.expert = best, .weight = scores[best]};
        total += scores[best];
        scores[best] = -1;
    }
    for (size_t rank = 0; rank < part->chosen; rank++)
        choices[rank].weight *= part->renormalized ? 1 / total : normaliser;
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
        if (with_floats)
            memcpy(out.floats + index * out.columns, inputs.floats + token * out.columns, out.columns * sizeof(float));
    }
}

static void round_slots(const Projection *projection, Inputs group) {
    for (size_t token = 0; token < group.count; token++) round_for_each(projection, group, token, 0, group.columns);
}

static void plan_experts(const Task *task, Memory *memory, void *plan) {
    const Mixture *part = task->part->settings;
    size_t hidden = task->decoder->hidden, tokens = task->inputs.count;
    Batch slots = {.count = tokens * part->chosen};
    *(Routing *)plan = (Routing){.choices = borrow(memory, slots.count, sizeof(Choice)),
                                 .slot_tokens = borrow(memory, slots.count, sizeof(size_t)),
                                 .next_slots = borrow(memory, part->count, sizeof(size_t)),
                                 .groups = borrow(memory, slots.count, sizeof(Group)),
                                 .logits = borrow(memory, tokens, part->count * sizeof(float)),
                                 .scores = borrow(memory, task->threads, padded_count(part) * sizeof(float)),
                                 .gathered = make_inputs(borrow, memory, slots, hidden, 0),
                                 .inner = make_inputs(borrow, memory, slots, part->mlps->size, 0),
                                 .outputs = borrow(memory, slots.count, hidden * sizeof(float))};
}

/* Each chosen expert is read once for all its tokens, and the others not at all. */
static void run_experts(Worker *worker, const Task *task, void *plan) {
    const Mixture *part = task->part->settings;
    Routing *routing = plan;
    size_t hidden = task->decoder->hidden, blocks = blocks_in(part->mlps->size), tiles = tiles_in(hidden);
    Inputs inputs = task->inputs, gathered = routing->gathered, inner = routing->inner;
    inputs.rank = 0;
    project(worker, &part->router, inputs, 0, routing->logits);
    float *scores = routing->scores + worker->index * padded_count(part);
    PARALLEL_FOR (worker, token, inputs.count)
        choose_experts(part, routing->logits + token * part->count, scores, routing->choices + token * part->chosen);
    PARALLEL_FOR (worker, once, 1) routing->group_count = group_by_expert(part, routing, gathered.count);
    size_t groups = routing->group_count;
    PARALLEL_FOR (worker, item, groups) {
        Group group = routing->groups[item];
        const Projection *first = &part->mlps[group.expert].gate_up;
        bool with_floats = reads_floats(first->matrices) || reads_floats(first->matrices + first->count - 1);
        gather_inputs(routing, group, inputs, with_floats, slice(gathered, group.first, group.count));
        round_slots(first, slice(gathered, group.first, group.count));
    }
    PARALLEL_FOR (worker, item, groups * blocks) {
        Group group = routing->groups[item / blocks];
        activate_block(&part->mlps[group.expert], slice(gathered, group.first, group.count), item % blocks,
                       slice(inner, group.first, group.count));
    }
    if (part->rounds_inner)
        PARALLEL_FOR (worker, item, groups) {
            Group group = routing->groups[item];
            round_slots(&part->mlps[group.expert].down, slice(inner, group.first, group.count));
        }
    PARALLEL_FOR (worker, item, groups * tiles) {
        Group group = routing->groups[item / tiles];
        write_tile(&part->mlps[group.expert].down, item % tiles, slice(inner, group.first, group.count), 0,
                   routing->outputs + group.first * hidden);
    }
    PARALLEL_FOR (worker, token, inputs.count) {
        float *restrict sum = memset(task->out + token * hidden, 0, hidden * sizeof(float));
        for (size_t rank = 0; rank < part->chosen; rank++) {
            Choice choice = routing->choices[token * part->chosen + rank];
            for (size_t index = 0; index < hidden; index++)
                sum[index] += choice.weight * routing->outputs[choice.slot * hidden + index];
        }
    }
}

static const PartKind experts_kind = {.name = "experts",
                                      .settings_size = sizeof(Mixture),
                                      .plan_size = sizeof(Routing),
                                      .read = read_experts,
                                      .plan = plan_experts,
                                      .run = run_experts};

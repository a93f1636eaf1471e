/* The MLP, and a mixture of them. */

/* A tile of the gate and one of up give one block of down's input, which as a rule never exists as floats in memory. */
static void activate_block(const Decoder *decoder, const Mlp *mlp, Inputs chunk, size_t block, Inputs out) {
    const Projection *both = &mlp->gate_up;
    TileProduct gate, up, next_up;
    size_t rows = smaller(BLOCK, decoder->mlp - block * BLOCK);
    size_t up_row = decoder->gated && both->count == 1 ? decoder->mlp : 0, shift = up_row % BLOCK;
    project_tile(both, 0, block, chunk, &gate);
    if (decoder->gated) project_tile(both, both->count - 1, up_row / BLOCK + block, chunk, &up);
    if (shift + rows > BLOCK) project_tile(both, 0, up_row / BLOCK + block + 1, chunk, &next_up);
    for (size_t token = 0; shift && token < chunk.count; token++)
        for (size_t row = 0; row < rows; row++)
            up.sums[token][row] =
                row + shift < BLOCK ? up.sums[token][row + shift] : next_up.sums[token][row + shift - BLOCK];
    /* Short loops over all the tokens, so that the CPU overlaps their long chains of operations. */
    float *gates = (float *)gate.sums, *ups = (float *)up.sums;
    Activation kind = decoder->activation;
    for (size_t index = 0; index < chunk.count * BLOCK; index += LANES)
        store(gates + index, activate(kind, load(gates + index)));
    for (size_t index = 0; decoder->gated && index < chunk.count * BLOCK; index += LANES)
        store(gates + index, load(gates + index) * load(ups + index));
    for (size_t token = 0; token < chunk.count; token++) {
        for (size_t row = rows; row < BLOCK; row++) gate.sums[token][row] = 0;
        round_block(gate.sums[token], out.blocks + block * chunk.count + token);
    }
    for (size_t token = 0; (out.rank || mlp->down.parts[0].in_floats) && token < chunk.count; token++)
        memcpy(out.floats + token * out.columns + block * BLOCK, gate.sums[token], rows * sizeof(float));
}

static void run_mlp(Worker *worker, const Decoder *decoder, const Mlp *mlp, Inputs inputs, Inputs inner, float *out) {
    size_t blocks = blocks_in(decoder->mlp);
    reduce_inputs(worker, &mlp->gate_up, inputs);
    PARALLEL_FOR (worker, item, chunks_in(inputs.count) * blocks)
        activate_block(decoder, mlp, chunk_of(inputs, item / blocks), item % blocks, chunk_of(inner, item / blocks));
    project(worker, &mlp->down, inner, 0, out);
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
    size_t *group_counts; /* for each layer: a thread that lags behind still needs the earlier ones */
    InputBlock *blocks;
    float *floats, *outputs;
} Routing;

static void choose_experts(const Decoder *decoder, const float *logits, float *scores, Choice *choices) {
    size_t padded = blocks_in(decoder->experts) * BLOCK;
    for (size_t expert = 0; expert < padded; expert++)
        scores[expert] = expert < decoder->experts ? logits[expert] : -INFINITY;
    float normaliser = softmax(scores, padded), total = 0;
    for (size_t rank = 0; rank < decoder->chosen; rank++) {
        size_t best = 0;
        for (size_t expert = 1; expert < decoder->experts; expert++)
            best = scores[expert] > scores[best] ? expert : best;
        choices[rank] = (Choice){.expert = best, .weight = scores[best]};
        total += scores[best];
        scores[best] = -1;
    }
    for (size_t rank = 0; rank < decoder->chosen; rank++)
        choices[rank].weight *= decoder->renormalized ? 1 / total : normaliser;
}

/* A counting sort of the choices by expert. Returns the number of groups. */
static size_t group_by_expert(const Decoder *decoder, const Routing *routing, size_t slots) {
    size_t *next = memset(routing->next_slots, 0, decoder->experts * sizeof *next), groups = 0;
    for (size_t index = 0; index < slots; index++) next[routing->choices[index].expert]++;
    for (size_t expert = 0, first = 0; expert < decoder->experts; expert++) {
        size_t end = first + next[expert];
        for (next[expert] = first; first < end; first += routing->groups[groups++].count)
            routing->groups[groups] = (Group){expert, first, smaller(TOKEN_CHUNK, end - first)};
    }
    for (size_t index = 0; index < slots; index++) {
        routing->choices[index].slot = next[routing->choices[index].expert]++;
        routing->slot_tokens[routing->choices[index].slot] = index / decoder->chosen;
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

/* Each chosen expert is read once for all its tokens, and the others not at all. */
static void run_experts(Worker *worker, const Decoder *decoder, size_t layer_index, const Routing *routing,
                        Inputs inputs, Inputs inner, float *scratch, float *out) {
    const Layer *layer = &decoder->layers[layer_index];
    size_t hidden = decoder->hidden, blocks = blocks_in(decoder->mlp), tiles = blocks_in(hidden);
    Inputs gathered = {0, hidden, routing->blocks, routing->floats};
    inputs.rank = inner.rank = 0;
    project(worker, &layer->router, inputs, 0, out);
    PARALLEL_FOR (worker, token, inputs.count)
        choose_experts(decoder, out + token * decoder->experts, scratch, routing->choices + token * decoder->chosen);
    PARALLEL_FOR (worker, once, 1)
        routing->group_counts[layer_index] = group_by_expert(decoder, routing, inputs.count * decoder->chosen);
    size_t groups = routing->group_counts[layer_index];
    PARALLEL_FOR (worker, item, groups) {
        Group group = routing->groups[item];
        const Projection *first = &layer->mlps[group.expert].gate_up;
        bool with_floats = first->parts[0].in_floats || first->parts[first->count - 1].in_floats;
        gather_inputs(routing, group, inputs, with_floats, slice(gathered, group.first, group.count));
    }
    PARALLEL_FOR (worker, item, groups * blocks) {
        Group group = routing->groups[item / blocks];
        activate_block(decoder, &layer->mlps[group.expert], slice(gathered, group.first, group.count), item % blocks,
                       slice(inner, group.first, group.count));
    }
    PARALLEL_FOR (worker, item, groups * tiles) {
        Group group = routing->groups[item / tiles];
        write_tile(&layer->mlps[group.expert].down, item % tiles, slice(inner, group.first, group.count), 0,
                   routing->outputs + group.first * hidden);
    }
    PARALLEL_FOR (worker, token, inputs.count) {
        float *restrict sum = memset(out + token * hidden, 0, hidden * sizeof(float));
        for (size_t rank = 0; rank < decoder->chosen; rank++) {
            Choice choice = routing->choices[token * decoder->chosen + rank];
            for (size_t index = 0; index < hidden; index++)
                sum[index] += choice.weight * routing->outputs[choice.slot * hidden + index];
        }
    }
}

/* A whole decoder step, from embeddings to logits, by one team of threads. */

/* Tokens that go through a layer together. */
typedef struct {
    Token *tokens;
    Pass *passes;
    size_t count, pass_count;
} Batch;

typedef struct {
    const Decoder *decoder;
    const Step *step;
    Batch all, wanted; /* once the last layer has their keys and values, it needs only the wanted tokens */
    Inputs inputs, inner;
    Routing routing;
    float *qkv, *turns[2];
    float *output;  /* of attention or of the MLP, until it joins the residual */
    float *scratch; /* `scratch_size` floats for each thread */
    size_t scratch_size;
} Workspace;

INLINE Inputs inputs_for(Inputs buffers, const Batch *batch, size_t columns) {
    buffers.tokens = batch->tokens, buffers.count = batch->count, buffers.columns = columns;
    return buffers;
}

/* Adds the last output, if there is one, to the residual, and norms that into the next inputs. */
static Inputs next_inputs(Worker *worker, const Workspace *space, const Batch *batch, const Norm *post_norm,
                          Norm norm) {
    const Decoder *decoder = space->decoder;
    size_t size = decoder->hidden;
    Inputs inputs = inputs_for(space->inputs, batch, size);
    PARALLEL_FOR (worker, token, batch->count) {
        float *restrict hidden = space->step->hidden + batch->tokens[token].row * size;
        float *restrict output = space->output + token * size, scale = decoder->residual_scale;
        if (post_norm && post_norm->weight) normalize(*post_norm, decoder->norm_eps, output, size, output);
        for (size_t index = 0; post_norm && index < size; index++) hidden[index] += scale * output[index];
        normalize(norm, decoder->norm_eps, hidden, size, inputs.floats + token * size);
        round_token(&inputs, token);
    }
    return inputs;
}

static void run_layer(Worker *worker, const Workspace *space, size_t index) {
    const Decoder *decoder = space->decoder;
    const Layer *layer = &decoder->layers[index];
    const Batch *batch = &space->all;
    float *scratch = space->scratch + worker->index * space->scratch_size;

    Inputs inputs = next_inputs(worker, space, batch, index ? &layer[-1].mlp_post_norm : NULL, layer->attention_norm);
    project(worker, &layer->qkv, inputs, 0, space->qkv);
    Attention attention = {decoder, layer, index, space->qkv, space->turns[layer->rotary], space->step->query_scales};
    size_t runs = blocks_in(batch->count);
    PARALLEL_FOR (worker, item, decoder->kv_heads * runs)
        for (size_t token = item % runs * BLOCK; token < smaller(batch->count, (item % runs + 1) * BLOCK); token++)
            append(&attention, &batch->tokens[token], item / runs);

    if (index + 1 == decoder->layer_count) batch = &space->wanted;
    inputs = inputs_for(space->inputs, batch, decoder->heads * decoder->head_dim);
    PARALLEL_FOR (worker, item, decoder->kv_heads * batch->pass_count)
        attend(&attention, batch->passes[item % batch->pass_count], item / batch->pass_count, scratch, &inputs);
    if (decoder->head_dim % BLOCK)
        PARALLEL_FOR (worker, token, batch->count) round_token(&inputs, token);
    project(worker, &layer->out, inputs, 0, space->output);

    inputs = next_inputs(worker, space, batch, &layer->attention_post_norm, layer->mlp_norm);
    Inputs inner = inputs_for(space->inner, batch, decoder->mlp);
    if (decoder->experts) run_experts(worker, decoder, index, &space->routing, inputs, inner, scratch, space->output);
    else run_mlp(worker, decoder, layer->mlps, inputs, inner, space->output);
}

static void run_step(Worker *worker, const void *job) {
    const Workspace *space = job;
    const Decoder *decoder = space->decoder;
    const Step *step = space->step;
    PARALLEL_FOR (worker, token, step->tokens)
        for (size_t kind = 0; kind < 2; kind++)
            for (size_t pair = 0, pairs = decoder->rotaries[kind].dims / 2; pair < pairs; pair++) {
                float angle = step->angles[kind][token * pairs + pair], amplitude = decoder->rotaries[kind].amplitude;
                space->turns[kind][2 * token * pairs + pair] = cosf(angle) * amplitude;
                space->turns[kind][(2 * token + 1) * pairs + pair] = sinf(angle) * amplitude;
            }
    for (size_t index = 0; index < decoder->layer_count; index++) run_layer(worker, space, index);
    const Layer *last = &decoder->layers[decoder->layer_count - 1];
    Inputs inputs = next_inputs(worker, space, &space->wanted, &last->mlp_post_norm, decoder->final_norm);
    project(worker, &decoder->head, inputs, decoder->logit_softcap, step->logits);
}

static Batch plan_batch(Memory *memory, const Decoder *decoder, const Step *step, bool only_wanted, size_t threads) {
    size_t count = only_wanted ? step->wanted : step->tokens, group = decoder->heads / decoder->kv_heads;
    size_t together = MAX_QUERIES;
    while (together > 1 && count * decoder->heads <= together / 2 * threads) together /= 2;
    Batch batch = {allocate(memory, count, sizeof(Token)),
                   allocate(memory, count * group / together + step->sequence_count, sizeof(Pass))};
    for (size_t index = 0, row = 0; index < step->sequence_count && !memory->failed; index++) {
        const Sequence *sequence = &step->sequences[index];
        size_t length = only_wanted ? sequence->wanted : sequence->length, queries = length * group;
        for (size_t first = 0; first < queries; first += together)
            batch.passes[batch.pass_count++] = (Pass){batch.count, first, smaller(together, queries - first)};
        for (size_t offset = sequence->length - length; offset < sequence->length; offset++)
            batch.tokens[batch.count++] = (Token){sequence, sequence->past + offset, row + offset};
        row += sequence->length;
    }
    return batch;
}

static Inputs allocate_inputs(Memory *memory, size_t count, size_t columns, size_t rank) {
    return (Inputs){.blocks = allocate(memory, count, blocks_in(columns) * sizeof(InputBlock)),
                    .floats = allocate(memory, count, columns * sizeof(float)),
                    .rank = rank,
                    .reduced = allocate(memory, count, MAX_PARTS * rank * sizeof(float))};
}

static Routing allocate_routing(Memory *memory, const Decoder *decoder, size_t slots) {
    return (Routing){.choices = allocate(memory, slots, sizeof(Choice)),
                     .slot_tokens = allocate(memory, slots, sizeof(size_t)),
                     .next_slots = allocate(memory, decoder->experts, sizeof(size_t)),
                     .groups = allocate(memory, slots, sizeof(Group)),
                     .group_counts = allocate(memory, decoder->layer_count, sizeof(size_t)),
                     .blocks = allocate(memory, slots, blocks_in(decoder->hidden) * sizeof(InputBlock)),
                     .floats = allocate(memory, slots, decoder->hidden * sizeof(float)),
                     .outputs = allocate(memory, slots, decoder->hidden * sizeof(float))};
}

static bool decode(const Decoder *decoder, const Step *step, int threads) {
    size_t tokens = step->tokens, slots = tokens * larger(decoder->chosen, 1), longest = 0, rank = 0;
    for (const Sequence *sequence = step->sequences; sequence < step->sequences + step->sequence_count; sequence++) {
        longest = larger(longest, sequence->past + sequence->length);
        if (sequence->adapter) rank = larger(rank, runs_in(sequence->adapter->rank, FLOAT_ROWS) * FLOAT_ROWS);
    }
    Memory memory = {0};
    Workspace space = {decoder, step, .scratch_size = attention_scratch(decoder, larger(longest, decoder->experts))};
    space.all = plan_batch(&memory, decoder, step, false, threads);
    space.wanted = plan_batch(&memory, decoder, step, true, threads);
    space.inputs = allocate_inputs(&memory, tokens, larger(decoder->hidden, decoder->heads * decoder->head_dim), rank);
    space.inner = allocate_inputs(&memory, slots, decoder->mlp, rank);
    if (decoder->experts) space.routing = allocate_routing(&memory, decoder, slots);
    space.qkv = allocate(&memory, tokens, decoder->layers->qkv.rows * sizeof(float));
    for (size_t kind = 0; kind < 2; kind++)
        space.turns[kind] = allocate(&memory, tokens, decoder->rotaries[kind].dims * sizeof(float));
    space.output = allocate(&memory, tokens, larger(decoder->hidden, decoder->experts) * sizeof(float));
    space.scratch = allocate(&memory, threads, space.scratch_size * sizeof(float));
    if (!memory.failed) {
        run_team(threads, run_step, &space);
        if (step->head_inputs)
            memcpy(step->head_inputs, space.inputs.floats, step->wanted * decoder->hidden * sizeof(float));
    }
    return free_memory(&memory);
}

/* A whole decoder step, from embeddings to logits, in one parallel region. */

typedef struct {
    Team *team;
    InputBlock *inputs, *mlp_inputs;
    float *qkv, *attended;
    float *turns;   /* for each token, the cosines and then the sines of its rotary angles */
    float *scratch; /* `scratch_size` floats for each thread */
    size_t scratch_size;
} Workspace;

static void norm_and_round(const Decoder *decoder, const float *restrict row, const float *weight, Format format,
                           Inputs inputs, size_t token, float *restrict normed) {
    Floats squares = {0};
    size_t index = 0;
    for (; index + LANES <= decoder->hidden; index += LANES) squares += load(row + index) * load(row + index);
    float sum = sum_lanes(squares);
    for (; index < decoder->hidden; index++) sum += row[index] * row[index];
    float scale = 1 / sqrtf(sum / decoder->hidden + decoder->norm_eps);
    for (index = 0; index < decoder->hidden; index++) normed[index] = row[index] * scale * weight[index];
    round_row(format, normed, inputs, token);
}

static void run_attention(Worker *worker, const Decoder *decoder, const Step *step, size_t index,
                          const Workspace *space) {
    const Layer *layer = &decoder->layers[index];
    float *scratch = space->scratch + worker->index * space->scratch_size;
    size_t tokens = step->batch * step->length, kv_heads = step->batch * decoder->kv_heads;

    Inputs inputs = {space->inputs, tokens, decoder->hidden};
    PARALLEL_FOR (worker, token, tokens)
        norm_and_round(decoder, step->hidden + token * decoder->hidden, layer->attention_norm, layer->qkv[0].format,
                       inputs, token, scratch);
    multiply(worker, layer->qkv, layer->qkv_count, inputs, space->qkv, false);
    PARALLEL_FOR (worker, head, kv_heads) append(decoder, step, index, head, space->qkv, space->turns);

    size_t queries = step->length * (decoder->heads / decoder->kv_heads), together = MAX_QUERIES;
    while (together > 1 && kv_heads * queries <= together / 2 * worker->count) together /= 2;
    size_t passes = (queries + together - 1) / together;
    PARALLEL_FOR (worker, item, kv_heads * passes) {
        size_t first = item % passes * together;
        attend(decoder, step, index, item / passes, first, smaller(together, queries - first), space->qkv, space->turns,
               scratch, space->attended);
    }

    inputs.columns = layer->attention_out.columns;
    PARALLEL_FOR (worker, token, tokens)
        round_row(layer->attention_out.format, space->attended + token * inputs.columns, inputs, token);
    multiply(worker, &layer->attention_out, 1, inputs, step->hidden, true);
}

/* A tile of the gate and one of up give one block of down's input, which never exists as floats in memory. */
static void gate_block(const Decoder *decoder, const Layer *layer, Inputs inputs, size_t chunk, size_t block,
                       Inputs out) {
    TileProduct gate, up, next_up;
    size_t rows = smaller(BLOCK, decoder->mlp - block * BLOCK), shift = layer->up_row % BLOCK;
    multiply_tile(&layer->gate, block, inputs, chunk, &gate);
    multiply_tile(&layer->up, layer->up_row / BLOCK + block, inputs, chunk, &up);
    if (shift + rows > BLOCK) multiply_tile(&layer->up, layer->up_row / BLOCK + block + 1, inputs, chunk, &next_up);
    for (size_t token = 0; token < chunk_tokens(inputs, chunk); token++) {
        float *gates = gate.sums[token], *ups = up.sums[token];
        for (size_t row = 0; shift && row < rows; row++)
            ups[row] = row + shift < BLOCK ? ups[row + shift] : next_up.sums[token][row + shift - BLOCK];
        UNROLL for (int row = 0; row < BLOCK; row += LANES)
            store(gates + row, load(gates + row) / (1 + exponential(-load(gates + row))) * load(ups + row));
        for (size_t row = rows; row < BLOCK; row++) gates[row] = 0;
        round_block(layer->down.format, gates, input_block(out, chunk * TOKEN_CHUNK + token, block));
    }
}

static void run_mlp(Worker *worker, const Decoder *decoder, const Step *step, size_t index, const Workspace *space) {
    const Layer *layer = &decoder->layers[index];
    float *scratch = space->scratch + worker->index * space->scratch_size;
    size_t tokens = step->batch * step->length, blocks = blocks_in(decoder->mlp);
    Inputs inputs = {space->inputs, tokens, decoder->hidden}, gated = {space->mlp_inputs, tokens, decoder->mlp};
    PARALLEL_FOR (worker, token, tokens)
        norm_and_round(decoder, step->hidden + token * decoder->hidden, layer->mlp_norm, layer->gate.format, inputs,
                       token, scratch);
    PARALLEL_FOR (worker, item, chunks_in(tokens) * blocks)
        gate_block(decoder, layer, inputs, item / blocks, item % blocks, gated);
    multiply(worker, &layer->down, 1, gated, step->hidden, true);
}

static void run_step(Worker *worker, const Decoder *decoder, const Step *step, const Workspace *space) {
    size_t pairs = decoder->rotary_dims / 2;
    PARALLEL_FOR (worker, token, step->batch * step->length)
        for (size_t pair = 0; pair < pairs; pair++) {
            space->turns[2 * token * pairs + pair] = cosf(step->angles[token * pairs + pair]);
            space->turns[(2 * token + 1) * pairs + pair] = sinf(step->angles[token * pairs + pair]);
        }
    for (size_t index = 0; index < decoder->layer_count; index++) {
        run_attention(worker, decoder, step, index, space);
        run_mlp(worker, decoder, step, index, space);
    }
    Inputs inputs = {space->inputs, step->batch * step->kept, decoder->hidden};
    PARALLEL_FOR (worker, row, inputs.tokens) {
        size_t token = (row / step->kept + 1) * step->length - step->kept + row % step->kept;
        norm_and_round(decoder, step->hidden + token * decoder->hidden, decoder->final_norm, decoder->head.format,
                       inputs, row, space->scratch + worker->index * space->scratch_size);
    }
    multiply(worker, &decoder->head, 1, inputs, step->logits, false);
}

static bool decode(const Decoder *decoder, const Step *step, int threads) {
    size_t tokens = step->batch * step->length, attended = decoder->heads * decoder->head_dim;
    size_t scratch_size = attention_scratch(decoder, step) + blocks_in(decoder->hidden) * BLOCK;
    Workspace space = {
        .team = new_team(threads),
        .inputs =
            allocate(tokens, blocks_in(attended > decoder->hidden ? attended : decoder->hidden) * sizeof(InputBlock)),
        .mlp_inputs = allocate(tokens, blocks_in(decoder->mlp) * sizeof(InputBlock)),
        .qkv = allocate(tokens, qkv_width(decoder) * sizeof(float)),
        .attended = allocate(tokens, attended * sizeof(float)),
        .turns = allocate(tokens, decoder->rotary_dims * sizeof(float)),
        .scratch = allocate(threads, scratch_size * sizeof(float)),
        .scratch_size = scratch_size,
    };
    void *parts[] = {space.team, space.inputs, space.mlp_inputs, space.qkv, space.attended, space.turns, space.scratch};
    bool allocated = true;
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) allocated &= parts[part] != NULL;
    if (allocated) {
#pragma omp parallel num_threads(threads)
        {
            Worker worker = join(space.team);
            run_step(&worker, decoder, step, &space);
        }
    }
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) free(parts[part]);
    return allocated;
}

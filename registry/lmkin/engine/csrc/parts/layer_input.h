/* An embedding for each block. A part before the first block finishes the step's `layer_inputs`, and adds nothing to
   the residual. Then each block has a part that brings in its own share of them. */

typedef struct {
    size_t size;
    Projection projection;
    Norm norm;
} LayerEmbedding;

static size_t read_layer_embedding(Fields *fields, const Decoder *decoder, void *settings) {
    LayerEmbedding *part = settings;
    part->size = read_size(fields, "size");
    part->projection = read_projection(fields, &(Role){"layer_projection", decoder->layer_width}, 1, decoder->hidden);
    part->norm = read_norm(fields, "layer_projection_norm", part->size);
    expect(fields, part->size && decoder->layer_width % part->size == 0, "the blocks' embeddings are not whole");
    return 0;
}

/* The plan is the projection's outputs. */
static void plan_layer_embedding(const Task *task, Memory *memory, void *plan) {
    *(float **)plan = borrow(memory, task->inputs.count, task->decoder->layer_width * sizeof(float));
}

static void run_layer_embedding(Worker *worker, const Task *task, void *plan) {
    const LayerEmbedding *part = task->part->settings;
    size_t hidden = task->decoder->hidden, width = task->decoder->layer_width, size = part->size;
    float *projected = *(float **)plan, of_table = sqrtf(size);
    Norm norm = part->norm;
    norm.eps *= hidden; /* the same as to divide its input by sqrt(hidden) */
    project(worker, &part->projection, task->inputs, 0, projected);
    PARALLEL_FOR (worker, token, task->inputs.count) {
        float *restrict own = projected + token * width;
        float *restrict table = task->step->layer_inputs + task->inputs.tokens[token].row * width;
        for (size_t at = 0; at < width; at += size) normalize(norm, own + at, size, own + at);
        EACH_RUN (at, left, width)
            store_some(table + at, left,
                       (load_some(table + at, left) * of_table + load_some(own + at, left)) * 0.70710678f);
        memset(task->out + token * hidden, 0, hidden * sizeof(float));
    }
}

static const PartKind layer_embedding_kind = {.name = "layer_embedding",
                                              .settings_size = sizeof(LayerEmbedding),
                                              .plan_size = sizeof(float *),
                                              .read = read_layer_embedding,
                                              .plan = plan_layer_embedding,
                                              .run = run_layer_embedding};

typedef struct {
    size_t size, first; /* of a token's `layer_inputs` */
    Activation activation;
    Projection gate, out;
} LayerInput;

static const PartKind layer_input_kind;

static size_t read_layer_input(Fields *fields, const Decoder *decoder, void *settings) {
    LayerInput *part = settings;
    part->size = read_size(fields, "size");
    part->activation = read_choice(fields, "activation", ACTIVATIONS);
    part->gate = read_projection(fields, &(Role){"layer_input_gate", part->size}, 1, decoder->hidden);
    part->out = read_projection(fields, &(Role){"layer_input_out", decoder->hidden}, 1, part->size);
    for (const Part *earlier = decoder->parts; earlier->settings != settings; earlier++)
        if (earlier->kind == &layer_input_kind) part->first += part->size;
    expect(fields, part->first + part->size <= decoder->layer_width, "a block has no embedding");
    return 0;
}

/* The plan is the inputs of `out`. */
static void plan_layer_input(const Task *task, Memory *memory, void *plan) {
    const LayerInput *part = task->part->settings;
    *(Inputs *)plan = make_inputs(borrow, memory, task->onward, part->size, task->inputs.rank);
}

static void run_layer_input(Worker *worker, const Task *task, void *plan) {
    const LayerInput *part = task->part->settings;
    const Inputs *inner = plan;
    project(worker, &part->gate, task->inputs, 0, inner->floats);
    PARALLEL_FOR (worker, token, inner->count) {
        float *gate = inner->floats + token * part->size;
        const float *own =
            task->step->layer_inputs + inner->tokens[token].row * task->decoder->layer_width + part->first;
        EACH_RUN (at, left, part->size)
            store_some(gate + at, left,
                       activate(part->activation, load_some(gate + at, left)) * load_some(own + at, left));
        round_token(inner, token);
    }
    project(worker, &part->out, *inner, 0, task->out);
}

static const PartKind layer_input_kind = {.name = "layer_input",
                                          .settings_size = sizeof(LayerInput),
                                          .plan_size = sizeof(Inputs),
                                          .read = read_layer_input,
                                          .plan = plan_layer_input,
                                          .run = run_layer_input};

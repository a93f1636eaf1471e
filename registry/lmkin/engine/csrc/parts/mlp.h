/* The MLP. */

typedef struct {
    size_t size;
    bool gated;
    Activation activation;
    float limit, slope; /* With a limit, the gate and up are clamped, and `activation` plays no part. */
    Projection gate_up, down;
} Mlp;

/* Without its weights. `prefix` comes before the names of its fields. */
static Mlp read_mlp_fields(Fields *fields, const char *prefix) {
    return (Mlp){.size = read_size(fields, NAMED(prefix, "mlp_size")),
                 .gated = !read_flag(fields, NAMED(prefix, "ungated_mlp")),
                 .activation = read_choice(fields, NAMED(prefix, "activation"), ACTIVATIONS),
                 .limit = read_number(fields, NAMED(prefix, "glu_limit")),
                 .slope = read_number(fields, NAMED(prefix, "glu_slope"))};
}

/* `suffix` comes after the names of its roles. */
static Mlp with_weights(Mlp mlp, Fields *fields, const char *suffix, size_t hidden) {
    Role inputs[] = {{NAMED("gate", suffix), mlp.size}, {NAMED("up", suffix), mlp.size}};
    mlp.gate_up = read_projection(fields, inputs + !mlp.gated, 1 + mlp.gated, hidden);
    expect(fields, mlp.gated || !mlp.limit, "only a gated MLP can be clamped");
    mlp.down = read_projection(fields, &(Role){NAMED("down", suffix), hidden}, 1, mlp.size);
    return mlp;
}

static size_t read_mlp(Fields *fields, const Decoder *decoder, void *settings) {
    *(Mlp *)settings = with_weights(read_mlp_fields(fields, ""), fields, "", decoder->hidden);
    return 0;
}

_Static_assert(TILE_ROWS == BLOCK, "activate_block makes one block of one tile");

/* A tile of the gate and one of up give one block of down's input, which as a rule never exists as floats in memory. */
static void activate_block(const Mlp *mlp, Inputs chunk, size_t block, Inputs out) {
    const Projection *both = &mlp->gate_up;
    TileProduct gate, up, next_up;
    size_t rows = smaller(TILE_ROWS, mlp->size - block * TILE_ROWS);
    size_t up_row = mlp->gated && both->count == 1 ? mlp->size : 0, shift = up_row % TILE_ROWS;
    project_tile(both, 0, block, chunk, &gate);
    if (mlp->gated) project_tile(both, both->count - 1, up_row / TILE_ROWS + block, chunk, &up);
    if (shift + rows > TILE_ROWS) project_tile(both, 0, up_row / TILE_ROWS + block + 1, chunk, &next_up);
    for (size_t token = 0; shift && token < chunk.count; token++)
        for (size_t row = 0; row < rows; row++)
            up.sums[token][row] =
                row + shift < TILE_ROWS ? up.sums[token][row + shift] : next_up.sums[token][row + shift - TILE_ROWS];
    /* Short loops over all the tokens, so that the CPU overlaps their long chains of operations. */
    float *gates = (float *)gate.sums, *ups = (float *)up.sums;
    Activation kind = mlp->activation;
    for (size_t index = 0; mlp->limit && index < chunk.count * TILE_ROWS; index += LANES) {
        Floats limit = splat(mlp->limit), clamped = minimum_of(limit, load(gates + index));
        store(gates + index, clamped * sigmoid(mlp->slope * clamped));
        store(ups + index, maximum_of(-limit, minimum_of(limit, load(ups + index))) + 1);
    }
    for (size_t index = 0; !mlp->limit && index < chunk.count * TILE_ROWS; index += LANES)
        store(gates + index, activate(kind, load(gates + index)));
    for (size_t index = 0; mlp->gated && index < chunk.count * TILE_ROWS; index += LANES)
        store(gates + index, load(gates + index) * load(ups + index));
    for (size_t token = 0; token < chunk.count; token++) {
        for (size_t row = rows; row < TILE_ROWS; row++) gate.sums[token][row] = 0;
        if (!reads_floats(mlp->down.matrices))
            round_block(gate.sums[token], false, out.blocks + block * chunk.count + token);
    }
    for (size_t token = 0; (out.rank || reads_floats(mlp->down.matrices)) && token < chunk.count; token++)
        memcpy(out.floats + token * out.columns + block * BLOCK, gate.sums[token], rows * sizeof(float));
}

/* The plan is down's inputs. */
static void plan_mlp(const Task *task, Memory *memory, void *plan) {
    const Mlp *mlp = task->part->settings;
    *(Inputs *)plan = make_inputs(borrow, memory, task->onward, mlp->size, task->inputs.rank);
}

static void apply_mlp(Worker *worker, const Mlp *mlp, Inputs inputs, Inputs inner, float *out) {
    size_t blocks = blocks_in(mlp->size);
    prepare_inputs(worker, &mlp->gate_up, inputs);
    PARALLEL_FOR (worker, item, chunks_in(inputs.count) * blocks)
        activate_block(mlp, chunk_of(inputs, item / blocks), item % blocks, chunk_of(inner, item / blocks));
    project(worker, &mlp->down, inner, 0, out);
}

static void run_mlp(Worker *worker, const Task *task, void *plan) {
    apply_mlp(worker, task->part->settings, task->inputs, *(Inputs *)plan, task->out);
}

static const PartKind mlp_kind = {.name = "mlp",
                                  .settings_size = sizeof(Mlp),
                                  .plan_size = sizeof(Inputs),
                                  .read = read_mlp,
                                  .plan = plan_mlp,
                                  .run = run_mlp};

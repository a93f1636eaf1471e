/* Linear layers, with their biases and each token's own adapter. */

typedef struct {
    const Sequence *sequence;
    size_t position; /* in its cache */
    size_t row;      /* in the step's arrays */
} Token;

/* What a projection reads, for `count` tokens. */
typedef struct {
    size_t count, columns;
    InputBlock *blocks; /* [chunk of tokens][block][token], so that the kernel reads them in one stream */
    float *floats;      /* [token][columns], for float matrices and adapters */
    const Token *tokens;
    size_t rank;            /* 0 if no token has an adapter */
    float *reduced;         /* [token][MAX_MATRICES][rank]: the inputs after their adapters' first matrices */
    InputBlock *own_blocks; /* [chunk of tokens][MAX_MATRICES][block][token], for matrices that round their own */
} Inputs;

INLINE size_t chunks_in(size_t tokens) { return runs_in(tokens, TOKEN_CHUNK); }

/* The tokens from `first` on, which were rounded as a chunk of `count`. */
INLINE Inputs slice(Inputs inputs, size_t first, size_t count) {
    inputs.count = count;
    inputs.blocks += first * blocks_in(inputs.columns);
    inputs.own_blocks += first * MAX_MATRICES * blocks_in(inputs.columns);
    inputs.floats += first * inputs.columns;
    if (inputs.rank) inputs.tokens += first, inputs.reduced += first * MAX_MATRICES * inputs.rank;
    return inputs;
}

INLINE Inputs chunk_of(Inputs inputs, size_t chunk) {
    return slice(inputs, chunk * TOKEN_CHUNK, smaller(TOKEN_CHUNK, inputs.count - chunk * TOKEN_CHUNK));
}

/* Rounds some of a token's values, from the start of a block on. */
static void round_values(const Inputs *inputs, size_t token, size_t column, const float *values, size_t count) {
    Inputs chunk = chunk_of(*inputs, token / TOKEN_CHUNK);
    InputBlock *out = chunk.blocks + column / BLOCK * chunk.count + token % TOKEN_CHUNK;
    for (; count >= BLOCK; count -= BLOCK, values += BLOCK, out += chunk.count) round_block(values, false, out);
    if (count) {
        float padded[BLOCK] = {0};
        memcpy(padded, values, count * sizeof(float));
        round_block(padded, false, out);
    }
}

INLINE void round_token(const Inputs *inputs, size_t token) {
    round_values(inputs, token, 0, inputs->floats + token * inputs->columns, inputs->columns);
}

/* The update of a matrix for this token, or NULL, and how many tokens from here on share it. */
INLINE const Update *update_for(const Projection *projection, size_t member, Inputs inputs, size_t token, size_t *run) {
    const Adapter *adapter = inputs.tokens[token].sequence->adapter;
    for (*run = 1; token + *run < inputs.count && inputs.tokens[token + *run].sequence->adapter == adapter;) ++*run;
    const Update *update = adapter ? &adapter->updates[projection->places[member]] : NULL;
    return update && update->a.rows ? update : NULL;
}

/* The first matrix that rounds the inputs as this one does. */
INLINE size_t first_alike(const Projection *projection, size_t member) {
    const Matrix *own = &projection->matrices[member], *other = projection->matrices;
    while (other->order != own->order || narrows_inputs(other) != narrows_inputs(own)) other++;
    return other - projection->matrices;
}

INLINE InputBlock *blocks_for(const Projection *projection, size_t member, Inputs chunk) {
    if (!rounds_its_own(&projection->matrices[member])) return chunk.blocks;
    return chunk.own_blocks + first_alike(projection, member) * blocks_in(chunk.columns) * chunk.count;
}

INLINE bool any_rounds_its_own(const Projection *projection) {
    for (size_t member = 0; member < projection->count; member++)
        if (rounds_its_own(&projection->matrices[member])) return true;
    return false;
}

/* Rounds some columns of one of a chunk's tokens, for the matrices that want them in another order or narrower. */
static void round_for_each(const Projection *projection, Inputs chunk, size_t token, size_t from, size_t to) {
    const float *inputs = chunk.floats + token * chunk.columns;
    for (size_t member = 0; member < projection->count; member++) {
        const Matrix *matrix = &projection->matrices[member];
        if (!rounds_its_own(matrix) || first_alike(projection, member) != member) continue;
        InputBlock *out = blocks_for(projection, member, chunk) + from / BLOCK * chunk.count + token;
        for (size_t column = from; column < to; column += BLOCK, out += chunk.count) {
            float values[BLOCK];
            bool in_place = !matrix->order && column + BLOCK <= to;
            for (size_t index = 0, at = column; !in_place && index < BLOCK; index++, at++)
                values[index] = at >= to ? 0 : inputs[matrix->order ? matrix->order[at] : at];
            round_block(in_place ? inputs + column : values, narrows_inputs(matrix), out);
        }
    }
}

/* FLOAT_ROWS rows of the first products of one matrix's adapters. */
static void reduce_inputs(const Projection *projection, size_t member, Inputs chunk, size_t first) {
    size_t stride = MAX_MATRICES * chunk.rank;
    for (size_t token = 0, run; token < chunk.count; token += run) {
        const Update *update = update_for(projection, member, chunk, token, &run);
        if (!update || first >= update->a.rows) continue;
        float *out = chunk.reduced + token * stride + member * chunk.rank + first;
        multiply_floats((FloatProduct){&update->a, first, FLOAT_ROWS, run, chunk.floats + token * chunk.columns, out,
                                       update->scale, chunk.columns, stride});
    }
}

#define COLUMNS_AT_ONCE 1024 /* that one thread rounds */

/* What the matrices need beyond the rounded inputs: those that they round their own way, and their adapters' first
 * products. */
static void prepare_inputs(Worker *worker, const Projection *projection, Inputs inputs) {
    size_t runs = runs_in(inputs.columns, COLUMNS_AT_ONCE);
    if (any_rounds_its_own(projection))
        PARALLEL_FOR (worker, item, inputs.count * runs) {
            size_t token = item / runs, from = item % runs * COLUMNS_AT_ONCE;
            round_for_each(projection, chunk_of(inputs, token / TOKEN_CHUNK), token % TOKEN_CHUNK, from,
                           smaller(from + COLUMNS_AT_ONCE, inputs.columns));
        }
    if (!inputs.rank || !projection->places[0]) return;
    size_t groups = inputs.rank / FLOAT_ROWS;
    PARALLEL_FOR (worker, item, chunks_in(inputs.count) * projection->count * groups)
        reduce_inputs(projection, item / groups % projection->count,
                      chunk_of(inputs, item / groups / projection->count), item % groups * FLOAT_ROWS);
}

typedef struct {
    _Alignas(64) float sums[TOKEN_CHUNK][TILE_ROWS];
} TileProduct;

/* 32 outputs of one matrix for a chunk of tokens. */
static void project_tile(const Projection *projection, size_t member, size_t tile, Inputs chunk, TileProduct *product) {
    const Matrix *matrix = &projection->matrices[member];
    size_t first = tile * TILE_ROWS, rows = smaller(TILE_ROWS, matrix->rows - first),
           stride = MAX_MATRICES * chunk.rank;
    float *sums = (float *)product->sums;
    memset(sums, 0, chunk.count * sizeof product->sums[0]);
    Upcoming upcoming = {0};
    const Update *first_update = chunk.rank ? update_for(projection, member, chunk, 0, &(size_t){0}) : NULL;
    if (first_update) {
        size_t size = first_update->b.columns * float_bytes(first_update->b.type);
        upcoming = (Upcoming){first_update->b.data + first * size, rows * size + 64};
    }
    if (matrix->in_floats)
        multiply_floats((FloatProduct){matrix, first, runs_in(rows, FLOAT_ROWS) * FLOAT_ROWS, chunk.count, chunk.floats,
                                       sums, 1, chunk.columns, TILE_ROWS});
    else
        MULTIPLY_BLOCKS[matrix->format](matrix, tile, blocks_for(projection, member, chunk), chunk.count, sums,
                                        upcoming);
    for (size_t token = 0; matrix->bias && token < chunk.count; token++)
        for (size_t row = 0; row < rows; row++) product->sums[token][row] += matrix->bias[first + row];
    for (size_t token = 0, run; chunk.rank && token < chunk.count; token += run) {
        const Update *update = update_for(projection, member, chunk, token, &run);
        const float *reduced = chunk.reduced + token * stride + member * chunk.rank;
        if (update) multiply_narrow(&update->b, first, reduced, stride, run, sums + token * TILE_ROWS);
    }
}

INLINE size_t all_tiles_in(const Projection *projection) {
    size_t tiles = 0;
    for (size_t member = 0; member < projection->count; member++) tiles += tiles_in(projection->matrices[member].rows);
    return tiles;
}

/* Writes one tile, counted through all the matrices, to out[token][rows]. A `cap` of 0 is none. */
static void write_tile(const Projection *projection, size_t tile, Inputs chunk, float cap, float *out) {
    size_t member = 0;
    for (; tile >= tiles_in(projection->matrices[member].rows); member++) {
        tile -= tiles_in(projection->matrices[member].rows);
        out += projection->matrices[member].rows;
    }
    TileProduct product;
    project_tile(projection, member, tile, chunk, &product);
    size_t rows = projection->matrices[member].rows - tile * TILE_ROWS;
    for (size_t token = 0; token < chunk.count; token++) {
        float *sums = product.sums[token], *target = out + token * projection->rows + tile * TILE_ROWS;
        for (size_t row = 0; cap && row < TILE_ROWS; row += LANES) store(sums + row, soft_cap(load(sums + row), cap));
        if (rows >= TILE_ROWS) memcpy(target, sums, TILE_ROWS * sizeof(float));
        else memcpy(target, sums, rows * sizeof(float));
    }
}

static void project(Worker *worker, const Projection *projection, Inputs inputs, float cap, float *out) {
    size_t tiles = all_tiles_in(projection);
    prepare_inputs(worker, projection, inputs);
    PARALLEL_FOR (worker, item, chunks_in(inputs.count) * tiles)
        write_tile(projection, item % tiles, chunk_of(inputs, item / tiles), cap,
                   out + item / tiles * TOKEN_CHUNK * projection->rows);
}

typedef struct {
    Projection projection;
    Inputs inputs;
    float *out;
} LinearJob;

static void run_linear(Worker *worker, const void *argument) {
    const LinearJob *job = argument;
    PARALLEL_FOR (worker, token, job->inputs.count) round_token(&job->inputs, token);
    project(worker, &job->projection, job->inputs, 0, job->out);
}

static bool linear(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads) {
    Memory memory = {0};
    size_t size = blocks_in(matrix->columns) * sizeof(InputBlock);
    Inputs inputs = {tokens, matrix->columns, allocate(&memory, tokens, size), (float *)input,
                     .own_blocks = allocate(&memory, tokens, MAX_MATRICES * size)};
    LinearJob job = {{{*matrix}, .count = 1, .rows = matrix->rows}, inputs, out};
    if (!memory.failed) run_team(threads, run_linear, &job);
    return free_memory(&memory);
}

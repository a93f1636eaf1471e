/* Products with matrices of floats. A lane of a row's sum goes through its columns in order, and the lanes are added
   last. So the result is the same however many tokens go at once, and whichever loop is the outer one. */

#ifndef FETCH
#define FETCH(a) prefetch(a, 0)
#endif
#define FLOAT_ROWS 8 /* rows whose lanes are added at once */

/* out[token][r] = scale * (row `first + r` . inputs[token]) for FLOAT_ROWS rows. The last row fills a short run. */
typedef struct {
    const Matrix *matrix;
    size_t first, tokens;
    const float *inputs;
    float *out, scale;
    size_t input_stride, out_stride;
} FloatProduct;

INLINE Floats load_first_as(FloatType type, const uint8_t *address, size_t count) {
    if (type == FLOAT32) return load_first((const float *)address, count);
    uint8_t padded[2 * LANES] = {0};
    memcpy(padded, address, 2 * count);
    return load_as(type, padded);
}

/* out[r] = scale * the sum of the lanes of sums[r]. */
INLINE void store_totals(Floats *sums, float scale, float *out) {
    UNROLL for (int folded = 2; folded <= LANES; folded *= 2) {
        UNROLL for (int index = 0; index < (FLOAT_ROWS + folded - 1) / folded; index++) {
            Floats a = sums[2 * index], b = sums[2 * index + 1];
            sums[index] = alternate_lanes(0, a, b) + alternate_lanes(1, a, b);
        }
    }
    typedef float Totals __attribute__((vector_size(4 * FLOAT_ROWS)));
    Floats first[] = {sums[0], sums[1]};
    Totals totals = scale * LOAD(Totals, first);
    memcpy(out, &totals, sizeof totals);
}

INLINE const uint8_t *row_of(const Matrix *matrix, size_t row) {
    return matrix->data + smaller(row, matrix->rows - 1) * matrix->columns * float_bytes(matrix->type);
}

/* Adds the columns that fill no vector, and writes one token's totals. */
INLINE void finish_rows(FloatProduct job, size_t token, Floats *sums) {
    size_t rest = job.matrix->columns % LANES, whole = job.matrix->columns - rest;
    FloatType type = job.matrix->type;
    if (rest) {
        Floats last = load_first(job.inputs + token * job.input_stride + whole, rest);
        UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
            const uint8_t *weights = row_of(job.matrix, job.first + row) + whole * float_bytes(type);
            sums[row] = multiply_add(last, load_first_as(type, weights, rest), sums[row]);
        }
    }
    store_totals(sums, job.scale, job.out + token * job.out_stride);
}

INLINE void multiply_floats_as(FloatType type, int tokens, FloatProduct job) {
    size_t item = float_bytes(type), columns = job.matrix->columns, step = FLOAT_ROWS * LANES * item;
    const uint8_t *rows[FLOAT_ROWS];
    UNROLL for (int row = 0; row < FLOAT_ROWS; row++) rows[row] = row_of(job.matrix, job.first + row);
    for (size_t first = 0; first < job.tokens; first += tokens) {
        Floats sums[2][FLOAT_ROWS];
        UNROLL for (int row = 0; row < FLOAT_ROWS; row++) sums[0][row] = sums[1][row] = (Floats){0};
        for (size_t column = 0; column + LANES <= columns; column += LANES) {
            UNROLL for (size_t line = 0; line < step; line += 64) {
                if (tokens == 1) FETCH(rows[0] + FLOAT_ROWS * (columns + column) * item + line);
            }
            UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
                Floats weights = load_as(type, rows[row] + column * item);
                UNROLL for (int token = 0; token < tokens; token++) {
                    Floats inputs = load(job.inputs + (first + token) * job.input_stride + column);
                    sums[token][row] = multiply_add(inputs, weights, sums[token][row]);
                }
            }
        }
        UNROLL for (int token = 0; token < tokens; token++) finish_rows(job, first + token, sums[token]);
    }
}

INLINE void multiply_floats_in(FloatType type, FloatProduct job) {
    /* One or two tokens go alone, and fetch the rows. The others go in pairs, where there are registers for that. */
    size_t paired = QUERIES_AT_ONCE == 8 ? (job.tokens - 1) / 2 * 2 : 0;
    job.tokens -= paired;
    multiply_floats_as(type, 1, job);
    job.inputs += job.tokens * job.input_stride, job.out += job.tokens * job.out_stride, job.tokens = paired;
    if (paired) multiply_floats_as(type, 2, job);
}

static void multiply_floats(FloatProduct job) {
    if (job.matrix->type == FLOAT32) multiply_floats_in(FLOAT32, job);
    else if (job.matrix->type == FLOAT16) multiply_floats_in(FLOAT16, job);
    else multiply_floats_in(BFLOAT16, job);
}

/* For several tokens, a few rows are widened to float32 a strip of columns at a time, and stay in L1 while all the
   tokens go past. The strip's inputs stay in L2 for the tile's other rows. */
#define STRIP_ROWS QUERIES_AT_ONCE
#define STRIP_TOKENS 3
#ifndef STRIP_VECTORS
#define STRIP_VECTORS (512 / LANES)
#endif

typedef struct {
    Floats weights[STRIP_VECTORS][STRIP_ROWS];
    size_t vectors;
} Strip;

INLINE void widen_strip_as(FloatType type, const Matrix *matrix, size_t first, size_t column, Strip *strip) {
    UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
        const uint8_t *source = row_of(matrix, first + row) + column * float_bytes(type);
        for (size_t index = 0, count = strip->vectors; index < count; index++, source += LANES * float_bytes(type))
            strip->weights[index][row] = load_as(type, source);
    }
}

static void widen_strip(const Matrix *matrix, size_t first, size_t column, Strip *strip) {
    if (matrix->type == FLOAT32) widen_strip_as(FLOAT32, matrix, first, column, strip);
    else if (matrix->type == FLOAT16) widen_strip_as(FLOAT16, matrix, first, column, strip);
    else widen_strip_as(BFLOAT16, matrix, first, column, strip);
}

/* `held` is [token][TILE_ROWS]. */
INLINE void multiply_strip(int tokens, const Strip *strip, const float *inputs, size_t stride, bool is_first,
                           Floats *held) {
    Floats sums[STRIP_TOKENS][STRIP_ROWS];
    UNROLL for (int token = 0; token < tokens; token++) UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
        sums[token][row] = is_first ? (Floats){0} : held[token * TILE_ROWS + row];
    }
    for (size_t index = 0; index < strip->vectors; index++) {
        Floats values[STRIP_TOKENS];
        UNROLL for (int token = 0; token < tokens; token++) values[token] =
            load(inputs + token * stride + index * LANES);
        UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
            Floats weights = strip->weights[index][row];
            IN_REGISTER(weights);
            UNROLL for (int token = 0; token < tokens; token++) sums[token][row] =
                multiply_add(values[token], weights, sums[token][row]);
        }
    }
    UNROLL for (int token = 0; token < tokens; token++) UNROLL for (int row = 0; row < STRIP_ROWS; row++) {
        held[token * TILE_ROWS + row] = sums[token][row];
    }
}

/* As multiply_floats, for up to TILE_ROWS rows and TOKEN_CHUNK tokens. */
static void multiply_float_tile(FloatProduct job) {
    const Matrix *matrix = job.matrix;
    size_t rows = runs_in(smaller(TILE_ROWS, matrix->rows - job.first), FLOAT_ROWS) * FLOAT_ROWS;
    size_t vectors = matrix->columns / LANES, item = float_bytes(matrix->type), size = matrix->columns * item;
    if (job.tokens == 1 || !vectors) {
        for (size_t row = 0; row < rows; row += FLOAT_ROWS, job.first += FLOAT_ROWS, job.out += FLOAT_ROWS)
            multiply_floats(job);
        return;
    }
    Floats held[TOKEN_CHUNK * TILE_ROWS];
    Strip strip;
    size_t strip_bytes = STRIP_VECTORS * LANES * item,
           lines = runs_in(strip_bytes / 64, runs_in(job.tokens, STRIP_TOKENS));
    for (size_t start = 0; start < vectors; start += STRIP_VECTORS)
        for (size_t row = 0; row < rows; row += STRIP_ROWS) {
            strip.vectors = smaller(STRIP_VECTORS, vectors - start);
            widen_strip(matrix, job.first + row, start * LANES, &strip);
            /* The next strip is below this one, or at the top of the next columns, or in the next tile. */
            size_t next = row + STRIP_ROWS < rows           ? (row + STRIP_ROWS) * size + start * LANES * item
                          : start + STRIP_VECTORS < vectors ? (start + STRIP_VECTORS) * LANES * item
                                                            : rows * size;
            for (size_t token = 0, fetched = 0; token < job.tokens; token += STRIP_TOKENS) {
                for (size_t end = smaller(fetched + 64 * lines, strip_bytes + 64); fetched < end; fetched += 64)
                    UNROLL for (int below = 0; below < STRIP_ROWS; below++)
                        prefetch(matrix->data, (job.first + below) * size + next + fetched);
                const float *inputs = job.inputs + token * job.input_stride + start * LANES;
                UNROLL for (size_t count = 1; count <= STRIP_TOKENS; count++) {
                    if (smaller(STRIP_TOKENS, job.tokens - token) == count)
                        multiply_strip(count, &strip, inputs, job.input_stride, !start, held + token * TILE_ROWS + row);
                }
            }
        }
    for (size_t row = 0; row < rows; row += FLOAT_ROWS, job.first += FLOAT_ROWS, job.out += FLOAT_ROWS)
        for (size_t token = 0; token < job.tokens; token++) finish_rows(job, token, held + token * TILE_ROWS + row);
}

INLINE void transpose(Floats *square) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
        UNROLL for (int index = 0; index < LANES; index++) {
            next[index] = alternate_lanes(index >= LANES / 2, square[2 * index % LANES], square[2 * index % LANES + 1]);
        }
        UNROLL for (int index = 0; index < LANES; index++) square[index] = next[index];
    }
}

/* Adds the products with 32 rows of a matrix that has few columns, to sums[token][32]. Adding across lanes would cost
   more than the products here, so it turns the matrix until a lane is a row. The inputs are padded to FLOAT_ROWS. */
INLINE void multiply_narrow_as(FloatType type, const Matrix *matrix, size_t first, const float *inputs, size_t stride,
                               size_t tokens, float *restrict sums) {
    size_t item = float_bytes(type), size = matrix->columns * item, last = matrix->rows - 1;
    for (size_t row = 0; row < TILE_ROWS; row += LANES)
        for (size_t column = 0; column < matrix->columns; column += LANES) {
            size_t count = smaller(LANES, matrix->columns - column);
            Floats square[LANES];
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const uint8_t *address = matrix->data + smaller(first + row + lane, last) * size + column * item;
                square[lane] = count == LANES ? load_as(type, address) : load_first_as(type, address, count);
            }
            transpose(square);
            for (size_t token = 0; token < tokens; token++) {
                Floats sum = load(sums + token * TILE_ROWS + row);
                UNROLL for (size_t index = 0; index < LANES; index++) {
                    if (index < FLOAT_ROWS || count > FLOAT_ROWS)
                        sum += inputs[token * stride + column + index] * square[index];
                }
                store(sums + token * TILE_ROWS + row, sum);
            }
        }
}

static void multiply_narrow(const Matrix *matrix, size_t first, const float *inputs, size_t stride, size_t tokens,
                            float *sums) {
    if (matrix->type == FLOAT32) multiply_narrow_as(FLOAT32, matrix, first, inputs, stride, tokens, sums);
    else multiply_narrow_as(matrix->type, matrix, first, inputs, stride, tokens, sums);
}

/* Products with matrices of floats. A lane of a row's sum goes through its columns in order, and the lanes are added
   last. So the result is the same however many tokens go at once, and whichever loop is the outer one. */

#define FLOAT_ROWS 8 /* rows whose lanes are added at once */

/* out[token][r] = scale * (row `first + r` . inputs[token]) for up to TILE_ROWS rows, in whole runs of FLOAT_ROWS. The
 * last row fills a short run. */
typedef struct {
    const Matrix *matrix;
    size_t first, rows, tokens;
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

/* Adds the columns that fill no vector to one token's sums for FLOAT_ROWS rows, and writes their totals. */
static void finish_rows(const FloatProduct *job, size_t first, size_t token, Floats *sums) {
    const Matrix *matrix = job->matrix;
    size_t rest = matrix->columns % LANES, whole = matrix->columns - rest;
    for (int row = 0; rest && row < FLOAT_ROWS; row++) {
        Floats last = load_first(job->inputs + token * job->input_stride + whole, rest);
        const uint8_t *weights = row_of(matrix, job->first + first + row) + whole * float_bytes(matrix->type);
        sums[row] = multiply_add(last, load_first_as(matrix->type, weights, rest), sums[row]);
    }
    store_totals(sums, job->scale, job->out + token * job->out_stride + first);
}

#define FLOAT_TOKENS 3 /* that meet QUERIES_AT_ONCE rows in registers */
#define STRIP 1024     /* columns whose inputs stay in L1 while the rows go past */
#define ROW_AHEAD 512  /* bytes */
#define EACH_FLOAT_SUM UNROLL for (int row = 0; row < rows; row++) UNROLL for (int token = 0; token < tokens; token++)

/* Memory to fetch meanwhile, so many bytes a step. */
typedef struct {
    uintptr_t next;
    size_t pace;
} Fetching;

/* Some tokens from `start` on. The first ones, without `fetching`, wait for the rows to come from memory. */
INLINE void multiply_tokens(FloatType type, int tokens, const FloatProduct *job, size_t start, Fetching *fetching) {
    size_t item = float_bytes(type), size = job->matrix->columns * item, whole = job->matrix->columns / LANES * LANES;
    int rows = tokens == 1 ? FLOAT_ROWS : QUERIES_AT_ONCE;
    const float *inputs = job->inputs + start * job->input_stride;
    Floats held[FLOAT_TOKENS][TILE_ROWS];
    for (size_t from = 0, to; !from || from < whole; from = to + !to) {
        to = fetching ? smaller(from + STRIP, whole) : whole;
        for (size_t top = 0; top < job->rows; top += rows) {
            Floats sums[FLOAT_TOKENS][FLOAT_ROWS];
            const uint8_t *weights[FLOAT_ROWS];
            EACH_FLOAT_SUM {
                sums[token][row] = from ? held[token][top + row] : (Floats){0};
                weights[row] = row_of(job->matrix, job->first + top + row);
            }
            for (size_t column = from; column < to; column += LANES) {
                if (fetching) {
                    __builtin_prefetch((const void *)(fetching->next += fetching->pace), 0, 2);
                } else if (column * item % 64 == 0) {
                    size_t ahead = column * item + ROW_AHEAD; /* past a row's end comes the row that takes its place */
                    UNROLL for (int row = 0; row < rows; row++)
                        prefetch(weights[row], ahead + (ahead >= size) * (rows - 1) * size);
                }
                UNROLL for (int row = 0; row < rows; row++) {
                    Floats some = load_as(type, weights[row] + column * item);
                    UNROLL for (int token = 0; token < tokens; token++) {
                        sums[token][row] =
                            multiply_add(load(inputs + token * job->input_stride + column), some, sums[token][row]);
                    }
                }
            }
            EACH_FLOAT_SUM held[token][top + row] = sums[token][row];
        }
    }
    for (int token = 0; token < tokens; token++)
        for (size_t top = 0; top < job->rows; top += FLOAT_ROWS)
            finish_rows(job, top, start + token, &held[token][top]);
}

/* The later tokens find the rows in the cache, and fetch those that follow. */
INLINE void multiply_floats_as(FloatType type, const FloatProduct *job) {
    size_t leading = (job->tokens - 1) % FLOAT_TOKENS + 1, passes = (job->tokens - 1) / FLOAT_TOKENS;
    UNROLL for (size_t count = 1; count <= FLOAT_TOKENS; count++) {
        if (leading == count) multiply_tokens(type, count, job, 0, NULL);
    }
    Fetching fetching = {(uintptr_t)row_of(job->matrix, job->first + job->rows),
                         smaller(64, runs_in(QUERIES_AT_ONCE * LANES * float_bytes(type), larger(passes, 1)))};
    for (size_t token = leading; token < job->tokens; token += FLOAT_TOKENS)
        multiply_tokens(type, FLOAT_TOKENS, job, token, &fetching);
}

static void multiply_floats(FloatProduct job) {
    if (job.matrix->type == FLOAT32) multiply_floats_as(FLOAT32, &job);
    else if (job.matrix->type == FLOAT16) multiply_floats_as(FLOAT16, &job);
    else multiply_floats_as(BFLOAT16, &job);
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

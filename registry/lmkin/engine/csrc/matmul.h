/* The product with a matrix in tiles: one loop, which the compiler specialises for each format. */

#define TOKEN_CHUNK 64 /* tokens multiplied per pass over a tile: their sums stay in L1 */
#define ROWS_AT_ONCE (VECTORS_AT_ONCE * LANES)
#ifndef UNROLLS_PARTS
#define UNROLLS_PARTS 1
#endif

/* The integers' product for the whole block, or for one half of it. */
INLINE Ints integer_product(const Format *format, const Unpacked *weights, const InputBlock *input, int half,
                            bool alone) {
    Words groups[8]; /* the compiler looks them up once for all the tokens */
    EACH_GROUP groups[group] = integers_of(format, weights->groups[group]);
#ifdef HAS_SPLIT_DOT
    if (format->levels == LEVELS && alone) return split_dot(input->starts[0], weights->groups, input->values);
#endif
#if SHORT_SUMS
    if (format->reach == WIDE) return wide_dot(groups, input->values, alone);
#endif
    int count = 8 / runs_of(format), runs = runs_of(format) / (1 + format->in_halves);
    Ints total = {0};
    UNROLL for (int index = 0; index < runs; index++) {
        int run = half * runs + index;
        total =
            add_dot(total, start_of(format, input, run), groups + run * count, count, input->values + 4 * run * count);
    }
    return total;
}

INLINE Floats add_product(const Format *format, const Unpacked *weights, const InputBlock *input, bool alone,
                          Floats sum) {
    Floats first = CONVERT(integer_product(format, weights, input, 0, alone), Floats);
    if (!format->in_halves) {
        sum = multiply_add(first, weights->scales[0] * input->scale, sum);
        return format->has_minimum ? multiply_add(weights->minimums[0], splat(input->scaled_sum), sum) : sum;
    }
    Floats second = CONVERT(integer_product(format, weights, input, 1, alone), Floats);
    sum = multiply_add(multiply_add(second, weights->scales[1], first * weights->scales[0]), splat(input->scale), sum);
    if (format->has_minimum)
        EACH_HALF sum = multiply_add(weights->minimums[half], splat(input->scaled_halves[half]), sum);
    return sum;
}

/* Weights are unpacked once, into registers, and all the tokens go past them. */
INLINE void multiply_part(FormatId format, Stored at, const InputBlock *inputs, size_t tokens, bool alone,
                          float *restrict sums) {
    Unpacked weights[VECTORS_AT_ONCE];
    inputs += at.part * tokens, sums += at.row;
    UNROLL for (int vector = 0; vector < VECTORS_AT_ONCE; vector++, at.row += LANES)
        unpack(format, at, &weights[vector]);
    for (size_t token = 0; token < tokens; token++) UNROLL for (int vector = 0; vector < VECTORS_AT_ONCE; vector++) {
            float *sum = sums + token * TILE_ROWS + vector * LANES;
            store(sum, add_product(&FORMATS[format], &weights[vector], &inputs[token], alone, load(sum)));
        }
}

/* Memory that is needed next. A burst of prefetches would stall or be dropped, so it is fetched a line at a time. */
typedef struct {
    const uint8_t *start;
    size_t bytes;
} Upcoming;

/* One token goes through all of a long block's parts for a few rows, whose scales so stay in registers. Many tokens go
   through all the rows for one part, whose inputs so stay in L1. A row's sum has the same order either way. */
INLINE void multiply_blocks_as(FormatId id, bool alone, const Matrix *matrix, size_t tile, const InputBlock *inputs,
                               size_t tokens, float *restrict sums, Upcoming upcoming) {
    const Format *format = &FORMATS[id];
    size_t size = TILE_ROWS * format->bytes, parts = format->values / BLOCK,
           blocks = runs_in(matrix->columns, format->values);
    bool by_rows = alone && parts > 1;
    bool in_streams =
        READS_IN_STREAMS && alone && format->levels != LEVELS && !format->grid_size; /* else arithmetic is the limit */
    size_t outers = by_rows ? TILE_ROWS / ROWS_AT_ONCE : parts, inners = by_rows ? parts : TILE_ROWS / ROWS_AT_ONCE;
    size_t share = size / outers, ahead = PREFETCH_BYTES + (parts > 1) * size;
    Stored at = {matrix->data + tile * blocks * size, format->header_bytes, matrix->grid};
    for (size_t index = 0; index < blocks; index++, at.block += size, inputs += parts * tokens)
        ROLLED for (size_t outer = 0; outer < outers; outer++) {
            size_t fetched = 64 * (index * outers + outer);
            if (fetched < upcoming.bytes) prefetch(upcoming.start, fetched);
            UNROLL_ALL for (size_t line = 0; line < share; line += 64) {
                if (in_streams) prefetch_in_streams(at.block + outer * share + line);
                else prefetch(at.block, ahead + outer * share + line);
            }
            if (parts == 1 || (alone && UNROLLS_PARTS)) {
                UNROLL for (size_t inner = 0; inner < inners; inner++) {
                    at.row = (by_rows ? outer : inner) * ROWS_AT_ONCE, at.part = by_rows ? inner : outer;
                    multiply_part(id, at, inputs, tokens, alone, sums);
                }
            } else {
                ROLLED for (size_t inner = 0; inner < inners; inner++) {
                    at.row = (by_rows ? outer : inner) * ROWS_AT_ONCE, at.part = by_rows ? inner : outer;
                    multiply_part(id, at, inputs, tokens, alone, sums);
                }
            }
        }
}

#define AS_KERNEL(name, ...)                                                                                           \
    static void multiply_##name(const Matrix *matrix, size_t tile, const InputBlock *restrict inputs, size_t tokens,   \
                                float *restrict sums, Upcoming upcoming) {                                             \
        if (tokens == 1) multiply_blocks_as(name, true, matrix, tile, inputs, 1, sums, upcoming);                      \
        else multiply_blocks_as(name, false, matrix, tile, inputs, tokens, sums, upcoming);                            \
    }
EACH_FORMAT(AS_KERNEL)

/* Each adds one tile's products to sums[token][32]. The inputs lie as [block][token]. */
#define AS_KERNEL_NAME(name, ...) multiply_##name,
static __typeof__(multiply_Q4_0) *const MULTIPLY_BLOCKS[] = {EACH_FORMAT(AS_KERNEL_NAME)};

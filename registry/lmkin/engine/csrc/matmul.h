/* Matrix products: one kernel for tiles, which the compiler specialises for each format, and two for floats. */

#define PREFETCH_BYTES 4096
#define TOKEN_CHUNK 64 /* tokens multiplied per pass over a tile: their sums stay in L1 */
#define FLOAT_ROWS 8   /* rows of a float matrix that are multiplied at once */
#ifndef READS_IN_STREAMS
#define READS_IN_STREAMS 0
#endif

INLINE void prefetch(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

/* Fetches the 32 KB after the 32 KB that `line` lies in, from four places in turn. */
INLINE void prefetch_in_streams(const uint8_t *line) {
    uintptr_t window = 32768, streams = 4, at = (uintptr_t)line;
    uintptr_t stream = at / 64 % streams, step = at % window / 64 / streams;
    prefetch((const void *)((at / window + 1) * window), stream * (window / streams) + step * 64);
}

/* One block of one token's input, rounded to 8 bits, with what each format needs of the values' sum. */
typedef struct {
    int8_t values[BLOCK];
    float scale, scaled_sum;
    int32_t minus_8_sums, minus_128_sums;
} InputBlock;

INLINE Floats larger_magnitude(Floats a, Floats b) { return choose((Ints)a > (Ints)b, a, b); } /* lets a NaN win */

/* Rounds 32 values to 8 bits, in steps of the largest magnitude / 127. */
INLINE void round_block(const float *values, InputBlock *out) {
    Floats peaks = {0};
    Words sums = {0};
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        peaks = larger_magnitude(peaks, magnitude_of(load(values + part * LANES)));
    }
    float peak = REDUCE(Floats, peaks, larger_magnitude), inverse = peak > 1e-30f ? 127 / peak : 0;
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        Ints rounded = round_to_ints(load(values + part * LANES) * inverse);
        store_bytes(out->values + part * LANES, rounded);
        sums += (Words)rounded;
    }
    int32_t sum = peak < INFINITY ? (int32_t)REDUCE(Words, sums, PLUS) : 0;
    out->scale = peak / 127;
    out->scaled_sum = out->scale * sum;
    out->minus_8_sums = sum * -8;
    out->minus_128_sums = sum * -128;
}

/* LANES rows of one block: each lane of `groups[g]` holds its row's values 4g to 4g + 3, a byte each. */
typedef struct {
    Words groups[8];
    Floats scale, minimum;
} Unpacked;

INLINE Unpacked unpack(Format format, const uint8_t *block, int row) {
    Unpacked out = {.scale = load_float16(block + 2 * row)};
    if (format.has_minimum) out.minimum = load_float16(block + 2 * (TILE_ROWS + row));
    const uint8_t *words = block + TILE_ROWS * header_bytes(format) + 4 * row;
    UNROLL for (int group = 0; group < 8; group++) {
        if (format.bits == 8) {
            out.groups[group] = LOAD(Words, words + group * 4 * TILE_ROWS) ^ UNSIGNED_BYTES * 0x80808080u;
            continue;
        }
        Words nibbles = LOAD(Words, words + (group % 4 + (format.bits == 5)) * 4 * TILE_ROWS);
        out.groups[group] = (group < 4 ? nibbles : nibbles >> 4) & 0x0F0F0F0F;
        if (format.bits == 5) {
            Words fifth = LOAD(Words, words);
            out.groups[group] |= (group < 4 ? fifth << (4 - group) : fifth >> (group - 4)) & 0x10101010;
        }
    }
    return out;
}

INLINE Ints integer_product(Format format, const Unpacked *weights, const InputBlock *input, bool alone) {
#ifdef HAS_SPLIT_DOT
    if (format.uneven && alone) return split_dot((Ints){0} + input->minus_128_sums, weights->groups, input->values);
#endif
    int bits = format.uneven ? 8 : format.bits;
    Words groups[8]; /* the compiler looks them up once for all the tokens */
    UNROLL for (int group = 0; group < 8; group++) {
        groups[group] = format.uneven ? look_up_levels(weights->groups[group]) : weights->groups[group];
    }
    Ints start = {0}; /* takes the zero point off */
    if (bits == 8) start += UNSIGNED_BYTES ? input->minus_128_sums : 0;
    else if (!format.has_minimum) start = (start + input->minus_8_sums) * (bits - 3);
    return block_dot(bits, start, groups, input->values);
}

INLINE Floats add_product(Format format, const Unpacked *weights, const InputBlock *input, bool alone, Floats sum) {
    sum += CONVERT(integer_product(format, weights, input, alone), Floats) * (weights->scale * input->scale);
    return format.has_minimum ? sum + weights->minimum * input->scaled_sum : sum;
}

/* Memory that is needed next. A burst of prefetches would stall or be dropped, so it is fetched a line at a time. */
typedef struct {
    const uint8_t *start;
    size_t bytes;
} Upcoming;

/* Each block is unpacked once, into registers, and all the tokens go past it. */
INLINE void multiply_blocks_as(Format format, const uint8_t *block, size_t blocks, const InputBlock *inputs,
                               size_t tokens, float *restrict sums, Upcoming upcoming) {
    size_t size = TILE_ROWS * block_bytes(format);
    bool in_streams = READS_IN_STREAMS && tokens == 1 && !format.uneven; /* elsewhere, arithmetic is the limit */
    for (size_t index = 0; index < blocks; index++, block += size, inputs += tokens) {
        if (64 * index < upcoming.bytes) prefetch(upcoming.start, 64 * index);
        UNROLL for (size_t line = 0; line < size; line += 64) {
            if (in_streams) prefetch_in_streams(block + line);
            else prefetch(block, PREFETCH_BYTES + line);
        }
        UNROLL for (int row = 0; row < TILE_ROWS; row += VECTORS_AT_ONCE * LANES) {
            Unpacked weights[VECTORS_AT_ONCE];
            UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++) {
                weights[part] = unpack(format, block, row + part * LANES);
            }
            for (size_t token = 0; token < tokens; token++) UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++) {
                    float *sum = sums + token * TILE_ROWS + row + part * LANES;
                    store(sum, add_product(format, &weights[part], &inputs[token], tokens == 1, load(sum)));
                }
        }
    }
}

/* Adds one tile's products to sums[token][32]. The inputs lie as [block][token]. */
static void multiply_blocks(const Matrix *matrix, size_t tile, const InputBlock *restrict inputs, size_t tokens,
                            float *restrict sums, Upcoming upcoming) {
    const uint8_t *first = matrix->data + tile * tile_bytes(matrix);
    size_t blocks = blocks_in(matrix->columns);
    /* With one token, the sums stay in registers. */
    if (tokens == 1) SPECIALISED(matrix->format, multiply_blocks_as, first, blocks, inputs, 1, sums, upcoming);
    else SPECIALISED(matrix->format, multiply_blocks_as, first, blocks, inputs, tokens, sums, upcoming);
}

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

/* A row's sum has the same order however many tokens go at once, and whichever loop is the outer one. */
INLINE void multiply_floats_as(FloatType type, int tokens, FloatProduct job) {
    size_t item = float_bytes(type), columns = job.matrix->columns, rest = columns % LANES, whole = columns - rest;
    bool in_one_stream = tokens == 1 && type == FLOAT32;
    const uint8_t *rows[FLOAT_ROWS];
    UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
        rows[row] = job.matrix->data + smaller(job.first + row, job.matrix->rows - 1) * columns * item;
    }
    for (; job.tokens > 0; job.tokens -= tokens) {
        Floats sums[2][FLOAT_ROWS];
        UNROLL for (int row = 0; row < FLOAT_ROWS; row++) sums[0][row] = sums[1][row] = (Floats){0};
        if (in_one_stream) { /* the first token waits for memory, which is fastest this way */
            UNROLL for (int row = 0; row < FLOAT_ROWS; row++) for (size_t column = 0; column < whole; column += LANES) {
                prefetch(rows[row], column * item + PREFETCH_BYTES);
                sums[0][row] += load(job.inputs + column) * load(rows[row] + column * item);
            }
        } else {
            for (size_t column = 0; column < whole; column += LANES) UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
                    if (tokens == 1) prefetch(rows[row], (FLOAT_ROWS * columns + column) * item);
                    Floats weights = load_as(type, rows[row] + column * item);
                    UNROLL for (int token = 0; token < tokens; token++) {
                        sums[token][row] += load(job.inputs + token * job.input_stride + column) * weights;
                    }
                }
        }
        UNROLL for (int token = 0; token < tokens; token++, job.inputs += job.input_stride, job.out += job.out_stride) {
            if (rest) {
                Floats last = load_first(job.inputs + whole, rest);
                UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
                    sums[token][row] += last * load_first_as(type, rows[row] + whole * item, rest);
                }
            }
            store_totals(sums[token], job.scale, job.out);
        }
        in_one_stream = false; /* the rows are in the cache now */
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

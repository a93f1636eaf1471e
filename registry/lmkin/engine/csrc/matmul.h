/* Matrix products: one kernel for tiles, which the compiler specialises for each format, and one for floats. */

#define PREFETCH_BYTES 4096
#define FLOAT_ROWS 8 /* rows of a float matrix that are multiplied at once */

INLINE void prefetch(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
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
    Floats peaks = {0}, sums = {0};
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        peaks = larger_magnitude(peaks, magnitude_of(load(values + part * LANES)));
    }
    float peak = REDUCE(Floats, peaks, larger_magnitude), inverse = peak > 1e-30f ? 127 / peak : 0;
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        Ints rounded = round_to_ints(load(values + part * LANES) * inverse);
        store_bytes(out->values + part * LANES, rounded);
        sums += CONVERT(rounded, Floats);
    }
    float sum = peak < INFINITY ? sum_lanes(sums) : 0;
    out->scale = peak / 127;
    out->scaled_sum = out->scale * sum;
    out->minus_8_sums = (int32_t)sum * -8;
    out->minus_128_sums = (int32_t)sum * -128;
}

/* LANES rows of one block: each lane of `groups[g]` holds its row's values 4g to 4g + 3, a byte each. */
typedef struct {
    Words groups[8];
    Floats scale, minimum;
} Unpacked;

INLINE Unpacked unpack(Format format, const uint8_t *block, int row) {
    Unpacked out = {.scale = load_float16(block + 2 * row)};
    if (format.has_minimum) out.minimum = load_float16(block + 2 * (BLOCK + row));
    const uint8_t *words = block + BLOCK * header_bytes(format) + 4 * row;
    UNROLL for (int group = 0; group < 8; group++) {
        if (format.bits == 8) {
            out.groups[group] = LOAD(Words, words + group * 4 * BLOCK) ^ UNSIGNED_BYTES * 0x80808080u;
            continue;
        }
        Words nibbles = LOAD(Words, words + (group % 4 + (format.bits == 5)) * 4 * BLOCK);
        out.groups[group] = (group < 4 ? nibbles : nibbles >> 4) & 0x0F0F0F0F;
        if (format.uneven) out.groups[group] = look_up_levels(out.groups[group]);
        if (format.bits == 5) {
            Words fifth = LOAD(Words, words);
            out.groups[group] |= (group < 4 ? fifth << (4 - group) : fifth >> (group - 4)) & 0x10101010;
        }
    }
    return out;
}

INLINE Floats add_product(Format format, const Unpacked *weights, const InputBlock *input, Floats sum) {
    int bits = format.uneven ? 8 : format.bits;
    Ints start = {0}; /* takes the zero point off */
    if (bits == 8) start += UNSIGNED_BYTES ? input->minus_128_sums : 0;
    else if (!format.has_minimum) start = (start + input->minus_8_sums) * (bits - 3);
    sum += CONVERT(block_dot(bits, start, weights->groups, input->values), Floats) * (weights->scale * input->scale);
    return format.has_minimum ? sum + weights->minimum * input->scaled_sum : sum;
}

/* Each block is unpacked once, into registers, and all the tokens go past it. */
INLINE void multiply_blocks_as(Format format, const uint8_t *block, size_t blocks, const InputBlock *inputs,
                               size_t tokens, float *restrict sums) {
    size_t size = BLOCK * block_bytes(format);
    for (; blocks > 0; blocks--, block += size, inputs += tokens) {
        UNROLL for (size_t line = 0; line < size; line += 64) prefetch(block, PREFETCH_BYTES + line);
        UNROLL for (int row = 0; row < BLOCK; row += VECTORS_AT_ONCE * LANES) {
            Unpacked weights[VECTORS_AT_ONCE];
            UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++) {
                weights[part] = unpack(format, block, row + part * LANES);
            }
            for (size_t token = 0; token < tokens; token++) UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++) {
                    float *sum = sums + token * BLOCK + row + part * LANES;
                    store(sum, add_product(format, &weights[part], &inputs[token], load(sum)));
                }
        }
    }
}

/* Adds one tile's products to sums[token][32]. The inputs lie as [block][token]. */
static void multiply_blocks(const Matrix *matrix, size_t tile, const InputBlock *restrict inputs, size_t tokens,
                            float *restrict sums) {
    const uint8_t *first = matrix->data + tile * tile_bytes(matrix);
    size_t blocks = blocks_in(matrix->columns);
    if (tokens == 1) SPECIALISED(matrix->format, multiply_blocks_as, first, blocks, inputs, 1, sums); /* in registers */
    else SPECIALISED(matrix->format, multiply_blocks_as, first, blocks, inputs, tokens, sums);
}

/* out[token][r] += scale * (row `first + r` . inputs[token]) for FLOAT_ROWS rows. The last row fills a short run. */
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

INLINE void multiply_floats_as(FloatType type, FloatProduct job) {
    size_t item = float_bytes(type), columns = job.matrix->columns, rest = columns % LANES, whole = columns - rest;
    size_t ahead = columns * item < PREFETCH_BYTES / FLOAT_ROWS ? PREFETCH_BYTES : PREFETCH_BYTES / FLOAT_ROWS;
    const uint8_t *rows[FLOAT_ROWS];
    UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
        rows[row] = job.matrix->data + smaller(job.first + row, job.matrix->rows - 1) * columns * item;
    }
    for (size_t token = 0; token < job.tokens; token++, job.inputs += job.input_stride, job.out += job.out_stride) {
        Floats sums[FLOAT_ROWS] = {0};
        for (size_t column = 0; column < whole; column += LANES) {
            if (token == 0 && column * item % 64 == 0)
                UNROLL for (int row = 0; row < FLOAT_ROWS; row++) prefetch(rows[row], column * item + ahead);
            UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
                sums[row] += load(job.inputs + column) * load_as(type, rows[row] + column * item);
            }
        }
        if (rest) {
            Floats last = load_first(job.inputs + whole, rest);
            UNROLL for (int row = 0; row < FLOAT_ROWS; row++) {
                sums[row] += last * load_first_as(type, rows[row] + whole * item, rest);
            }
        }
        UNROLL for (int folded = 2; folded <= LANES; folded *= 2) {
            UNROLL for (int index = 0; index < (FLOAT_ROWS + folded - 1) / folded; index++) {
                sums[index] = add_pairs(sums[2 * index], sums[2 * index + 1]);
            }
        }
        typedef float Results __attribute__((vector_size(4 * FLOAT_ROWS)));
        Results results = LOAD(Results, job.out) + job.scale * LOAD(Results, sums);
        memcpy(job.out, &results, sizeof results);
    }
}

static void multiply_floats(FloatProduct job) {
    if (job.matrix->type == FLOAT32) multiply_floats_as(FLOAT32, job);
    else if (job.matrix->type == FLOAT16) multiply_floats_as(FLOAT16, job);
    else multiply_floats_as(BFLOAT16, job);
}

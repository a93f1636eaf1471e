/* Matrix products on tiles: one kernel, which the compiler specialises for each format. */

#define PREFETCH_BYTES 4096

/* Inputs lie as [chunk of tokens][block][token], so that the kernel reads them in one stream. */
typedef struct {
    InputBlock *blocks;
    size_t tokens, columns;
} Inputs;

INLINE size_t chunks_in(size_t tokens) { return (tokens + TOKEN_CHUNK - 1) / TOKEN_CHUNK; }
INLINE size_t chunk_tokens(Inputs inputs, size_t chunk) {
    return smaller(TOKEN_CHUNK, inputs.tokens - chunk * TOKEN_CHUNK);
}

INLINE InputBlock *input_block(Inputs inputs, size_t token, size_t block) {
    size_t chunk = token / TOKEN_CHUNK;
    size_t start = chunk * TOKEN_CHUNK * blocks_in(inputs.columns);
    return inputs.blocks + start + block * chunk_tokens(inputs, chunk) + token % TOKEN_CHUNK;
}

INLINE Floats larger_magnitude(Floats a, Floats b) { return choose((Ints)a > (Ints)b, a, b); } /* lets a NaN win */

/* Rounds 32 values to 8 bits, in steps of the largest magnitude / 127. */
INLINE void round_block(Format format, const float *values, InputBlock *out) {
    Floats peaks = {0}, sums = {0};
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        peaks = larger_magnitude(peaks, (Floats)((Words)load(values + part * LANES) & 0x7FFFFFFF));
    }
    float peak = REDUCE(Floats, peaks, larger_magnitude), inverse = peak > 1e-30f ? 127 / peak : 0;
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        Ints rounded = round_to_ints(load(values + part * LANES) * inverse);
        store_bytes(out->values + part * LANES, rounded);
        sums += CONVERT(rounded, Floats);
    }
    float sum = peak < INFINITY ? sum_lanes(sums) : 0;
    out->scale = peak / 127;
    if (format.has_minimum) out->sum = out->scale * sum;
    else
        out->zero_term = (int32_t)sum * -(format.bits == 8 || format.uneven ? BYTE_ZERO_POINT : 1 << (format.bits - 1));
}

static void round_row(Format format, const float *row, Inputs inputs, size_t token) {
    size_t whole = inputs.columns / BLOCK, rest = inputs.columns % BLOCK;
    for (size_t block = 0; block < whole; block++)
        round_block(format, row + block * BLOCK, input_block(inputs, token, block));
    if (rest) {
        float padded[BLOCK] = {0};
        memcpy(padded, row + whole * BLOCK, rest * sizeof(float));
        round_block(format, padded, input_block(inputs, token, whole));
    }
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
            out.groups[group] = LOAD(Words, words + group * 4 * BLOCK) ^ BYTE_ZERO_POINT * 0x01010101u;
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

INLINE void add_product(Format format, const Unpacked *weights, const InputBlock *input, float *sums) {
    Ints start = (Ints){0} + (format.has_minimum ? 0 : input->zero_term);
    Floats dots = CONVERT(block_dot(format.uneven ? 8 : format.bits, start, weights->groups, input->values), Floats);
    Floats sum = load(sums) + dots * (weights->scale * input->scale);
    store(sums, format.has_minimum ? sum + weights->minimum * input->sum : sum);
}

/* Each block is unpacked once, into registers, and all the tokens go past it. */
INLINE void multiply_as(Format format, const uint8_t *block, size_t blocks, const InputBlock *inputs, size_t tokens,
                        float *restrict sums) {
    size_t size = BLOCK * block_bytes(format);
    for (; blocks > 0; blocks--, block += size, inputs += tokens) {
        UNROLL for (size_t line = 0; line < size; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)block + PREFETCH_BYTES + line));
        UNROLL for (int row = 0; row < BLOCK; row += VECTORS_AT_ONCE * LANES) {
            Unpacked weights[VECTORS_AT_ONCE];
            UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++) {
                weights[part] = unpack(format, block, row + part * LANES);
            }
            for (size_t token = 0; token < tokens; token++)
                UNROLL for (int part = 0; part < VECTORS_AT_ONCE; part++)
                    add_product(format, &weights[part], &inputs[token], sums + token * BLOCK + row + part * LANES);
        }
    }
}

typedef struct {
    _Alignas(64) float sums[TOKEN_CHUNK][BLOCK];
} TileProduct;

static void multiply_tile(const Matrix *matrix, size_t tile, Inputs inputs, size_t chunk, TileProduct *product) {
    const uint8_t *first = matrix->tiles + tile * tile_bytes(matrix);
    const InputBlock *start = input_block(inputs, chunk * TOKEN_CHUNK, 0);
    size_t blocks = blocks_in(matrix->columns), tokens = chunk_tokens(inputs, chunk);
    memset(product->sums, 0, tokens * sizeof product->sums[0]);
    float *sums = (float *)product->sums;
    if (tokens == 1) SPECIALISED(matrix->format, multiply_as, first, blocks, start, 1, sums); /* in registers */
    else SPECIALISED(matrix->format, multiply_as, first, blocks, start, tokens, sums);
}

/* Multiplies by several matrices whose outputs lie side by side in each row of `out`, and adds to it or sets it. */
static void multiply(Worker *worker, const Matrix *matrices, size_t count, Inputs inputs, float *out, bool add) {
    size_t tiles = 0, width = 0;
    for (size_t index = 0; index < count; index++) {
        tiles += blocks_in(matrices[index].rows);
        width += matrices[index].rows;
    }
    PARALLEL_FOR (worker, item, chunks_in(inputs.tokens) * tiles) {
        size_t chunk = item / tiles, tile = item % tiles;
        const Matrix *matrix = matrices;
        float *target = out + chunk * TOKEN_CHUNK * width;
        for (; tile >= blocks_in(matrix->rows); matrix++) {
            tile -= blocks_in(matrix->rows);
            target += matrix->rows;
        }
        TileProduct product;
        multiply_tile(matrix, tile, inputs, chunk, &product);
        size_t first = tile * BLOCK, rows = smaller(BLOCK, matrix->rows - first);
        for (size_t token = 0; token < chunk_tokens(inputs, chunk); token++) {
            float *restrict outputs = target + token * width + first, *restrict sums = product.sums[token];
            if (matrix->bias)
                for (size_t row = 0; row < rows; row++) sums[row] += matrix->bias[first + row];
            for (size_t row = 0; row < rows; row++) outputs[row] = add ? outputs[row] + sums[row] : sums[row];
        }
    }
}

static bool linear(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads) {
    Inputs inputs = {allocate(tokens * blocks_in(matrix->columns), sizeof(InputBlock)), tokens, matrix->columns};
    Team *team = new_team(threads);
    bool allocated = inputs.blocks && team;
    if (allocated) {
#pragma omp parallel num_threads(threads)
        {
            Worker worker = join(team);
            PARALLEL_FOR (&worker, token, tokens)
                round_row(matrix->format, input + token * matrix->columns, inputs, token);
            multiply(&worker, matrix, 1, inputs, out, false);
        }
    }
    free(inputs.blocks);
    free(team);
    return allocated;
}

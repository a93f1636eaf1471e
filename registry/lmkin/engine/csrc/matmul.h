/* The product with a matrix in tiles: one loop, which the compiler specialises for each format. */

#define TOKEN_CHUNK 64 /* tokens multiplied per pass over a tile: their sums stay in L1 */
#ifndef UNROLLS_PARTS
#define UNROLLS_PARTS 1
#endif

#define WEIGHTS_IN_L1 (VECTORS_AT_ONCE > VECTORS_ALONE)
#define EACH_VECTOR UNROLL for (int vector = 0; vector < vectors; vector++)
#define EACH_SUM UNROLL for (int token = 0; token < tokens; token++) EACH_VECTOR

INLINE void add_scaled(const Format *format, const Unpacked *weights, const InputBlock *input, Floats product,
                       float *sum) {
    Floats found = load(sum);
    UNROLL for (int half = 0; half < format->has_minimum * (1 + format->in_halves); half++) {
        float of_inputs = format->in_halves ? input->scaled_halves[half] : input->scaled_sum;
        found = multiply_add(weights->minimums[half], splat(of_inputs), found);
    }
    store(sum, multiply_add(product, weights->scale * input->scale, found));
}

#ifndef HAS_OWN_HALVES
INLINE Ints as_factor(Ints multiple) { return (Ints)CONVERT(multiple, Floats); }

INLINE Floats add_halves(Ints first, Ints second, const Ints factors[2]) {
    return multiply_add(CONVERT(whole_sum(second), Floats), (Floats)factors[1],
                        CONVERT(whole_sum(first), Floats) * (Floats)factors[0]);
}
#endif

/* Adds the products of some vectors of rows with some tokens. Their sums advance side by side, since one alone would
   wait for its own last step. */
INLINE void add_products(const Format *format, const Unpacked *weights, int vectors, const InputBlock *inputs,
                         int tokens, float *restrict sums) {
    int runs = runs_of(format), length = 8 / runs;
    Ints dots[TOKENS_AT_ONCE][VECTORS_AT_ONCE], totals[TOKENS_AT_ONCE][VECTORS_AT_ONCE];
    UNROLL for (int run = 0; run < runs; run++) {
        EACH_SUM dots[token][vector] = (Ints){0} + start_of(format, &inputs[token], run);
        UNROLL for (int step = 0; step < length; step++) EACH_VECTOR {
            int group = run * length + step;
            Words integers = weights[vector].groups[group];
            if (WEIGHTS_IN_L1 && tokens > 1) IN_REGISTER(integers);
            UNROLL for (int token = 0; token < tokens; token++) {
                Ints *dot = &dots[token][vector];
#ifdef NEEDS_MAGNITUDES
                if (length == 1)
                    *dot = signed_group(weights[vector].magnitudes[group], integers, inputs[token].values, group);
                else
#endif
                    *dot = add_group(*dot, integers, inputs[token].values, group);
            }
        }
        EACH_SUM {
            Ints *total = &totals[token][vector], dot = dots[token][vector];
            if (!format->in_halves) *total = run ? *total + whole_sum(dot) : whole_sum(dot);
            else if (run == 0) *total = dot;
            if (length == 1) IN_REGISTER(*total);
            if (run < runs - 1) continue;
            Floats product =
                format->in_halves ? add_halves(*total, dot, weights[vector].multiples) : CONVERT(*total, Floats);
            add_scaled(format, &weights[vector], &inputs[token], product, sums + token * TILE_ROWS + vector * LANES);
        }
    }
}

INLINE void unpack_integers(FormatId id, Stored at, Unpacked *out) {
    unpack(id, at, out);
    EACH_GROUP out->groups[group] = integers_of(&FORMATS[id], out->groups[group]);
    if (FORMATS[id].in_halves) EACH_HALF out->multiples[half] = as_factor(out->multiples[half]);
#ifdef NEEDS_MAGNITUDES
    if (runs_of(&FORMATS[id]) == 8) EACH_GROUP out->magnitudes[group] = byte_magnitudes(out->groups[group]);
#endif
}

/* A long block's parts take so much unpacking that more of them must go side by side. */
INLINE int vectors_alone(const Format *format) {
    return format->values > BLOCK && !format->grid_size ? VECTORS_AT_ONCE : VECTORS_ALONE;
}

/* For one token, the weights never leave the registers. */
INLINE void multiply_alone(FormatId id, Stored at, const InputBlock *input, float *restrict sums) {
    Unpacked weights[VECTORS_AT_ONCE];
    int vectors = vectors_alone(&FORMATS[id]);
    sums += at.row;
    EACH_VECTOR unpack_integers(id, at, &weights[vector]), at.row += LANES;
    add_products(&FORMATS[id], weights, vectors, input, 1, sums);
}

/* Where there are too few registers for the weights, the compiler must not try to keep them there. */
INLINE const Unpacked *unknown(const Unpacked *weights) {
    if (WEIGHTS_IN_L1) __asm__ volatile("" : "+r"(weights));
    return weights;
}

/* Runs of one group need more registers. */
INLINE int vectors_together(const Format *format) { return runs_of(format) == 8 ? 2 : VECTORS_AT_ONCE; }

/* For several, they are unpacked once, and all the tokens go past them. */
INLINE void multiply_together(FormatId id, Stored at, const InputBlock *inputs, size_t tokens, float *restrict sums) {
    Unpacked unpacked[VECTORS_AT_ONCE];
    const Unpacked *weights = unpacked;
    int vectors = vectors_together(&FORMATS[id]);
    sums += at.row;
    for (int vector = 0; vector < vectors; vector++, at.row += LANES) unpack_integers(id, at, &unpacked[vector]);
    for (; tokens >= TOKENS_AT_ONCE;
         tokens -= TOKENS_AT_ONCE, inputs += TOKENS_AT_ONCE, sums += TOKENS_AT_ONCE * TILE_ROWS) {
        weights = unknown(weights);
        add_products(&FORMATS[id], weights, vectors, inputs, TOKENS_AT_ONCE, sums);
    }
    weights = unknown(weights);
    if (TOKENS_AT_ONCE > 1 && tokens) add_products(&FORMATS[id], weights, vectors, inputs, 1, sums);
}

/* Memory that is needed next. A burst of prefetches would stall or be dropped, so it is fetched a line at a time. */
typedef struct {
    const uint8_t *start;
    size_t bytes;
} Upcoming;

/* One part of a block, for all the tile's rows. */
INLINE void multiply_part(FormatId id, bool alone, Stored at, const InputBlock *inputs, size_t tokens,
                          float *restrict sums) {
    int vectors = alone ? vectors_alone(&FORMATS[id]) : vectors_together(&FORMATS[id]);
    if (FORMATS[id].values == BLOCK) {
        UNROLL for (at.row = 0; at.row < TILE_ROWS; at.row += vectors * LANES) {
            alone ? multiply_alone(id, at, inputs, sums) : multiply_together(id, at, inputs, tokens, sums);
        }
        return;
    }
    /* What the compiler would keep from one part for the next does not fit in the registers. */
    __asm__ volatile("" : "+r"(at.block), "+r"(inputs));
    ROLLED for (at.row = 0; at.row < TILE_ROWS; at.row += vectors * LANES) {
        alone ? multiply_alone(id, at, inputs, sums) : multiply_together(id, at, inputs, tokens, sums);
    }
}

INLINE void multiply_blocks_as(FormatId id, bool alone, const Matrix *matrix, size_t tile, const InputBlock *inputs,
                               size_t tokens, float *restrict sums, Upcoming upcoming) {
    const Format *format = &FORMATS[id];
    size_t size = TILE_ROWS * format->bytes, parts = format->values / BLOCK, share = size / parts;
    size_t blocks = runs_in(matrix->columns, format->values), ahead = PREFETCH_BYTES + (parts > 1) * size;
    bool in_streams = READS_IN_STREAMS && alone;
    Stored at = {matrix->data + tile * blocks * size, format->header_bytes, matrix->grid};
    for (size_t index = 0; index < blocks; index++, at.block += size, inputs += parts * tokens) {
        for (size_t line = index * parts; line < (index + 1) * parts && 64 * line < upcoming.bytes; line++)
            prefetch(upcoming.start, 64 * line);
        if (parts == 1) {
            fetch_piece(stretch_after(at.block, size, in_streams, ahead), size, 0, 1);
            multiply_part(id, alone, at, inputs, tokens, sums);
        } else if (alone && UNROLLS_PARTS && !format->levels) { /* so that its shifts are constants */
            Stretch next = stretch_after(at.block, size, in_streams, ahead);
            UNROLL for (at.part = 0; at.part < parts; at.part++) {
                fetch_piece(next, size, at.part, parts);
                multiply_part(id, alone, at, inputs + at.part, 1, sums);
            }
        } else {
            ROLLED for (at.part = 0; at.part < parts; at.part++) {
                fetch_piece(stretch_after(at.block + at.part * share, share, in_streams, ahead), share, 0, 1);
                multiply_part(id, alone, at, inputs + at.part * tokens, tokens, sums);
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

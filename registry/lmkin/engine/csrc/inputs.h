/* Inputs, rounded to 8 bits for the matrices in blocks. */

/* One block of one token's input, with what the formats need of the values' sums. */
typedef struct {
    int8_t values[BLOCK];
    float scale, scaled_sum, scaled_halves[2];
    int32_t starts[SHORT_SUMS ? 8 : 4];
} InputBlock;

/* A block's product is summed in runs of groups. Where sums have 16 bits, a run is as long as its true sum is sure to
   fit; what the zero point adds on the way may wrap around, since the run starts from minus as much. */
INLINE int runs_of(const Format *format) {
    return larger(1 + format->in_halves, !SHORT_SUMS ? 1 : format->reach / (format->narrows_inputs ? 32 : 16));
}

INLINE int32_t start_of(const Format *format, const InputBlock *input, int run) {
    int zero = zero_point(format);
    if (!zero) return 0;
    if (SHORT_SUMS) return input->starts[zero < 32 ? zero / 16 : runs_of(format) + run];
    if (format->in_halves) return input->starts[2 + run] * (zero / 32);
    return zero == WIDE ? input->starts[1] : input->starts[0] * (zero / 8);
}

typedef int16_t EightSums __attribute__((vector_size(16)));
typedef uint16_t EightFields __attribute__((vector_size(16)));
typedef int32_t FourSums __attribute__((vector_size(16)));
typedef uint32_t FourWords __attribute__((vector_size(16)));
typedef float FourFloats __attribute__((vector_size(16)));

/* For each of four groups, the sum of its first two values and that of its last two. */
INLINE FourSums pair_sums(const int8_t *values) {
    EightFields pairs = LOAD(EightFields, values);
    return (FourSums)(((EightSums)(pairs << 8) >> 8) + ((EightSums)pairs >> 8));
}

INLINE FourSums add_pairs(FourSums a, FourSums b) { return (FourSums)((EightSums)a + (EightSums)b); }

INLINE void add_sums(InputBlock *out, float scale, bool narrow) {
    FourSums a = pair_sums(out->values), b = pair_sums(out->values + 16);
    FourSums quarters = add_pairs((FourSums){a[0], a[2], b[0], b[2]}, (FourSums){a[1], a[3], b[1], b[3]});
    FourSums halves = add_pairs((FourSums){quarters[0], quarters[2], quarters[0], quarters[2]},
                                (FourSums){quarters[1], quarters[3], quarters[1], quarters[3]});
    FourSums pairs = add_pairs(halves, (FourSums){halves[1], halves[0], 0, 0}); /* the whole twice, and the halves */
    FourSums totals = (pairs >> 16) + ((FourSums)((FourWords)pairs << 16) >> 16);
    FourFloats scaled = CONVERT(totals, FourFloats) * scale;
    out->scale = scale, out->scaled_sum = scaled[1], out->scaled_halves[0] = scaled[2],
    out->scaled_halves[1] = scaled[3];
    EightFields starts[] = {-(EightFields)pairs * (EightFields){8, 8, 16, 16, 32, 32, 32, 32} << (int)narrow,
                            -(EightFields)quarters * WIDE};
    if (!SHORT_SUMS) starts[0] = (EightFields)(-totals * (FourSums){8, WIDE, 32, 32});
    memcpy(out->starts, starts, sizeof out->starts);
}

INLINE Floats larger_magnitude(Floats a, Floats b) { return choose((Ints)a > (Ints)b, a, b); } /* lets a NaN win */

/* AVX2 adds the products of two neighbours in 16 bits, where a weight plus 128 is up to 241: their inputs may add up to
   135. A run adds two such pairs, four apart, with weights up to 127: their magnitudes may add up to 258. Where that
   takes a larger step than the largest input does, this gives 127 such steps. On average it costs a fifth of a bit.
   Weights of half the reach then get runs of twice the length. */
INLINE Floats narrow_peaks(const float *values) {
    Floats peaks = {0};
    UNROLL for (int part = 0; part < BLOCK; part += 2 * LANES) {
        Floats a = load(values + part), b = load(values + part + LANES), others;
        Floats even = alternate_lanes(0, a, b), odd = alternate_lanes(1, a, b),
               sizes = magnitude_of(even) + magnitude_of(odd);
        UNROLL for (int lane = 0; lane < LANES; lane++) others[lane] = sizes[lane ^ 2];
        peaks = larger_magnitude(peaks, larger_magnitude(magnitude_of(even + odd) * 0.95f, (sizes + others) * 0.5f));
    }
    return peaks;
}

/* Rounds 32 values to 8 bits, in steps of the largest magnitude / 127. */
static void round_block(const float *values, bool narrow, InputBlock *out) {
    Floats peaks = narrow ? narrow_peaks(values) : (Floats){0};
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        peaks = larger_magnitude(peaks, magnitude_of(load(values + part * LANES)));
    }
    float peak = REDUCE(Floats, peaks, larger_magnitude), inverse = peak > 1e-30f ? 127 / peak : 0;
    Ints rounded[PER_BLOCK];
    UNROLL for (int part = 0; part < PER_BLOCK; part++) rounded[part] =
        round_to_ints(load(values + part * LANES) * inverse);
    UNROLL for (int part = 0; part < BLOCK; part += 16) store_sixteen(out->values + part, rounded + part / LANES);
    add_sums(out, peak / 127, narrow);
}

/* Inputs, rounded to 8 bits for the matrices in blocks. */

/* One block of one token's input, with what the formats need of the values' sums. */
typedef struct {
    int8_t values[BLOCK];
    float scale, scaled_sum, scaled_halves[2];
    int32_t starts[SHORT_SUMS ? 8 : 4];
} InputBlock;

/* A block's product is summed in runs of groups. Where sums have 16 bits, a run is as long as its true sum is sure to
   fit; what the zero point adds on the way may wrap around, since the run starts from minus as much. */
INLINE int runs_of(const Format *format) { return larger(1 + format->in_halves, SHORT_SUMS ? format->reach / 16 : 1); }

INLINE int32_t start_of(const Format *format, const InputBlock *input, int run) {
    int zero = zero_point(format);
    if (!zero) return 0;
    if (SHORT_SUMS) return input->starts[zero / 16 + run];
    if (format->in_halves) return input->starts[2 + run] * (zero / 32);
    return zero == WIDE ? input->starts[1] : input->starts[0] * (zero / 8);
}

/* Of some groups' values: the sum of the first two in each, and that of the last two. */
typedef struct {
    int32_t low, high;
} Sums;

INLINE Sums joined(Sums a, Sums b) { return (Sums){a.low + b.low, a.high + b.high}; }

INLINE int32_t start_for(int zero, Sums sums) {
    return SHORT_SUMS ? (uint16_t)(-zero * sums.low) | (uint32_t)(-zero * sums.high) << 16
                      : -zero * (sums.low + sums.high);
}

INLINE Sums sums_of_eight(const int8_t *values) {
    uint64_t bytes = LOAD(uint64_t, values) ^ 0x8080808080808080;
    uint64_t pairs = (bytes & 0x00FF00FF00FF00FF) + (bytes >> 8 & 0x00FF00FF00FF00FF);
    uint32_t both = pairs + (pairs >> 32);
    return (Sums){(int32_t)(both & 0xFFFF) - 512, (int32_t)(both >> 16) - 512};
}

INLINE void add_sums(InputBlock *out) {
    Sums quarters[4], halves[2];
    UNROLL for (int index = 0; index < 4; index++) {
        quarters[index] = sums_of_eight(out->values + 8 * index);
        if (SHORT_SUMS) out->starts[SHORT_SUMS * 4 + index] = start_for(64, quarters[index]);
    }
    EACH_HALF {
        halves[half] = joined(quarters[2 * half], quarters[2 * half + 1]);
        out->starts[2 + half] = start_for(32, halves[half]);
        out->scaled_halves[half] = out->scale * (halves[half].low + halves[half].high);
    }
    Sums all = joined(halves[0], halves[1]);
    out->starts[0] = start_for(8, all), out->starts[1] = start_for(SHORT_SUMS ? 16 : WIDE, all);
    out->scaled_sum = out->scale * (all.low + all.high);
}

INLINE Floats larger_magnitude(Floats a, Floats b) { return choose((Ints)a > (Ints)b, a, b); } /* lets a NaN win */

/* Rounds 32 values to 8 bits, in steps of the largest magnitude / 127. */
static void round_block(const float *values, InputBlock *out) {
    Floats peaks = {0};
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        peaks = larger_magnitude(peaks, magnitude_of(load(values + part * LANES)));
    }
    float peak = REDUCE(Floats, peaks, larger_magnitude), inverse = peak > 1e-30f ? 127 / peak : 0;
    UNROLL for (int part = 0; part < PER_BLOCK; part++) {
        store_bytes(out->values + part * LANES, round_to_ints(load(values + part * LANES) * inverse));
    }
    out->scale = peak / 127;
    add_sums(out);
}

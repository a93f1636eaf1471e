/* Floats to GGML blocks, with a search for each block's scale. reference.py states the same search in torch.

   One lane is one block and nothing is fused, so every CPU writes the same bytes. */
#if defined(__clang__)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

/* Added to the number of steps that a block's range is cut into. The first is GGML's plain rounding. */
static const float EXTRA_STEPS[] = {0, -1, -0.75f, -0.5f, -0.25f, 0.25f, 0.5f, 0.75f};
/* The same for uneven levels, where the largest weight may go to either end. */
static const float UNEVEN_EXTRA_STEPS[] = {0, -6, 6, -18, -240, -234, -246, -224};

typedef struct {
    Floats scale, minimum;
} Fit;

INLINE Floats inverse_or_zero(Floats value) { return choose(value * value > 0, 1 / value, (Floats){0}); }

INLINE Ints is_above_level(Floats value, int index) { return value > (LEVELS[index] + LEVELS[index + 1]) / 2.0f; }

INLINE Floats level(Format format, Floats value, Floats minimum, Floats inverse) {
    if (format.levels) {
        Floats found = splat(LEVELS[0]);
        UNROLL for (int index = 0; index < 15; index++) found =
            choose(is_above_level(value * inverse, index), splat(LEVELS[index + 1]), found);
        return found;
    }
    float lowest = format.has_minimum ? 0 : format.bits == 8 ? -127 : -(1 << (format.bits - 1));
    float highest = (1 << (format.bits - !format.has_minimum)) - 1;
    return nearest(minimum_of(splat(highest), maximum_of(splat(lowest), (value - minimum) * inverse)));
}

static Fit search(Format format, const Floats *values) {
    Floats low = values[0], high = values[0], total = {0}, weights[BLOCK];
    for (int index = 0; index < BLOCK; index++) {
        low = minimum_of(low, values[index]);
        high = maximum_of(high, values[index]);
        total += values[index] * values[index];
    }
    /* Errors in large weights cost somewhat more. The 4 gave the lowest divergence on a real model. */
    Floats sum_w = {0}, sum_wx = {0}, mean_square = total / BLOCK, unit = inverse_or_zero(mean_square);
    Floats origin = format.has_minimum ? low : (Floats){0};
    for (int index = 0; index < BLOCK; index++) {
        weights[index] = 4 + values[index] * values[index] * unit;
        sum_w += weights[index];
        sum_wx += weights[index] * (values[index] - origin);
    }
    Floats peak = choose(-low > high, low, high);
    Floats range = format.has_minimum ? high - low : format.bits == 8 ? maximum_of(high, -low) : -peak;
    float steps = format.has_minimum                  ? (1 << format.bits) - 1
                  : format.bits == 8 || format.levels ? 127
                                                      : 1 << (format.bits - 1);

    Fit best = {range / steps, origin};
    Floats best_gain = {0};
    for (size_t trial = 0; trial < sizeof EXTRA_STEPS / sizeof *EXTRA_STEPS; trial++) {
        float extra = (format.levels ? UNEVEN_EXTRA_STEPS : EXTRA_STEPS)[trial];
        Floats inverse = inverse_or_zero(range) * (steps + extra), sum_wq = {0}, sum_wqq = {0}, sum_wqx = {0};
        Floats start = format.has_minimum ? low + range * (extra / (2 * (steps + extra))) : origin;
        for (int index = 0; index < BLOCK; index++) {
            Floats integer = level(format, values[index], start, inverse), weighted = weights[index] * integer;
            sum_wq += weighted;
            sum_wqq += weighted * integer;
            sum_wqx += weighted * (values[index] - origin);
        }
        if (format.has_minimum) {
            sum_wqq -= sum_wq * sum_wq / sum_w;
            sum_wqx -= sum_wq * sum_wx / sum_w;
        }
        /* The least-squares scale for these integers, and by how much it lowers the squared error. */
        Floats scale = sum_wqx * inverse_or_zero(sum_wqq), gain = scale * sum_wqx;
        Ints better = gain > best_gain;
        best_gain = choose(better, gain, best_gain);
        best.scale = choose(better, scale, best.scale);
        if (format.has_minimum) best.minimum = choose(better, origin + (sum_wx - scale * sum_wq) / sum_w, best.minimum);
    }
    best.scale += total * 0; /* a value that is not finite shows in the scale */
    return best;
}

static void quantize_lanes(Format format, const float *source, size_t count, uint8_t *out) {
    Floats values[BLOCK] = {0};
    for (size_t lane = 0; lane < count; lane++)
        for (int index = 0; index < BLOCK; index++) values[index][lane] = source[lane * BLOCK + index];
    Fit fit = search(format, values);
    uint16_t scales[LANES], minimums[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        scales[lane] = to_float16(fit.scale[lane]);
        minimums[lane] = to_float16(fit.minimum[lane]);
    }
    Floats inverse = inverse_or_zero(load_float16(scales)), minimum = load_float16(minimums);
    int zero_point = format.has_minimum || format.bits == 8 ? 0 : 1 << (format.bits - 1);
    Words words[8] = {0}, *low_bits = words + (format.bits == 5);
    for (int index = 0; index < BLOCK; index++) {
        Words integer = (Words)round_to_ints(level(format, values[index], minimum, inverse)) + zero_point;
        if (format.levels) {
            integer = (Words){0};
            UNROLL for (int step = 0; step < 15; step++) integer -=
                (Words)is_above_level(values[index] * inverse, step);
        }
        if (format.bits == 8) low_bits[index / 4] |= (integer & 255) << index % 4 * 8;
        else low_bits[index % 16 / 4] |= (integer & 15) << (index % 4 * 8 + index / 16 * 4);
        if (format.bits == 5) words[0] |= integer >> 4 << index;
    }
    for (size_t lane = 0; lane < count; lane++, out += format.bytes) {
        memcpy(out, &scales[lane], 2);
        if (format.has_minimum) memcpy(out + 2, &minimums[lane], 2);
        for (int word = 0; word < format.bits; word++)
            memcpy(out + format.header_bytes + 4 * word, &(uint32_t){words[word][lane]}, 4);
    }
}

typedef struct {
    Format format;
    const float *values;
    size_t blocks;
    uint8_t *out;
} QuantizeJob;

static void run_quantize(Worker *worker, const void *argument) {
    const QuantizeJob *job = argument;
    PARALLEL_FOR (worker, item, runs_in(job->blocks, LANES))
        quantize_lanes(job->format, job->values + item * LANES * BLOCK, smaller(LANES, job->blocks - item * LANES),
                       job->out + item * LANES * job->format.bytes);
}

static void quantize(Format format, const float *values, size_t blocks, uint8_t *out, int threads) {
    run_team(threads, run_quantize, &(QuantizeJob){format, values, blocks, out});
}

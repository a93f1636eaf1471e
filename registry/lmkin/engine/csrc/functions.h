/* Functions of single values and of one token's vector. */

/* Goes through `count` floats a vector at a time. `left` of them lie from `at` on, so the last may be short. */
#define EACH_RUN(at, left, count) for (size_t at = 0, left = (count); left; left -= smaller(left, LANES), at += LANES)

INLINE Floats load_some(const float *address, size_t left) {
    return __builtin_expect(left >= LANES, true) ? load(address) : load_first(address, left);
}

static __attribute__((noinline, cold)) void store_first(float *address, size_t count, Floats value) {
    memcpy(address, &value, count * sizeof(float));
}

INLINE void store_some(float *address, size_t left, Floats value) {
    if (left >= LANES) store(address, value);
    else store_first(address, left, value);
}

/* e^x, to about one part in ten million; exactly 0 below -87, where it would be subnormal. */
INLINE Floats exponential(Floats x) {
    Floats bounded = minimum_of(splat(88), maximum_of(splat(-87), x));
    Floats power = nearest(bounded * 1.44269504f);
    Floats rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;
    static const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats result = splat(1.0f / 5040);
    UNROLL for (int term = 0; term < 7; term++) result = result * rest + series[term];
    return choose(x < -87, (Floats){0}, result * (Floats)((Words)(round_to_ints(power) + 127) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
INLINE Floats magnitude_of(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

/* cap * tanh(x / cap). Near 0 the exponential's form would cancel, so a series serves there. */
INLINE Floats soft_cap(Floats x, float cap) {
    Floats ratio = x * (1 / cap), square = ratio * ratio;
    Floats series = 1 + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
    return choose(square < 0.09f, x * series, cap - 2 * cap / (1 + exponential(2 * ratio)));
}

typedef enum { SILU, GELU_TANH, GELU } Activation;
static const char *const ACTIVATIONS[] = {"silu", "gelu_tanh", "gelu", NULL};

INLINE Floats activate(Activation kind, Floats x) {
    if (kind != GELU) return x / (1 + exponential(kind == SILU ? -x : x * (-1.59576912f - 0.0713548163f * x * x)));
    /* The normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17. */
    Floats t = 1 / (1 + 0.2316419f * magnitude_of(x));
    Floats series =
        t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    Floats tail = 0.39894228f * exponential(-0.5f * x * x) * series;
    return x * choose(x > 0, 1 - tail, tail);
}

/* Turns whole vectors of scores into weights, and returns 1 / their sum. That has the weight of one more score, `sink`,
 * which may be -INFINITY. */
static float softmax(float *scores, size_t count, float sink) {
    Floats peaks = splat(fmaxf(sink, -1e30f)), sums = {0};
    for (size_t index = 0; index < count; index += LANES) peaks = maximum_of(peaks, load(scores + index));
    float peak = REDUCE(Floats, peaks, maximum_of);
    for (size_t index = 0; index < count; index += LANES) {
        Floats weights = exponential(load(scores + index) - peak);
        store(scores + index, weights);
        sums += weights;
    }
    float sum = sum_lanes(sums) + (sink == -INFINITY ? 0 : expf(sink - peak));
    return sum == 0 ? 0 : 1 / sum; /* a padding token sees no key */
}

INLINE float mean_deviation(const float *row, size_t size, float centre, bool squared) {
    Floats sums = {0};
    size_t index = 0;
    for (; index + LANES <= size; index += LANES) {
        Floats values = load(row + index) - centre;
        sums += squared ? values * values : values;
    }
    float sum = sum_lanes(sums);
    for (; index < size; index++) sum += squared ? (row[index] - centre) * (row[index] - centre) : row[index] - centre;
    return sum / size;
}

INLINE float inverse_rms(const float *row, size_t size, float eps) {
    return 1 / sqrtf(mean_deviation(row, size, 0, true) + eps);
}

/* `out` may be `row`. An absent norm copies. */
static void normalize(Norm norm, const float *row, size_t size, float *out) {
    if (!norm.weight) {
        if (out != row) memcpy(out, row, size * sizeof(float));
        return;
    }
    float mean = norm.bias ? mean_deviation(row, size, 0, false) : 0;
    float scale = 1 / sqrtf(mean_deviation(row, size, mean, true) + norm.eps);
    size_t index = 0;
    for (; index + LANES <= size; index += LANES)
        store(out + index, (load(row + index) - mean) * scale * load(norm.weight + index));
    for (; index < size; index++) out[index] = (row[index] - mean) * scale * norm.weight[index];
    for (index = 0; norm.bias && index < size; index++) out[index] += norm.bias[index];
}

#ifndef HAS_LOAD_BFLOAT16
INLINE Floats load_bfloat16(const void *address) { return (Floats)(widen(address) << 16); }
#endif

INLINE Floats load_as(FloatType type, const uint8_t *address) {
    if (type == FLOAT32) return load(address);
    return type == FLOAT16 ? load_float16(address) : load_bfloat16(address);
}

INLINE void store_as(FloatType type, uint8_t *items, size_t index, float value) {
    if (type == FLOAT32) ((float *)items)[index] = value;
    else ((uint16_t *)items)[index] = type == FLOAT16 ? to_float16(value) : to_bfloat16(value);
}

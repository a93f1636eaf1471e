/* Rounding a group of columns, each so as to undo what the columns before it did to the output. engine/rounding.py
   explains it, and states the same in NumPy. One lane is one row. It follows quantize.h, so nothing is fused. */

#define TRIALS_AT_ONCE 4

typedef struct {
    Floats scale, minimum, loss, levels[BLOCK];
} Outcome;

INLINE Floats clamp(Floats value, Floats low, Floats high) { return minimum_of(high, maximum_of(low, value)); }

/* The nearest that a block can store: a multiple of `unit` within `range`, or without one a float16. */
INLINE Floats storable(Floats value, const Floats *unit, const float range[2]) {
    if (unit) return nearest(clamp(value * inverse_or_zero(*unit), splat(range[0]), splat(range[1]))) * *unit;
    Floats step = maximum_of((Floats)((Ints)value & 0x7F800000) * 0x1p-10f, splat(0x1p-24f));
    return nearest(value / step) * step;
}

INLINE Floats nearest_level(const Panel *panel, Floats steps) {
    if (!panel->uneven) return nearest(clamp(steps, splat(panel->levels[0]), splat(panel->levels[1])));
    Ints found = (Ints){0} + LEVELS[0];
    UNROLL for (int index = 0; index < 15; index++) found +=
        is_above_level(steps, index) & (LEVELS[index + 1] - LEVELS[index]);
    return CONVERT(found, Floats);
}

/* One group that shares a scale. `shares` is its corner of the panel's, and `units` its scales' and minimums'. */
static Outcome round_group(const Panel *panel, const Floats *wanted, const Floats *owed, const float *shares,
                           const Floats *cost, const Floats *units) {
    size_t size = panel->group, stride = panel->columns;
    Floats aim[BLOCK], moved[BLOCK], low = splat(INFINITY), high = -low, ones_ones = {0};
    float ones[BLOCK];
    for (size_t column = 0; column < size; column++) {
        aim[column] = wanted[column] + owed[column], moved[column] = owed[column], ones[column] = 1;
        for (size_t earlier = 0; shares && earlier < column; earlier++) {
            float share = shares[column * stride + earlier];
            aim[column] += wanted[earlier] * share, moved[column] -= moved[earlier] * share, ones[column] += share;
        }
        low = minimum_of(low, wanted[column] + moved[column]);
        high = maximum_of(high, wanted[column] + moved[column]);
        ones_ones += cost[column] * (ones[column] * ones[column]);
    }
    Floats peak = choose(-low > high, low, high), per_one = panel->has_minimum ? 1 / ones_ones : (Floats){0};
    const Floats *minimum_unit = units ? units + 1 : NULL;
    Outcome best = {.scale = splat(NAN), .loss = splat(INFINITY)}; /* a value that is not finite shows in the scale */
    for (size_t first = 0; first < panel->trial_count; first += TRIALS_AT_ONCE) {
        Floats scales[TRIALS_AT_ONCE], minimums[TRIALS_AT_ONCE] = {0}, inverses[TRIALS_AT_ONCE];
        Floats levels[BLOCK][TRIALS_AT_ONCE], helds[BLOCK][TRIALS_AT_ONCE];
        for (int one = 0; one < TRIALS_AT_ONCE; one++) {
            const float *trial = panel->trials + 2 * smaller(first + one, panel->trial_count - 1);
            Floats scale = peak * trial[0];
            if (panel->has_minimum) {
                minimums[one] = storable(low + (high - low) * trial[0], minimum_unit, panel->multiples);
                scale = (high - (high - low) * trial[1] - minimums[one]) / panel->levels[1];
            }
            inverses[one] = inverse_or_zero(scales[one] = storable(scale, units, panel->multiples));
        }
        for (size_t column = 0; column < size; column++) {
            Floats given[TRIALS_AT_ONCE] = {0};
            for (size_t earlier = 0; shares && earlier < column; earlier++)
                UNROLL for (int one = 0; one < TRIALS_AT_ONCE; one++) given[one] +=
                    levels[earlier][one] * shares[column * stride + earlier];
            UNROLL for (int one = 0; one < TRIALS_AT_ONCE; one++) {
                Floats steps = (aim[column] - minimums[one] * ones[column]) * inverses[one] - given[one];
                helds[column][one] = (levels[column][one] = nearest_level(panel, steps)) + given[one];
            }
        }
        /* Each trial's scale and minimum are then fitted to the levels that they led to, by least squares. */
        for (int one = 0; one < TRIALS_AT_ONCE; one++) {
            Floats scale = scales[one], minimum = minimums[one];
            Floats loss = {0}, missed_held = {0}, held_held = {0}, missed_ones = {0}, held_ones = {0};
            for (size_t column = 0; column < size; column++) {
                Floats held = helds[column][one], missed = aim[column] - minimum * ones[column] - scale * held;
                Floats dear_miss = missed * cost[column], dear_held = held * cost[column];
                loss += dear_miss * missed, missed_held += dear_miss * held, held_held += dear_held * held;
                missed_ones += dear_miss * ones[column], held_ones += dear_held * ones[column];
            }
            Floats reach = maximum_of(scale, -scale) / 2, spread = held_held - held_ones * held_ones * per_one;
            Floats grown = (missed_held - missed_ones * held_ones * per_one) * inverse_or_zero(spread);
            Floats new_scale = storable(scale + clamp(grown, -reach, reach), units, panel->multiples);
            grown = new_scale - scale;
            Floats raised = (missed_ones - grown * held_ones) * per_one;
            Floats new_minimum = storable(minimum + raised, minimum_unit, panel->multiples);
            raised = new_minimum - minimum;
            Floats gain = grown * (2 * missed_held - grown * held_held - 2 * raised * held_ones) +
                          raised * (2 * missed_ones - raised * ones_ones);
            Ints refits = gain > 0;
            loss = choose(refits, loss - gain, loss);
            Ints better = loss < best.loss;
            best.loss = choose(better, loss, best.loss);
            best.scale = choose(better, choose(refits, new_scale, scale), best.scale);
            best.minimum = choose(better, choose(refits, new_minimum, minimum), best.minimum);
            for (size_t column = 0; column < size; column++)
                best.levels[column] = choose(better, levels[column][one], best.levels[column]);
        }
    }
    return best;
}

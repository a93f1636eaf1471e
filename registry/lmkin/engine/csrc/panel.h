/* Rounding a panel of columns, group by group. engine/rounding.py explains it. One lane is one row. */

INLINE Floats down_rows(const float *first, size_t stride, size_t count) {
    Floats values = {0};
    for (size_t lane = 0; lane < count; lane++) values[lane] = first[lane * stride];
    return values;
}

static void round_lanes(const Panel *panel, size_t row, size_t count) {
    size_t size = panel->group, columns = panel->columns, groups = columns / size;
    Floats errors[MAX_PANEL];
    for (size_t group = 0, start = 0; group < groups; group++, start += size) {
        Floats wanted[BLOCK], owed[BLOCK] = {0}, cost[BLOCK], units[2] = {0}, total = {0};
        size_t at = row * columns + start, place = row * groups + group;
        const float *shares = panel->shares ? panel->shares + start * columns : NULL;
        for (size_t column = 0; column < size; column++) {
            wanted[column] = down_rows(panel->wanted + at + column, columns, count);
            total += wanted[column] * wanted[column];
            if (shares) owed[column] = down_rows(panel->owed + at + column, columns, count);
        }
        for (size_t first = 0; shares && first < size; first += 8) {
            Floats sums[8] = {0};
            for (size_t earlier = 0; earlier < start; earlier++)
                UNROLL for (int one = 0; one < 8; one++) sums[one] +=
                    errors[earlier] * shares[(first + one) * columns + earlier];
            UNROLL for (int one = 0; one < 8; one++) owed[first + one] += sums[one];
        }
        Floats unit = inverse_or_zero(total / (float)size);
        for (size_t column = 0; column < size; column++) /* without feedback, the weights of quantize.h */
            cost[column] = shares ? splat(panel->cost[start + column]) : 4 + wanted[column] * wanted[column] * unit;
        for (int field = 0; panel->units && field < 2; field++)
            units[field] = down_rows(panel->units + 2 * place + field, 2 * groups, count);
        const float *corner = shares ? shares + start : NULL;
        Outcome best = panel->codebook ? round_to_codebook(panel, wanted, owed, corner, cost, units[0],
                                                           shares ? panel->places + start : NULL)
                                       : round_group(panel, wanted, owed, corner, cost, panel->units ? units : NULL);
        for (size_t column = 0; column < size; column++)
            errors[start + column] = wanted[column] - best.minimum - best.scale * best.levels[column];
        for (size_t lane = 0; lane < count; lane++, at += columns, place += groups) {
            float *found = panel->found + 3 * place;
            found[0] = best.scale[lane], found[1] = best.minimum[lane], found[2] = best.loss[lane];
            for (size_t column = 0; column < size; column++) {
                panel->chosen[at + column] = (int8_t)best.levels[column][lane];
                if (shares) panel->owed[at + column] = errors[start + column][lane];
            }
        }
    }
}

static void run_round_panel(Worker *worker, const void *argument) {
    const Panel *panel = argument;
    PARALLEL_FOR (worker, item, runs_in(panel->rows, LANES))
        round_lanes(panel, item * LANES, smaller(LANES, panel->rows - item * LANES));
}

static void round_panel(const Panel *panel, int threads) { run_team(threads, run_round_panel, panel); }

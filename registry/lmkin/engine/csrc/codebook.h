/* Rounding for the IQ3 types, in which four magnitudes together must be an entry of a codebook. A magnitude's rank r
   stands for 2r + 1, or for the highest level. Errors are fed back from each run of eight columns to the later ones. */

#define RANKS 8
#define SIGN_RUN 8 /* columns in a run, whose signs may have to hold an even number of minuses */

INLINE Floats magnitude_for(const Panel *panel, Words rank) {
    return choose(rank == RANKS - 1, splat(panel->levels[1]), CONVERT((Ints)(2 * rank + 1), Floats));
}

/* Replaces four magnitudes with the nearest entry. An entry's ranks ride in the lowest bits of its distance. */
static void nearest_entry(const Panel *panel, Floats *sizes, const Floats *weights) {
    Floats misses[4][RANKS], backs[RANKS * RANKS], best = splat(INFINITY);
    for (int place = 0; place < 4; place++) UNROLL for (int rank = 0; rank < RANKS; rank++) {
            Floats miss = sizes[place] - magnitude_for(panel, (Words){0} + rank);
            misses[place][rank] = weights[place] * (miss * miss + 1); /* Subnormal sums would be slow. */
        }
    UNROLL_ALL for (int pair = 0; pair < RANKS * RANKS; pair++) backs[pair] =
        (Floats)(((Words)(misses[2][pair / RANKS] + misses[3][pair % RANKS]) & ~63u) | pair);
    for (int pair = 0; pair < RANKS * RANKS; pair++) {
        if (!panel->codebook[pair]) continue;
        Floats back = splat(INFINITY);
        for (uint64_t left = panel->codebook[pair]; left; left &= left - 1)
            back = minimum_of(back, backs[__builtin_ctzll(left)]);
        Words whole = (Words)(misses[0][pair / RANKS] + misses[1][pair % RANKS] + back);
        best = minimum_of((Floats)((whole & ~4095u) | pair << 6 | ((Words)back & 63)), best);
    }
    for (int place = 0; place < 4; place++) sizes[place] = magnitude_for(panel, (Words)best >> (9 - 3 * place) & 7);
}

/* Replaces a run's steps with the nearest levels. Where one sign must be wrong, it is the one that costs least. */
static void nearest_run(const Panel *panel, Floats *steps, const Floats *weights) {
    Floats sizes[SIGN_RUN], least = splat(INFINITY);
    Ints is_odd = {0}, cheapest = {0}, is_negative[SIGN_RUN];
    for (int place = 0; place < SIGN_RUN; place++) {
        Floats price = weights[place] * magnitude_of(steps[place]);
        Ints cheaper = price < least;
        least = choose(cheaper, price, least), cheapest = (cheapest & ~cheaper) | (place & cheaper);
        is_odd ^= is_negative[place] = steps[place] < 0;
    }
    for (int place = 0; place < SIGN_RUN; place++) {
        if (panel->even_signs) is_negative[place] ^= is_odd & (cheapest == place);
        sizes[place] = choose(is_negative[place], -steps[place], steps[place]);
    }
    nearest_entry(panel, sizes, weights), nearest_entry(panel, sizes + 4, weights + 4);
    for (int place = 0; place < SIGN_RUN; place++)
        steps[place] = choose(is_negative[place], -sizes[place], sizes[place]);
}

/* As round_group. `places` says where each column belongs in its run, if they are out of order. */
static Outcome round_to_codebook(const Panel *panel, const Floats *wanted, const Floats *owed, const float *shares,
                                 const Floats *cost, Floats unit, const uint8_t *places) {
#define SHARE(column, earlier) (shares ? shares[(column)*panel->columns + (earlier)] : 0)
#define PLACE(column) ((places ? places[column] : (column)) % SIGN_RUN)
    Floats weights[BLOCK] = {0}, moved[BLOCK], peak = {0};
    for (size_t column = 0; column < BLOCK; column++) {
        Floats weight = cost[column];
        for (size_t later = column + 1; later % SIGN_RUN; later++)
            weight += cost[later] * (SHARE(later, column) * SHARE(later, column));
        weights[column / SIGN_RUN * SIGN_RUN + PLACE(column)] = weight;
        moved[column] = owed[column];
        for (size_t earlier = 0; earlier < column; earlier++) moved[column] -= moved[earlier] * SHARE(column, earlier);
        peak = maximum_of(peak, magnitude_of(wanted[column] + moved[column]));
    }
    Outcome best = {.scale = splat(NAN), .loss = splat(INFINITY)};
    for (const float *trial = panel->trials; trial < panel->trials + 2 * panel->trial_count; trial += 2) {
        Floats wish =
            clamp(peak * trial[0] * inverse_or_zero(unit), splat(panel->multiples[0]), splat(panel->multiples[1]));
        Floats scale = (2 * nearest((wish - 1) / 2) + 1) * unit, inverse = inverse_or_zero(scale);
        Floats levels[BLOCK], errors[BLOCK], loss = {0};
        for (size_t first = 0; first < BLOCK; first += SIGN_RUN) {
            Floats carried[SIGN_RUN], steps[SIGN_RUN] = {0};
            for (size_t column = first; column < first + SIGN_RUN; column++) {
                Floats sum = owed[column];
                for (size_t earlier = 0; earlier < first; earlier++) sum += errors[earlier] * SHARE(column, earlier);
                carried[column - first] = sum;
                for (size_t earlier = first; earlier < column; earlier++)
                    sum -= moved[earlier] * SHARE(column, earlier);
                moved[column] = sum;
                steps[PLACE(column)] = (wanted[column] + sum) * inverse;
            }
            nearest_run(panel, steps, weights + first);
            for (size_t column = first; column < first + SIGN_RUN; column++) {
                levels[column] = steps[PLACE(column)], errors[column] = wanted[column] - scale * levels[column];
                Floats term = carried[column - first] + errors[column];
                for (size_t earlier = first; earlier < column; earlier++)
                    term += errors[earlier] * SHARE(column, earlier);
                loss += cost[column] * (term * term);
            }
        }
        Ints better = loss < best.loss;
        best.loss = choose(better, loss, best.loss), best.scale = choose(better, scale, best.scale);
        for (size_t column = 0; column < BLOCK; column++)
            best.levels[column] = choose(better, levels[column], best.levels[column]);
    }
    return best;
#undef PLACE
#undef SHARE
}

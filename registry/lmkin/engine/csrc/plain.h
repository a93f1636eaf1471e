/* Primitives in plain C, and for any number of lanes. */

INLINE Words widen_bytes(const void *address) { return CONVERT(LOAD(Bytes, address), Words); }
INLINE Floats maximum_of(Floats a, Floats b) { return choose(a > b, a, b); }

INLINE void store_sixteen(int8_t *out, const Ints *values) {
    UNROLL for (int part = 0; part < 16 / LANES; part++)
        memcpy(out + part * LANES, &(Bytes[]){CONVERT(values[part], Bytes)}, LANES);
}

INLINE Words gather(const uint32_t *grid, const uint8_t *indices) {
    Words found;
    UNROLL for (int lane = 0; lane < LANES; lane++) found[lane] = grid[indices[4 * lane]];
    return found;
}

INLINE void gather_pairs(const uint32_t *grid, const uint8_t *indices, Words *first, Words *second) {
    uint32_t found[2][LANES];
    UNROLL for (int at = 0; at < 2 * LANES; at++) found[at % 2][at / 2] = grid[2 * indices[at / 2 * 4] + at % 2];
    *first = LOAD(Words, found[0]), *second = LOAD(Words, found[1]);
}

#ifndef HAS_OWN_LOADS
INLINE Words widen(const void *address) { return CONVERT(LOAD(Halves, address), Words); }

INLINE Floats load_float16(const void *address) {
    Words bits = widen(address), magnitude = bits & 0x7FFF;
    Floats value = choose(magnitude < 0x400, CONVERT((Ints)magnitude, Floats) * 0x1p-24f,
                          (Floats)((magnitude << 13) + 0x38000000));
    return (Floats)((Words)value | ((Words)(magnitude >= 0x7C00) & 0x7F800000) | (bits & 0x8000) << 16);
}

static Words look_up(const int8_t *table, int offset, Words indices) __attribute__((const, noinline));
static Words look_up(const int8_t *table, int offset, Words indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t index = 0; index < sizeof bytes; index++) bytes[index] = table[bytes[index] & 15] + offset;
    return LOAD(Words, bytes);
}
#endif

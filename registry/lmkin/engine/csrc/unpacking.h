/* For each format, 32 weights of LANES rows from their block. A format's words are numbered as they lie in GGML's. */

typedef struct {
    const uint8_t *block; /* in a tile */
    size_t header_bytes;
    const uint32_t *grid;
    size_t row, part; /* the first of the rows, and which 32 of the block's values */
} Stored;

/* Each lane of `groups[g]` holds its row's values 4g to 4g + 3, a byte each: a code if the format has levels, and else
   the integer plus `zero_point`. If it is `in_halves`, each 16 values have a minimum and a multiple of the scale. */
typedef struct {
    Words groups[8];
    Floats scale, minimums[2];
    Ints multiples[2];
#ifdef NEEDS_MAGNITUDES
    Words magnitudes[8];
#endif
} Unpacked;

#define EACH_GROUP UNROLL for (int group = 0; group < 8; group++)
#define EACH_HALF UNROLL for (int half = 0; half < 2; half++)

INLINE int zero_point(const Format *format) {
#ifdef NEEDS_MAGNITUDES
    if (format->narrows_inputs) return format->reach;
#endif
    return format->has_minimum || (format->reach == WIDE && !UNSIGNED_BYTES) ? 0 : format->reach;
}

INLINE const uint8_t *field_at(Stored at, int index) { return at.block + 2 * (index * TILE_ROWS + at.row); }
INLINE Floats float_at(Stored at, int index) { return load_float16(field_at(at, index)); }
INLINE const uint8_t *address_of(Stored at, size_t word) {
    return at.block + TILE_ROWS * at.header_bytes + 4 * (word * TILE_ROWS + at.row);
}
INLINE Words word_at(Stored at, size_t index) { return LOAD(Words, address_of(at, index)); }

/* Of each byte, `count` bits from bit `from` on, moved to bit `to`. */
INLINE Words byte_bits(Words word, int from, int count, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) & 0x01010101u * ((1 << count) - 1) << to;
}

/* A number of `count` bits, at bit `from` of the words from `first` on. */
INLINE Words number_at(Stored at, size_t first, size_t from, int count) {
    return word_at(at, first + from / 32) >> (int)(from % 32) & ((1 << count) - 1);
}

INLINE Floats as_floats(Words numbers) { return CONVERT((Ints)numbers, Floats); }

/* Four words with the first 16 values in their low nibbles. */
INLINE void take_nibbles(Stored at, size_t first, Unpacked *out) {
    EACH_GROUP out->groups[group] = byte_bits(word_at(at, first + group % 4), group / 4 * 4, 4, 0);
}

INLINE void unpack_Q4_0(Stored at, Unpacked *out) {
    out->scale = float_at(at, 0);
    take_nibbles(at, 0, out);
}

INLINE void unpack_Q4_1(Stored at, Unpacked *out) {
    out->minimums[0] = float_at(at, 1);
    unpack_Q4_0(at, out);
}

INLINE void unpack_Q5_0(Stored at, Unpacked *out) {
    out->scale = float_at(at, 0);
    take_nibbles(at, 1, out);
    EACH_GROUP out->groups[group] |= byte_bits(word_at(at, 0), group, 1, 4);
}

INLINE void unpack_Q5_1(Stored at, Unpacked *out) {
    out->minimums[0] = float_at(at, 1);
    unpack_Q5_0(at, out);
}

INLINE void unpack_Q8_0(Stored at, Unpacked *out) {
    out->scale = float_at(at, 0);
    EACH_GROUP out->groups[group] = word_at(at, group) ^ UNSIGNED_BYTES * 0x80808080u;
}

INLINE void unpack_IQ4_NL(Stored at, Unpacked *out) { unpack_Q4_0(at, out); }

/* The scale is 2^(byte - 128), of which the first two are subnormal. */
INLINE void unpack_MXFP4(Stored at, Unpacked *out) {
    Words power = widen_bytes(at.block + at.row);
    out->scale = maximum_of((Floats)((power - 1) << 23), (Floats)((power + 1) << 21));
    take_nibbles(at, 0, out);
}

INLINE void unpack_Q2_K(Stored at, Unpacked *out) {
    out->scale = float_at(at, 0);
    EACH_HALF {
        out->multiples[half] = (Ints)number_at(at, 0, 16 * at.part + 8 * half, 4);
        out->minimums[half] = -float_at(at, 1) * as_floats(number_at(at, 0, 16 * at.part + 8 * half + 4, 4));
    }
    EACH_GROUP out->groups[group] = byte_bits(word_at(at, 4 + at.part / 4 * 8 + group), at.part % 4 * 2, 2, 0);
}

/* Its integers come out times 8, which gives them Q6_K's zero point. */
INLINE void unpack_Q3_K(Stored at, Unpacked *out) {
    Words low = byte_bits(word_at(at, 24 + at.part / 2 % 2), at.part / 4 * 4, 4, 0);
    Words sixes = low | byte_bits(word_at(at, 26), at.part / 2 * 2, 2, 4);
    out->scale = float_at(at, 0) * 0.125f;
    EACH_HALF out->multiples[half] = (Ints)(sixes >> (int)(at.part % 2 * 16 + 8 * half) & 63) - 32;
    EACH_GROUP {
        Words two = byte_bits(word_at(at, 8 + at.part / 4 * 8 + group), at.part % 4 * 2, 2, 3);
        out->groups[group] = two | byte_bits(word_at(at, group), at.part, 1, 5);
    }
}

/* Six bits for each scale (0) or minimum (1). The last four keep their top two bits in the first four's bytes. */
INLINE Floats six_bits(Stored at, int kind) {
    Words own = word_at(at, kind);
    Words four = at.part < 4 ? own : byte_bits(word_at(at, 2), 4 * kind, 4, 0) | byte_bits(own, 6, 2, 4);
    return as_floats(four >> (int)(at.part % 4 * 8) & 63);
}

INLINE void take_k_nibbles(Stored at, size_t first, Unpacked *out) {
    out->scale = float_at(at, 0) * six_bits(at, 0);
    out->minimums[0] = -float_at(at, 1) * six_bits(at, 1);
    EACH_GROUP out->groups[group] = byte_bits(word_at(at, first + at.part / 2 * 8 + group), at.part % 2 * 4, 4, 0);
}

INLINE void unpack_Q4_K(Stored at, Unpacked *out) { take_k_nibbles(at, 3, out); }

INLINE void unpack_Q5_K(Stored at, Unpacked *out) {
    take_k_nibbles(at, 11, out);
    EACH_GROUP out->groups[group] |= byte_bits(word_at(at, 3 + group), at.part, 1, 4);
}

INLINE void unpack_Q6_K(Stored at, Unpacked *out) {
    Words four = word_at(at, 48 + at.part / 2);
    out->scale = float_at(at, 0);
    EACH_HALF out->multiples[half] = (Ints)(four << (int)(24 - at.part % 2 * 16 - 8 * half)) >> 24;
    EACH_GROUP {
        Words low = byte_bits(word_at(at, at.part / 4 * 16 + at.part % 2 * 8 + group), at.part % 4 / 2 * 4, 4, 0);
        out->groups[group] = low | byte_bits(word_at(at, 32 + at.part / 4 * 8 + group), at.part % 4 * 2, 2, 4);
    }
}

INLINE void unpack_IQ4_XS(Stored at, Unpacked *out) {
    Words high = widen(field_at(at, 1)) >> (int)(2 * at.part) & 3;
    out->scale = float_at(at, 0) * as_floats((number_at(at, 0, 4 * at.part, 4) | high << 4) - 32);
    take_nibbles(at, 1 + 4 * at.part, out);
}

/* The other formats look magnitudes up in a grid. Only an index's low byte goes into an address, which spares the wait
   for a vector's lanes: a word of the grid holds two entries, and the ninth bit shifts one of them into place. */

/* Each eighth sign, which goes into the top nibble, makes the number of minuses even. */
INLINE Words with_eighth_signs(Words word) {
    Words parities = word ^ word << 16;
    parities ^= parities << 8;
    return word ^ ((parities ^ parities << 4) & 0xF0000000);
}

INLINE Floats odd_scale(Stored at, float unit, Words number) {
    return float_at(at, 0) * unit * as_floats(number + number + 1);
}

/* An entry is one group, in the bytes' low or high nibbles. */
INLINE void take_fours(Stored at, bool has_ninths, Words ninths, Words signs, Unpacked *out) {
    EACH_GROUP {
        Words entry = gather(at.grid, address_of(at, 2 * at.part + group / 4) + group % 4);
        if (has_ninths) entry = entry >> (byte_bits(ninths, group, 1, 2) & 4) & 0x07070707;
        out->groups[group] = entry | byte_bits(signs, group % 2 * 4 + group / 2, 1, 3);
    }
}

INLINE void unpack_IQ3_S(Stored at, Unpacked *out) {
    out->scale = odd_scale(at, 1, number_at(at, 26, 4 * at.part, 4));
    take_fours(at, true, number_at(at, 16, 8 * at.part, 8), word_at(at, 18 + at.part), out);
}

INLINE void unpack_IQ3_XXS(Stored at, Unpacked *out) {
    Words signs = word_at(at, 16 + at.part);
    out->scale = odd_scale(at, 0.5f, signs >> 28);
    take_fours(at, false, (Words){0}, with_eighth_signs(signs), out);
}

/* An entry is two groups, in the low or high halves of the bytes' nibbles. A tenth bit chooses between two words. */
INLINE void take_eights(Stored at, size_t word, int high_bits, Words high, Words signs, Unpacked *out) {
    UNROLL for (int index = 0; index < 4; index++) {
        const uint8_t *low = address_of(at, word) + index;
        Words entry, other;
        if (high_bits < 2) entry = gather(at.grid, low);
        else gather_pairs(at.grid, low, &entry, &other);
        if (high_bits == 2) entry = (Words)choose((Ints)(high << (30 - 2 * index)) < 0, (Floats)other, (Floats)entry);
        if (high_bits) entry = entry >> (byte_bits(high, index * high_bits, 1, 1) & 2) & 0x33333333;
        entry |= signs << (3 - index) & 0x88888888;
        EACH_HALF out->groups[2 * index + half] = byte_bits(entry, 4 * half, 4, 0);
    }
}

INLINE void unpack_IQ2_XXS(Stored at, Unpacked *out) {
    Words signs = word_at(at, 2 * at.part + 1);
    out->scale = odd_scale(at, 0.125f, signs >> 28);
    take_eights(at, 2 * at.part, 0, (Words){0}, with_eighth_signs(signs), out);
}

INLINE void take_odd_multiples(Stored at, size_t first, Unpacked *out) {
    out->scale = float_at(at, 0) * 0.125f;
    EACH_HALF out->multiples[half] = (Ints)number_at(at, first, 8 * at.part + 4 * half, 4) * 2 + 1;
}

INLINE void unpack_IQ2_XS(Stored at, Unpacked *out) {
    Words signs = word_at(at, 2 * at.part + 1);
    take_odd_multiples(at, 16, out);
    take_eights(at, 2 * at.part, 1, signs >> 28, with_eighth_signs(signs), out);
}

INLINE void unpack_IQ2_S(Stored at, Unpacked *out) {
    take_odd_multiples(at, 18, out);
    take_eights(at, at.part, 2, number_at(at, 16, 8 * at.part, 8), word_at(at, 8 + at.part), out);
}

#define AS_CASE(name, ...)                                                                                             \
    case name:                                                                                                         \
        return unpack_##name(at, out);

INLINE void unpack(FormatId format, Stored at, Unpacked *out) {
    switch (format) {
        EACH_FORMAT(AS_CASE)
    default:
        __builtin_unreachable();
    }
}

/* A group as integers plus the zero point. */
INLINE Words integers_of(const Format *format, Words group) {
    return format->levels ? look_up(format->levels, zero_point(format), group) : group;
}

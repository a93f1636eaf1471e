/* What all the x86 instruction sets share. */

#define IN_REGISTER(vector) __asm__("" : "+v"(vector))

INLINE __m128i table_of(const int8_t *table, int offset) {
    return _mm_add_epi8(LOAD(__m128i, table), _mm_set1_epi8(offset));
}

INLINE __m256i entry_for(const uint32_t *grid, const uint8_t *field, int bytes) {
    return _mm256_set1_epi32(grid[bytes == 1 ? *field : LOAD(uint16_t, field)]);
}

/* Plain loads take half the time of the gather instruction on AMD, and on Intel since the patch for Downfall. */
INLINE __m256i gather_eight(const uint32_t *grid, const uint8_t *fields, int bytes) {
#define WITH(lane, found) _mm256_blend_epi32(found, entry_for(grid, fields + 4 * lane, bytes), 1 << lane)
    __m256i found = WITH(7, WITH(6, WITH(5, WITH(4, WITH(3, WITH(2, WITH(1, entry_for(grid, fields, bytes))))))));
#undef WITH
    return found;
}

INLINE void gather(const uint32_t *grid, Words indices, int bytes, Words *entries, int stride) {
    __asm__("" : "+m"(indices)); /* a load is cheaper than taking a field out of a register */
    UNROLL for (int field = 0; field < 4 / bytes; field++) {
        const uint8_t *fields = (const uint8_t *)&indices + field * bytes;
#if LANES == 16
        __m512i low = _mm512_castsi256_si512(gather_eight(grid, fields, bytes));
        entries[field * stride] = (Words)_mm512_inserti64x4(low, gather_eight(grid, fields + 32, bytes), 1);
#else
        entries[field * stride] = (Words)gather_eight(grid, fields, bytes);
#endif
    }
}

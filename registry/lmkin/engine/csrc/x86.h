/* What all the x86 instruction sets share. */

#define IN_REGISTER(vector) __asm__("" : "+v"(vector))

INLINE __m128i table_of(const int8_t *table, int offset) {
    return _mm_add_epi8(LOAD(__m128i, table), _mm_set1_epi8(offset));
}

/* Plain loads take a third of the gather instruction's time on AMD, and it is slow on Intel too since Downfall. */
INLINE __m256i gather_eight(const uint32_t *grid, const uint8_t *indices) {
#define ENTRY(lane) _mm256_set1_epi32(grid[indices[4 * lane]])
#define WITH(lane, found) _mm256_blend_epi32(found, ENTRY(lane), 1 << lane)
    return WITH(7, WITH(6, WITH(5, WITH(4, WITH(3, WITH(2, WITH(1, ENTRY(0))))))));
#undef WITH
#undef ENTRY
}

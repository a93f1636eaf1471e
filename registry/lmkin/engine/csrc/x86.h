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

/* The same where an index stands for two words. */
INLINE void gather_eight_pairs(const uint32_t *grid, const uint8_t *indices, __m256 *first, __m256 *second) {
#define ENTRY(lane) _mm256_set1_epi64x(LOAD(int64_t, grid + 2 * indices[4 * (lane)]))
#define TWO(lane) _mm256_blend_epi32(ENTRY(lane), ENTRY(lane + 1), 0xCC)
    __m256 a = (__m256)_mm256_blend_epi32(TWO(0), TWO(4), 0xF0), b = (__m256)_mm256_blend_epi32(TWO(2), TWO(6), 0xF0);
#undef TWO
#undef ENTRY
    *first = _mm256_shuffle_ps(a, b, 0x88), *second = _mm256_shuffle_ps(a, b, 0xDD);
}

INLINE void gather_pairs(const uint32_t *grid, const uint8_t *indices, Words *first, Words *second) {
    __m256 firsts[LANES / 8], seconds[LANES / 8];
    UNROLL for (int run = 0; run < LANES / 8; run++)
        gather_eight_pairs(grid, indices + 32 * run, firsts + run, seconds + run);
#if LANES == 16
    *first = (Words)_mm512_insertf32x8(_mm512_castps256_ps512(firsts[0]), firsts[1], 1);
    *second = (Words)_mm512_insertf32x8(_mm512_castps256_ps512(seconds[0]), seconds[1], 1);
#else
    *first = (Words)*firsts, *second = (Words)*seconds;
#endif
}

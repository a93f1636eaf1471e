/* The primitives that avx2.c and avx_vnni.c share. */
#define LANES 8
#define VECTORS_AT_ONCE 4
#define TOKENS_AT_ONCE 2
#define VECTORS_ALONE 1
#define QUERIES_AT_ONCE 4
#include "vectors.h"

#include "x86.h"

INLINE Floats load_float16(const void *address) { return _mm256_cvtph_ps(LOAD(__m128i, address)); }
INLINE Words widen(const void *address) { return (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, address)); }

/* One shuffle, since a widening and a shift would hold the multiplications up. */
#define HAS_LOAD_BFLOAT16
INLINE Floats load_bfloat16(const void *address) {
    __m256i places = (__m256i)((Words){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080);
    return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LOAD(__m128i, address)), places);
}

INLINE Words widen_bytes(const void *address) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(address)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints round_to_ints(Floats value) { return (Ints)_mm256_cvtps_epi32(value); }
INLINE Floats maximum_of(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum_of(Floats a, Floats b) { return _mm256_min_ps(a, b); }

INLINE void store_sixteen(int8_t *out, const Ints *values) {
    __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]), 0xD8);
    _mm_storeu_si128((void *)out, _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}

INLINE Words look_up(const int8_t *table, int offset, Words indices) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table_of(table, offset)), (__m256i)indices);
}

INLINE Words gather(const uint32_t *grid, const uint8_t *indices) { return (Words)gather_eight(grid, indices); }

INLINE __m256i four_inputs(const int8_t *inputs, int group) {
    return _mm256_set1_epi32(LOAD(int32_t, inputs + 4 * group));
}

INLINE Floats alternate_lanes(int odd, Floats a, Floats b) {
    __m256 by_halves = odd ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
    return (Floats)_mm256_permute4x64_pd((__m256d)by_halves, 0xD8);
}

INLINE Floats load_first(const float *address, size_t count) {
    return _mm256_maskload_ps(address, (__m256i)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count));
}

/* The primitives that avx2.c and avx_vnni.c share. */
#define LANES 8
#define VECTORS_AT_ONCE 1
#define QUERIES_AT_ONCE 4
#include "vectors.h"

#include "x86.h"

INLINE Floats load_float16(const void *address) { return _mm256_cvtph_ps(LOAD(__m128i, address)); }
INLINE Words widen(const void *address) { return (Words)_mm256_cvtepu16_epi32(LOAD(__m128i, address)); }
INLINE Words widen_bytes(const void *address) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(address)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Ints round_to_ints(Floats value) { return (Ints)_mm256_cvtps_epi32(value); }
INLINE Floats maximum_of(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum_of(Floats a, Floats b) { return _mm256_min_ps(a, b); }

INLINE void store_bytes(int8_t *out, Ints value) {
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
    _mm_storel_epi64((void *)out, _mm_packs_epi16(halves, halves));
}

INLINE Words look_up(const int8_t *table, int offset, Words indices) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table_of(table, offset)), (__m256i)indices);
}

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

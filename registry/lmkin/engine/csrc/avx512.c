/* AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4. */
#include "lowbit.h"
#if defined(__x86_64__)
#include <immintrin.h>

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512vnni,avx512bw,avx512dq,avx512vl,fma,f16c"))),                \
                             apply_to = function)
#else
#pragma GCC target("avx512vnni,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define LANES 16
#define VECTORS_AT_ONCE 2
#define TOKENS_AT_ONCE 2
#define VECTORS_ALONE 2
#define QUERIES_AT_ONCE 8
#define UNSIGNED_BYTES 1
#define SHORT_SUMS 0
#include "vectors.h"

#include "x86.h"

INLINE Floats load_float16(const void *address) { return _mm512_cvtph_ps(LOAD(__m256i, address)); }
INLINE Words widen(const void *address) { return (Words)_mm512_cvtepu16_epi32(LOAD(__m256i, address)); }
INLINE Words widen_bytes(const void *address) { return (Words)_mm512_cvtepu8_epi32(LOAD(__m128i, address)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Ints round_to_ints(Floats value) { return (Ints)_mm512_cvtps_epi32(value); }
INLINE void store_sixteen(int8_t *out, const Ints *values) {
    _mm_storeu_si128((void *)out, _mm512_cvtepi32_epi8((__m512i)*values));
}
INLINE Floats maximum_of(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum_of(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats load_first(const float *address, size_t count) {
    return _mm512_maskz_loadu_ps((1u << count) - 1, address);
}

INLINE Floats alternate_lanes(int odd, Floats a, Floats b) {
    Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)(even + odd), b);
}

INLINE Words look_up(const int8_t *table, int offset, Words indices) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table_of(table, offset)), (__m512i)indices);
}

INLINE Words gather(const uint32_t *grid, const uint8_t *indices) {
    return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(gather_eight(grid, indices)),
                                     gather_eight(grid, indices + 32), 1);
}

INLINE Ints whole_sum(Ints sum) { return sum; }

INLINE Ints add_group(Ints sum, Words weights, const int8_t *inputs, int group) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights,
                                     _mm512_set1_epi32(LOAD(int32_t, inputs + 4 * group)));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx512_kernels = {"avx512_vnni", is_supported, quantize, round_panel, linear, decode, PART_KINDS};
#else
const Kernels avx512_kernels = {0};
#endif

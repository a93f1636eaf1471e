/* AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen. */
#include "lowbit.h"
#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static bool is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           ecx & bit_F16C;
}

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define UNSIGNED_BYTES 0
#define SHORT_SUMS 1
/* Zen 3 gets a fifth more from memory that way, and Zen 5 gets less. */
#define READS_IN_STREAMS (__builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f"))
#include "avx2.h"

INLINE Ints whole_sum(Ints pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

/* The instruction that widens a sum can multiply it too. */
#define HAS_OWN_HALVES
INLINE Ints as_factor(Ints multiple) {
    return (Ints)_mm256_shuffle_epi8((__m256i)multiple,
                                     (__m256i)((Words){0, 1, 2, 3, 0, 1, 2, 3} * 0x04040404 + 0x01000100));
}

INLINE Floats add_halves(Ints first, Ints second, const Ints factors[2]) {
    __m256i earlier = _mm256_madd_epi16((__m256i)first, (__m256i)factors[0]);
    return _mm256_cvtepi32_ps(_mm256_add_epi32(earlier, _mm256_madd_epi16((__m256i)second, (__m256i)factors[1])));
}

INLINE Ints add_group(Ints pairs, Words weights, const int8_t *inputs, int group) {
    __m256i sum = _mm256_add_epi16((__m256i)pairs, _mm256_maddubs_epi16((__m256i)weights, four_inputs(inputs, group)));
    IN_REGISTER(sum); /* keeps the sum in order: as a tree, it runs out of registers */
    return (Ints)sum;
}

/* The instruction wants one side without signs, so for 8-bit weights the inputs take them over. */
#define NEEDS_MAGNITUDES
INLINE Words byte_magnitudes(Words weights) { return (Words)_mm256_abs_epi8((__m256i)weights); }

INLINE Ints signed_group(Words magnitudes, Words weights, const int8_t *inputs, int group) {
    return (Ints)_mm256_maddubs_epi16((__m256i)magnitudes,
                                      _mm256_sign_epi8(four_inputs(inputs, group), (__m256i)weights));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = {"avx2", is_supported, quantize, round_panel, linear, decode, PART_KINDS};
#else
const Kernels avx2_kernels = {0};
#endif

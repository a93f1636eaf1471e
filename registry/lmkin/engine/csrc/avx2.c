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

INLINE Ints widened(__m256i pairs, int factor) { return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(factor)); }

INLINE __m256i add_pairs(__m256i pairs, __m256i weights, __m256i four) {
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights, four));
    IN_REGISTER(pairs); /* keeps the sum in order: as a tree, it runs out of registers */
    return pairs;
}

INLINE Ints add_dot(Ints total, int32_t start, const Words *groups, int count, const int8_t *inputs) {
    __m256i pairs = _mm256_set1_epi32(start);
    UNROLL for (int group = 0; group < count; group++) pairs =
        add_pairs(pairs, (__m256i)groups[group], four_inputs(inputs, group));
    return total + widened(pairs, 1);
}

/* The inputs take the weights' signs. For many tokens they get their bits flipped, which keeps the multipliers free.
   That is one less than negating them, so the sum starts from the negative weights' magnitudes. */
INLINE Ints wide_dot(const Words *groups, const int8_t *inputs, bool alone) {
    __m256i sizes[8], negative[8], missing = _mm256_setzero_si256();
    UNROLL for (int group = 0; group < 8; group++) {
        sizes[group] = _mm256_abs_epi8((__m256i)groups[group]);
        negative[group] = _mm256_cmpgt_epi8(_mm256_setzero_si256(), (__m256i)groups[group]);
        if (!alone) missing = _mm256_sub_epi16(missing, _mm256_maddubs_epi16(sizes[group], negative[group]));
    }
    Ints total = alone ? (Ints){0} : widened(missing, 1);
    UNROLL for (int group = 0; group < 8; group++) {
        __m256i four = four_inputs(inputs, group);
        four = alone ? _mm256_sign_epi8(four, (__m256i)groups[group]) : _mm256_xor_si256(four, negative[group]);
        total += widened(_mm256_maddubs_epi16(sizes[group], four), 1);
        IN_REGISTER(total);
    }
    return total;
}

/* LEVELS[i] is 15 (i - 8) + (a rest below 20 - 8), and both parts are small enough for 16-bit sums. That is faster for
   one token. For more, the two parts would not stay in registers. */
#define HAS_SPLIT_DOT
INLINE Ints split_dot(int32_t start, const Words *groups, const int8_t *inputs) {
    static const int8_t RESTS[16] = {1, 9, 15, 18, 19, 18, 16, 13, 9, 6, 3, 1, 1, 2, 7, 16};
    __m256i indices = _mm256_set1_epi32(start), rests = indices;
    UNROLL for (int group = 0; group < 8; group++) {
        indices = add_pairs(indices, (__m256i)groups[group], four_inputs(inputs, group));
        rests = add_pairs(rests, (__m256i)look_up(RESTS, 0, groups[group]), four_inputs(inputs, group));
    }
    return widened(indices, 15) + widened(rests, 1);
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = {"avx2", is_supported, quantize, round_panel, linear, decode, PART_KINDS};
#else
const Kernels avx2_kernels = {0};
#endif

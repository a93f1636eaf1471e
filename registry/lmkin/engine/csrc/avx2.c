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
/* Zen 3 gets a fifth more from memory that way, and Zen 5 gets less. */
#define READS_IN_STREAMS (__builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f"))
#include "avx2.h"

INLINE Ints block_dot(int bits, Ints start, const Words *groups, const int8_t *inputs) {
    /* How many groups fit in a 16-bit sum: 8 * 2 * 15 * 127, 4 * 2 * 31 * 127 and 2 * 128 * 127 are below 2^15. */
    int run = bits == 4 ? 8 : bits == 5 ? 4 : 1;
    UNROLL for (int first = 0; first < 8; first += run) {
        __m256i pairs = _mm256_setzero_si256();
        UNROLL for (int group = first; group < first + run; group++) {
            __m256i weights = (__m256i)groups[group], four = _mm256_set1_epi32(LOAD(int32_t, inputs + 4 * group));
            pairs = _mm256_add_epi16(
                pairs, bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(four, weights))
                                 : _mm256_maddubs_epi16(weights, four));
            __asm__("" : "+x"(pairs)); /* keeps the sum in order: as a tree, it runs out of registers */
        }
        start += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        __asm__("" : "+x"(start));
    }
    return start;
}

/* 8-bit weights overflow 16-bit sums at once. LEVELS[i] + 128 is 15 i + a rest below 20, and both parts are small.
   That is faster for one token. For more, the two parts would not stay in registers. */
#define HAS_SPLIT_DOT
INLINE Ints split_dot(Ints start, const Words *groups, const int8_t *inputs) {
    static const int8_t RESTS[16] = {1, 9, 15, 18, 19, 18, 16, 13, 9, 6, 3, 1, 1, 2, 7, 16};
    __m256i table = _mm256_broadcastsi128_si256(LOAD(__m128i, RESTS)), indices = _mm256_setzero_si256();
    UNROLL for (int first = 0; first < 8; first += 4) {
        __m256i rests = _mm256_setzero_si256();
        UNROLL for (int group = first; group < first + 4; group++) {
            __m256i weights = (__m256i)groups[group], four = _mm256_set1_epi32(LOAD(int32_t, inputs + 4 * group));
            indices = _mm256_add_epi16(indices, _mm256_maddubs_epi16(weights, four));
            rests = _mm256_add_epi16(rests, _mm256_maddubs_epi16(_mm256_shuffle_epi8(table, weights), four));
            __asm__("" : "+x"(indices), "+x"(rests));
        }
        start += (Ints)_mm256_madd_epi16(rests, _mm256_set1_epi16(1));
    }
    return start + (Ints)_mm256_madd_epi16(indices, _mm256_set1_epi16(15));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx2_kernels = {"avx2", is_supported, quantize, linear, decode, PART_KINDS};
#else
const Kernels avx2_kernels = {0};
#endif

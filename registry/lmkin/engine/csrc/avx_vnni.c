/* AVX2 with the 256-bit VNNI instructions: Intel since Alder Lake. */
#include "lowbit.h"
#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 14 : __GNUC__ >= 11)
#include <cpuid.h>
#include <immintrin.h>

static bool is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return avx2_kernels.is_supported() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avxvnni,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avxvnni,avx2,fma,f16c")
#endif

#define UNSIGNED_BYTES 1
#include "avx2.h"

INLINE Ints block_dot(int bits, Ints start, const Words *groups, const int8_t *inputs) {
    __m256i sum = (__m256i)start;
    UNROLL for (int group = 0; group < 8; group++) {
        sum =
            _mm256_dpbusd_avx_epi32(sum, (__m256i)groups[group], _mm256_set1_epi32(LOAD(int32_t, inputs + 4 * group)));
    }
    return (Ints)sum;
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx_vnni_kernels = {"avx_vnni", is_supported, quantize, linear, decode, PART_KINDS};
#else
const Kernels avx_vnni_kernels = {0};
#endif

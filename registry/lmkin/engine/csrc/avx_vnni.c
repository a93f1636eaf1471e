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
#define SHORT_SUMS 0
#include "avx2.h"

INLINE Ints whole_sum(Ints sum) { return sum; }

INLINE Ints add_group(Ints sum, Words weights, const int8_t *inputs, int group) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, four_inputs(inputs, group));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels avx_vnni_kernels = {"avx_vnni", is_supported, quantize, round_panel, linear, decode, PART_KINDS};
#else
const Kernels avx_vnni_kernels = {0};
#endif

/* NEON with the dot-product instructions: Apple silicon, and most other 64-bit ARM cores since 2018. */
#include "lowbit.h"
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__)))

#if defined(__ARM_FEATURE_DOTPROD)
static bool is_supported(void) { return true; }
#else
#include <sys/auxv.h>
static bool is_supported(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif
#include <arm_neon.h>

#define LANES 4
#define VECTORS_AT_ONCE 2
#define TOKENS_AT_ONCE 2
#define VECTORS_ALONE 2
#define QUERIES_AT_ONCE 8
#define UNSIGNED_BYTES 0
#define SHORT_SUMS 0
#define HAS_OWN_LOADS
#define IN_REGISTER(vector)
#include "vectors.h"

#include "plain.h"

INLINE Floats load_float16(const void *address) { return (Floats)vcvt_f32_f16(LOAD(float16x4_t, address)); }
INLINE Words widen(const void *address) { return (Words)vmovl_u16(LOAD(uint16x4_t, address)); }
INLINE Ints round_to_ints(Floats value) { return (Ints)vcvtnq_s32_f32((float32x4_t)value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats minimum_of(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats alternate_lanes(int odd, Floats a, Floats b) {
    return (Floats)(odd ? vuzp2q_f32((float32x4_t)a, (float32x4_t)b) : vuzp1q_f32((float32x4_t)a, (float32x4_t)b));
}
INLINE Words look_up(const int8_t *table, int offset, Words indices) {
    return (Words)vqtbl1q_s8(vaddq_s8(LOAD(int8x16_t, table), vdupq_n_s8(offset)), (uint8x16_t)indices);
}

INLINE Floats load_first(const float *address, size_t count) {
    return (Floats){address[0], count > 1 ? address[1] : 0, count > 2 ? address[2] : 0, 0};
}

INLINE Ints whole_sum(Ints sum) { return sum; }

INLINE Ints add_group(Ints sum, Words weights, const int8_t *inputs, int group) {
    int8x16_t sixteen = vld1q_s8(inputs + group / 4 * 16);
#define WITH(lane) (Ints) vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, sixteen, lane)
    return group % 4 == 0 ? WITH(0) : group % 4 == 1 ? WITH(1) : group % 4 == 2 ? WITH(2) : WITH(3);
#undef WITH
}

#include "kernels.h"

const Kernels neon_kernels = {"neon_dotprod", is_supported, quantize, round_panel, linear, decode, PART_KINDS};
#else
const Kernels neon_kernels = {0};
#endif

/* Any little-endian CPU. The compiler maps these 128-bit vectors to what it has, such as SSE2 or NEON. */
#include "lowbit.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian CPU."
#endif

static bool is_supported(void) { return true; }

#define LANES 4
#define VECTORS_AT_ONCE 2
#define TOKENS_AT_ONCE 1
#define VECTORS_ALONE 2
#define QUERIES_AT_ONCE 4
#define UNSIGNED_BYTES 0
#define SHORT_SUMS 1
#define UNROLLS_PARTS 0 /* which would take most of the build's time */
#define IN_REGISTER(vector)
#include "vectors.h"

#include "plain.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats minimum_of(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats alternate_lanes(int odd, Floats a, Floats b) { return (Floats){a[odd], a[2 + odd], b[odd], b[2 + odd]}; }

/* The addition leaves the rounded number in the low bits. */
INLINE Ints round_to_ints(Floats value) { return (Ints)((Words)(value + 12582912.0f) - 0x4B400000); }

INLINE Floats load_first(const float *address, size_t count) {
    return (Floats){address[0], count > 1 ? address[1] : 0, count > 2 ? address[2] : 0, 0};
}

INLINE Shorts even_bytes(Words four) { return (Shorts)((UnsignedShorts)four << 8) >> 8; }
INLINE Shorts odd_bytes(Words four) { return (Shorts)four >> 8; }

INLINE Ints whole_sum(Ints pairs) { return ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16); }

INLINE Ints add_group(Ints pairs, Words weights, const int8_t *inputs, int group) {
    Words four = (Words){0} + LOAD(uint32_t, inputs + 4 * group);
    Shorts products = even_bytes(weights) * even_bytes(four) + odd_bytes(weights) * odd_bytes(four);
    return (Ints)((UnsignedShorts)pairs + (UnsignedShorts)products);
}

#include "kernels.h"

const Kernels portable_kernels = {"portable", is_supported, quantize, round_panel, linear, decode, PART_KINDS};

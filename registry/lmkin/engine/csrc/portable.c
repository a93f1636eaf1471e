/* Any little-endian CPU. The compiler maps these 128-bit vectors to what it has, such as SSE2 or NEON. */
#include "lowbit.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian CPU."
#endif

static bool is_supported(void) { return true; }

#define LANES 4
#define VECTORS_AT_ONCE 2
#define QUERIES_AT_ONCE 4
#define UNSIGNED_BYTES 0
#include "vectors.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Words widen(const void *address) { return CONVERT(LOAD(Halves, address), Words); }
INLINE Floats maximum_of(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats minimum_of(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE void store_bytes(int8_t *out, Ints value) { memcpy(out, &(Bytes[]){CONVERT(value, Bytes)}, LANES); }
INLINE Floats alternate_lanes(int odd, Floats a, Floats b) { return (Floats){a[odd], a[2 + odd], b[odd], b[2 + odd]}; }

/* The addition leaves the rounded number in the low bits. */
INLINE Ints round_to_ints(Floats value) { return (Ints)((Words)(value + 12582912.0f) - 0x4B400000); }

INLINE Floats load_float16(const void *address) {
    Words bits = widen(address), magnitude = bits & 0x7FFF;
    Floats value = choose(magnitude < 0x400, CONVERT((Ints)magnitude, Floats) * 0x1p-24f,
                          (Floats)((magnitude << 13) + 0x38000000));
    return (Floats)((Words)value | ((Words)(magnitude >= 0x7C00) & 0x7F800000) | (bits & 0x8000) << 16);
}

INLINE Floats load_first(const float *address, size_t count) {
    return (Floats){address[0], count > 1 ? address[1] : 0, count > 2 ? address[2] : 0, 0};
}

INLINE Words look_up_levels(Words indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t index = 0; index < sizeof bytes; index++) bytes[index] = LEVELS[bytes[index]];
    return LOAD(Words, bytes);
}

INLINE Shorts even_bytes(Words four) { return (Shorts)((UnsignedShorts)four << 8) >> 8; }
INLINE Shorts odd_bytes(Words four) { return (Shorts)four >> 8; }

INLINE Ints block_dot(int bits, Ints start, const Words *groups, const int8_t *inputs) {
    int run = bits == 4 ? 8 : bits == 5 ? 4 : 1; /* groups that fit in a 16-bit sum, as in avx2.c */
    UNROLL for (int first = 0; first < 8; first += run) {
        Shorts pairs = {0};
        UNROLL for (int group = first; group < first + run; group++) {
            Words four = (Words){0} + LOAD(uint32_t, inputs + 4 * group);
            pairs += even_bytes(groups[group]) * even_bytes(four) + odd_bytes(groups[group]) * odd_bytes(four);
        }
        start += ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
    }
    return start;
}

#include "kernels.h"

const Kernels portable_kernels = {"portable", is_supported, quantize, linear, decode, PART_KINDS};

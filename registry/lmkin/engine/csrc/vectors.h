/* Vectors of LANES 32-bit lanes, in the notation that GCC and Clang share. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

#define PER_BLOCK (BLOCK / LANES)
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_ALL _Pragma("GCC unroll 128")
#define ROLLED _Pragma("GCC unroll 1")
#define CONVERT __builtin_convertvector
#define LOAD(Type, address)                                                                                            \
    ({                                                                                                                 \
        Type loaded;                                                                                                   \
        memcpy(&loaded, address, sizeof loaded);                                                                       \
        loaded;                                                                                                        \
    })

INLINE Floats load(const void *address) { return LOAD(Floats, address); }
INLINE void store(float *address, Floats value) { memcpy(address, &value, sizeof value); }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask)); }

/* To the nearest whole number, ties to even, for magnitudes below 2^22. */
INLINE Floats nearest(Floats value) { return value + 12582912.0f - 12582912.0f; }

/* Combines all lanes by halving. */
#define REDUCE(Type, vector, combine)                                                                                  \
    ({                                                                                                                 \
        Type folded = vector;                                                                                          \
        UNROLL for (int half = LANES / 2; half > 0; half /= 2) {                                                       \
            Type turned;                                                                                               \
            UNROLL for (int lane = 0; lane < LANES; lane++) turned[lane] = folded[lane ^ half];                        \
            folded = combine(folded, turned);                                                                          \
        }                                                                                                              \
        folded[0];                                                                                                     \
    })
#define PLUS(a, b) ((a) + (b))

INLINE float sum_lanes(Floats value) { return REDUCE(Floats, value, PLUS); }

INLINE uint16_t to_float16(float value) {
    uint32_t bits = LOAD(uint32_t, &value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7FFFFFFF;
    if (magnitude >= 0x47800000) return sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (magnitude < 0x38800000) { /* subnormal: the addition rounds to a multiple of 2^-24 */
        float shifted = fabsf(value) + 0.5f;
        return sign | (LOAD(uint32_t, &shifted) - 0x3F000000);
    }
    return sign | (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = LOAD(uint32_t, &value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

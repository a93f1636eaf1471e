/* The block formats. Each has one entry here and one function in unpacking.h. */
#ifndef FORMATS_H
#define FORMATS_H

#include "common.h"

#define BLOCK 32 /* inputs that share a scale, and the weights that are unpacked together */
#define WIDE 128 /* the reach of weights that need a whole byte */

/* Bits that lie elsewhere in a tile than in GGML's block, so that one shift and mask puts them to use. */
typedef struct {
    size_t first_word, pairs; /* of words */
    int (*place)(int bit);    /* where a pair's bit goes */
} Moves;

/* A weight is scale * integer + minimum. */
typedef struct {
    const char *name;               /* GGML's */
    size_t values, bytes;           /* of a block */
    size_t header_at, header_bytes; /* its 16-bit or 8-bit fields. All the rest is 32-bit words */
    int reach;                      /* 8, 16, 32, 64 or WIDE: no integer's magnitude is larger */
    bool has_minimum;               /* otherwise the integers are signed */
    bool in_halves;                 /* each 16 weights have their own scale and minimum */
    bool narrows_inputs;            /* so that 16 bits hold longer sums. See inputs.h */
    const int8_t *levels;           /* what 4-bit codes stand for, or NULL */
    size_t grid_size;               /* words in the table that it looks its codes up in */
    int bits;                       /* for those that quantize.h can write */
    Moves moves;
} Format;

static const int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t IQ2_LEVELS[16] = {8, 25, 43, [8] = -8, -25, -43};
static const int8_t IQ3_XXS_LEVELS[16] = {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
static const int8_t IQ3_S_LEVELS[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

/* The fifth bit of value 4g + b goes to bit 8b + g. */
static inline int fifth_bits(int bit) { return bit < 32 ? bit % 4 * 8 + bit / 4 : bit; }
/* The sign of value 8k + v goes to bit k of the nibble that holds the value's code. */
static inline int eight_signs(int bit) { return (bit & 32) + bit % 4 * 8 + (bit & 4) + bit % 32 / 8; }
/* The same for four times seven signs, under a scale that stays in the top nibble. */
static inline int seven_signs(int bit) { return bit % 32 < 28 ? eight_signs(bit + bit % 32 / 7) : bit; }
static inline int indices_then_signs(int bit) { return bit < 32 ? bit : seven_signs(bit); }
/* From four times a 9-bit index and seven signs, to the same with the ninth bits in the top nibble. */
static inline int indices_beside_signs(int bit) {
    int entry = bit / 16, within = bit % 16;
    return within < 8 ? 8 * entry + within : within == 8 ? 60 + entry : eight_signs(32 + 8 * entry + within - 9);
}

/* clang-format off */
#define EACH_FORMAT(X)                                                                                                 \
    X(Q4_0,     32,  18,   0, 2,    8, .bits = 4)                                                                      \
    X(Q4_1,     32,  20,   0, 4,   16, .bits = 4, .has_minimum = true)                                                 \
    X(Q5_0,     32,  22,   0, 2,   16, .bits = 5, .moves = {0, 1, fifth_bits})                                         \
    X(Q5_1,     32,  24,   0, 4,   32, .bits = 5, .has_minimum = true, .moves = {0, 1, fifth_bits})                    \
    X(Q8_0,     32,  34,   0, 2, WIDE, .bits = 8)                                                                      \
    X(IQ4_NL,   32,  18,   0, 2, WIDE, .bits = 4, .levels = LEVELS, .narrows_inputs = true)                            \
    X(MXFP4,    32,  17,   0, 1,   16, .levels = FP4_LEVELS)                                                           \
    X(Q2_K,    256,  84,  80, 4,    8, .has_minimum = true, .in_halves = true)                                         \
    X(Q3_K,    256, 110, 108, 2,   32, .in_halves = true)                                                              \
    X(Q4_K,    256, 144,   0, 4,   16, .has_minimum = true)                                                            \
    X(Q5_K,    256, 176,   0, 4,   32, .has_minimum = true)                                                            \
    X(Q6_K,    256, 210, 208, 2,   32, .in_halves = true)                                                              \
    X(IQ4_XS,  256, 136,   0, 4, WIDE, .levels = LEVELS, .narrows_inputs = true)                                       \
    X(IQ3_S,   256, 110,   0, 2,   16, .levels = IQ3_S_LEVELS, .grid_size = 256, .moves = {18, 4, eight_signs})        \
    X(IQ3_XXS, 256,  98,   0, 2,   32, .levels = IQ3_XXS_LEVELS, .grid_size = 256, .moves = {16, 4, seven_signs})      \
    X(IQ2_XXS, 256,  66,   0, 2,   64, .levels = IQ2_LEVELS, .grid_size = 256, .narrows_inputs = true,                 \
      .moves = {0, 8, indices_then_signs})                                                                             \
    X(IQ2_XS,  256,  74,   0, 2,   64, .in_halves = true, .levels = IQ2_LEVELS, .grid_size = 256,                      \
      .narrows_inputs = true, .moves = {0, 8, indices_beside_signs})                                                   \
    X(IQ2_S,   256,  82,   0, 2,   64, .in_halves = true, .levels = IQ2_LEVELS, .grid_size = 512,                      \
      .narrows_inputs = true, .moves = {8, 4, eight_signs})
/* clang-format on */

#define AS_ID(name, ...) name,
#define AS_ENTRY(name, ...) {#name, __VA_ARGS__},
typedef enum { EACH_FORMAT(AS_ID) FORMAT_COUNT } FormatId;
static const Format FORMATS[] = {EACH_FORMAT(AS_ENTRY)};

#endif

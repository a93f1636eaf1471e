/* How a matrix lies in memory. */
#ifndef MATRIX_H
#define MATRIX_H

#include "common.h"

#define BLOCK 32     /* values that share a scale */
#define TILE_ROWS 32 /* rows that lie interleaved */

/* A weight is scale * (integer - zero point), scale * integer + minimum or, if uneven, scale * LEVELS[integer]. */
typedef struct {
    int bits;
    bool has_minimum, uneven;
} Format;

static const int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

/* Calls an inline function with the format as a constant, so that the compiler makes a version for each. */
#define SPECIALISED(format, function, ...)                                                                             \
    do {                                                                                                               \
        if ((format).bits == 8) function((Format){8, false}, __VA_ARGS__);                                             \
        else if ((format).uneven) function((Format){4, false, true}, __VA_ARGS__);                                     \
        else if ((format).bits == 5 && (format).has_minimum) function((Format){5, true}, __VA_ARGS__);                 \
        else if ((format).bits == 5) function((Format){5, false}, __VA_ARGS__);                                        \
        else if ((format).has_minimum) function((Format){4, true}, __VA_ARGS__);                                       \
        else function((Format){4, false}, __VA_ARGS__);                                                                \
    } while (0)

INLINE size_t blocks_in(size_t values) { return runs_in(values, BLOCK); }
INLINE size_t tiles_in(size_t rows) { return runs_in(rows, TILE_ROWS); }
INLINE size_t header_bytes(Format format) { return format.has_minimum ? 4 : 2; }
INLINE size_t block_bytes(Format format) { return header_bytes(format) + BLOCK * format.bits / 8; }

/* Plain rows of floats, or blocks in tiles. A tile is 32 rows; for each block of columns it holds the rows' GGML blocks
   field by field (32 scales, 32 minimums, then each 32-bit word 32 times), so that one vector lane is one output. */
typedef struct {
    const uint8_t *data;
    const float *bias; /* or NULL */
    size_t rows, columns;
    bool in_floats;
    FloatType type;
    Format format;
} Matrix;

INLINE size_t tile_bytes(const Matrix *matrix) {
    return blocks_in(matrix->columns) * TILE_ROWS * block_bytes(matrix->format);
}

/* Rearranges rows of GGML blocks into tiles, or back. */
void retile(Format format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t row_blocks, bool to_tiles, int threads);

/* The chosen rows of a matrix in tiles as floats, [count][columns]. */
void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads);

#endif

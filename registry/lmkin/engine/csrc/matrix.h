/* How a matrix lies in memory. */
#ifndef MATRIX_H
#define MATRIX_H

#include "formats.h"

#define TILE_ROWS 32 /* rows that lie interleaved */

INLINE size_t blocks_in(size_t values) { return runs_in(values, BLOCK); }
INLINE size_t tiles_in(size_t rows) { return runs_in(rows, TILE_ROWS); }

/* Plain rows of floats, or blocks in tiles. A tile is 32 rows; for each block of columns it holds the rows' GGML blocks
   field by field (each field of the header 32 times, then each word 32 times), so that one vector lane is one output.
 */
typedef struct {
    const uint8_t *data;
    const float *bias; /* or NULL */
    size_t rows, columns;
    bool in_floats;
    FloatType type;
    FormatId format;
    const uint32_t *grid;  /* for a format that has one */
    const uint32_t *order; /* the input that each column of blocks stands for, or NULL if they are in order */
} Matrix;

INLINE bool narrows_inputs(const Matrix *matrix) {
    return !matrix->in_floats && FORMATS[matrix->format].narrows_inputs;
}
INLINE bool rounds_its_own(const Matrix *matrix) { return matrix->order || narrows_inputs(matrix); }
INLINE bool reads_floats(const Matrix *matrix) { return matrix->in_floats || rounds_its_own(matrix); }

INLINE size_t row_bytes(FormatId format, size_t columns) {
    return runs_in(columns, FORMATS[format].values) * FORMATS[format].bytes;
}

INLINE size_t tile_bytes(const Matrix *matrix) { return TILE_ROWS * row_bytes(matrix->format, matrix->columns); }

/* Rearranges rows of GGML blocks into tiles, or back. */
void retile(FormatId format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t columns, bool to_tiles, int threads);

/* The chosen rows of a matrix in tiles as floats, [count][columns]. */
void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads);

#endif

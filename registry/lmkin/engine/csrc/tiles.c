/* Between GGML's rows of blocks, which files hold, and tiles, which the kernels read. */
#include <string.h>

#include "matrix.h"

/* GGML keeps value j's fifth bit at bit j. Tiles keep that of value 4g + b at bit 8b + g, where one shift and mask
   puts it beside the value's low bits. Either way this permutes the five bits of a bit's index. */
INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t difference = (word ^ word >> distance) & mask;
    return word ^ difference ^ difference << distance;
}

INLINE uint32_t move_fifth_bits(uint32_t word, bool to_tiles) {
    static const uint32_t masks[] = {0x00AA00AA, 0x0000CCCC, 0x0C0C0C0C, 0x22222222};
    static const int distances[] = {7, 14, 2, 1};
    for (int step = 0; step < 4; step++) {
        int swap = to_tiles ? step : 3 - step;
        word = swap_bits(word, masks[swap], distances[swap]);
    }
    return word;
}

INLINE void move_block(Format format, uint8_t *block, uint8_t *tile_block, size_t row, bool to_tiles) {
    size_t header = header_bytes(format);
    for (size_t offset = 0; offset < header; offset += 2) {
        uint8_t *field = tile_block + offset * TILE_ROWS + row * 2;
        memcpy(to_tiles ? field : block + offset, to_tiles ? block + offset : field, 2);
    }
    for (size_t offset = header; offset < block_bytes(format); offset += 4) {
        uint8_t *field = tile_block + offset * TILE_ROWS + row * 4;
        uint32_t word;
        memcpy(&word, to_tiles ? block + offset : field, 4);
        if (format.bits == 5 && offset == header) word = move_fifth_bits(word, to_tiles);
        memcpy(to_tiles ? field : block + offset, &word, 4);
    }
}

INLINE void move_tile(Format format, uint8_t *blocks, uint8_t *tile, size_t rows, size_t row_blocks, bool to_tiles) {
    size_t size = block_bytes(format);
    for (size_t column = 0; column < row_blocks; column++)
        for (size_t row = 0; row < rows; row++) {
            uint8_t *block = blocks + (row * row_blocks + column) * size;
            if (to_tiles) move_block(format, block, tile + column * TILE_ROWS * size, row, true);
            else move_block(format, block, tile + column * TILE_ROWS * size, row, false);
        }
}

typedef struct {
    Format format;
    uint8_t *blocks, *tiles;
    size_t rows, row_blocks;
    bool to_tiles;
} RetileJob;

static void run_retile(Worker *worker, const void *argument) {
    RetileJob job = *(const RetileJob *)argument;
    size_t tile_size = job.row_blocks * TILE_ROWS * block_bytes(job.format);
    PARALLEL_FOR (worker, index, tiles_in(job.rows)) {
        size_t start = index * tile_size, rows = smaller(TILE_ROWS, job.rows - index * TILE_ROWS);
        if (job.to_tiles && rows < TILE_ROWS) memset(job.tiles + start, 0, tile_size);
        SPECIALISED(job.format, move_tile, job.blocks + start, job.tiles + start, rows, job.row_blocks, job.to_tiles);
    }
}

void retile(Format format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t row_blocks, bool to_tiles,
            int threads) {
    run_team(threads, run_retile, &(RetileJob){format, blocks, tiles, rows, row_blocks, to_tiles});
}

INLINE float from_float16(const uint8_t *bytes) {
    uint32_t magnitude = (bytes[0] | bytes[1] << 8) & 0x7FFF, bits = (magnitude << 13) + 0x38000000;
    if (magnitude >= 0x7C00) bits |= 0x7F800000;
    float value;
    memcpy(&value, &bits, sizeof value);
    if (magnitude < 0x400) value = magnitude * 0x1p-24f;
    return bytes[1] & 0x80 ? -value : value;
}

INLINE void expand_block(Format format, const uint8_t *block, float *restrict out) {
    const uint8_t *body = block + header_bytes(format), *nibbles = body + (format.bits == 5 ? 4 : 0);
    float scale = from_float16(block), minimum = format.has_minimum ? from_float16(block + 2) : 0;
    if (format.bits == 8) {
        for (int index = 0; index < BLOCK; index++) out[index] = scale * (int8_t)body[index];
        return;
    }
    int integers[BLOCK], zero_point = format.has_minimum ? 0 : 1 << (format.bits - 1);
    for (int index = 0; index < BLOCK / 2; index++) {
        integers[index] = nibbles[index] & 15;
        integers[index + BLOCK / 2] = nibbles[index] >> 4;
    }
    for (int index = 0; format.bits == 5 && index < BLOCK; index++)
        integers[index] |= (body[index / 8] >> index % 8 & 1) << 4;
    for (int index = 0; format.uneven && index < BLOCK; index++) integers[index] = LEVELS[integers[index]] + zero_point;
    for (int index = 0; index < BLOCK; index++) out[index] = scale * (integers[index] - zero_point) + minimum;
}

typedef struct {
    const Matrix *matrix;
    const int64_t *rows;
    size_t count;
    float *out;
} ExpandJob;

static void run_expand(Worker *worker, const void *argument) {
    const ExpandJob *job = argument;
    const Matrix *matrix = job->matrix;
    PARALLEL_FOR (worker, index, job->count) {
        size_t row = job->rows[index];
        uint8_t block[2 + BLOCK], *tile = (uint8_t *)matrix->data + row / TILE_ROWS * tile_bytes(matrix);
        float values[BLOCK];
        for (size_t column = 0; column < matrix->columns; column += BLOCK) {
            uint8_t *tile_block = tile + column / BLOCK * TILE_ROWS * block_bytes(matrix->format);
            move_block(matrix->format, block, tile_block, row % TILE_ROWS, false);
            expand_block(matrix->format, block, values);
            memcpy(job->out + index * matrix->columns + column, values,
                   smaller(BLOCK, matrix->columns - column) * sizeof(float));
        }
    }
}

void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads) {
    run_team(count > TILE_ROWS ? threads : 1, run_expand, &(ExpandJob){matrix, rows, count, out});
}

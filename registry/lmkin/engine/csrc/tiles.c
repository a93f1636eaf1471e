/* Between GGML's rows of blocks, which files hold, and tiles, which the kernels read. */
#include "matrix.h"

/* With vectors of one lane, the formats' own functions unpack a single row. */
#define LANES 1
#define UNSIGNED_BYTES 0
#include "vectors.h"

#include "plain.h"

#include "unpacking.h"

#define LARGEST_BLOCK 256 /* bytes */

typedef struct {
    const Format *format;
    uint8_t *blocks, *tiles;
    size_t rows, row_bytes;
    bool to_tiles;
    uint64_t moved[8][256]; /* where the bits of each byte of a pair of words go */
} RetileJob;

static void plan_moves(RetileJob *job) {
    for (int bit = 0; bit < 64; bit++) {
        int place = job->format->moves.place(bit), from = job->to_tiles ? bit : place, to = job->to_tiles ? place : bit;
        for (uint64_t byte = 0; byte < 256; byte++) job->moved[from / 8][byte] |= (byte >> from % 8 & 1) << to;
    }
}

static void move_bits(const RetileJob *job, uint8_t *tile_block) {
    const Moves *moves = &job->format->moves;
    uint8_t *words = tile_block + TILE_ROWS * (job->format->header_bytes + 4 * moves->first_word);
    for (size_t pair = 0; pair < moves->pairs; pair++, words += 8 * TILE_ROWS)
        for (uint8_t *low = words, *high = low + 4 * TILE_ROWS; low < words + 4 * TILE_ROWS; low += 4, high += 4) {
            uint64_t both = 0;
            UNROLL for (int byte = 0; byte < 4; byte++) both |=
                job->moved[byte][low[byte]] | job->moved[4 + byte][high[byte]];
            memcpy(low, &both, 4), memcpy(high, &(uint32_t){both >> 32}, 4);
        }
}

/* One field of each row. */
INLINE void move_field(uint8_t *in_rows, size_t row_bytes, uint8_t *in_tile, size_t size, size_t rows, bool to_tiles) {
    UNROLL for (size_t row = 0; row < rows; row++, in_rows += row_bytes, in_tile += size) {
        memcpy(to_tiles ? in_tile : in_rows, to_tiles ? in_rows : in_tile, size);
    }
}

INLINE void move_fields(const RetileJob *job, uint8_t *block, uint8_t *tile_block, size_t rows, bool to_tiles) {
    size_t header = job->format->header_bytes, header_at = job->format->header_at, stride = job->row_bytes;
    if (header == 1) move_field(block + header_at, stride, tile_block, 1, rows, to_tiles);
    for (size_t at = 0; at + 2 <= header; at += 2)
        move_field(block + header_at + at, stride, tile_block + at * TILE_ROWS, 2, rows, to_tiles);
    for (size_t at = header, end = job->format->bytes; at < end; at += 4)
        move_field(block + at - (header_at ? header : 0), stride, tile_block + at * TILE_ROWS, 4, rows, to_tiles);
}

static void run_retile(Worker *worker, const void *argument) {
    const RetileJob *job = argument;
    size_t size = job->format->bytes, tile_size = TILE_ROWS * job->row_bytes;
    PARALLEL_FOR (worker, index, tiles_in(job->rows)) {
        size_t start = index * tile_size, rows = smaller(TILE_ROWS, job->rows - index * TILE_ROWS);
        if (job->to_tiles && rows < TILE_ROWS) memset(job->tiles + start, 0, tile_size);
        for (size_t at = 0; at < job->row_bytes; at += size) {
            uint8_t *block = job->blocks + start + at, *tile_block = job->tiles + start + at * TILE_ROWS;
            if (job->to_tiles) {
                if (rows == TILE_ROWS) move_fields(job, block, tile_block, TILE_ROWS, true);
                else move_fields(job, block, tile_block, rows, true);
                move_bits(job, tile_block);
            } else {
                uint8_t copy[TILE_ROWS * LARGEST_BLOCK];
                move_bits(job, memcpy(copy, tile_block, TILE_ROWS * size));
                move_fields(job, block, copy, rows, false);
            }
        }
    }
}

void retile(FormatId format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t columns, bool to_tiles, int threads) {
    RetileJob job = {&FORMATS[format], blocks, tiles, rows, row_bytes(format, columns), to_tiles};
    if (job.format->moves.pairs) plan_moves(&job);
    run_team(threads, run_retile, &job);
}

static void expand_part(FormatId id, Stored at, float *restrict out) {
    const Format *format = &FORMATS[id];
    Unpacked weights = {0};
    int8_t integers[BLOCK];
    unpack(id, at, &weights);
    memcpy(integers, weights.groups, BLOCK);
    int zero = format->levels ? 0 : zero_point(format);
    for (int index = 0; format->levels && index < BLOCK; index++)
        integers[index] = format->levels[integers[index] & 15];
    EACH_HALF {
        float scale = weights.scale[0] * (format->in_halves ? weights.multiples[half][0] : 1),
              minimum = weights.minimums[half && format->in_halves][0];
        ROLLED for (int index = 16 * half; index < 16 * half + 16; index++) out[index] =
            scale * (integers[index] - zero) + minimum;
    }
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
    const Format *format = &FORMATS[matrix->format];
    PARALLEL_FOR (worker, index, job->count) {
        size_t row = job->rows[index];
        Stored at = {matrix->data + row / TILE_ROWS * tile_bytes(matrix), format->header_bytes, matrix->grid,
                     row % TILE_ROWS};
        float values[BLOCK], *out = job->out + index * matrix->columns;
        for (size_t column = 0; column < matrix->columns; column += BLOCK) {
            size_t count = smaller(BLOCK, matrix->columns - column);
            bool in_place = count == BLOCK && !matrix->order;
            expand_part(matrix->format, at, in_place ? out + column : values);
            for (size_t next = 0; !in_place && next < count; next++)
                out[matrix->order ? matrix->order[column + next] : column + next] = values[next];
            if (++at.part * BLOCK == format->values) at.part = 0, at.block += TILE_ROWS * format->bytes;
        }
    }
}

void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads) {
    run_team(count > TILE_ROWS ? threads : 1, run_expand, &(ExpandJob){matrix, rows, count, out});
}

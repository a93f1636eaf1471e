/* What the Python bindings and the kernels share. docs/fast-path.md explains the design. */
#ifndef LOWBIT_H
#define LOWBIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#define BLOCK 32       /* values that share a scale; also the rows of a tile and the positions of a cache page */
#define TOKEN_CHUNK 64 /* tokens multiplied per pass over a tile: their sums stay in L1 */
#define MAX_QUERIES 8  /* queries that attention handles per pass over a head's cache */
#define MAX_THREADS 256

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

INLINE size_t blocks_in(size_t values) { return (values + BLOCK - 1) / BLOCK; }
INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t header_bytes(Format format) { return format.has_minimum ? 4 : 2; }
INLINE size_t block_bytes(Format format) { return header_bytes(format) + BLOCK * format.bits / 8; }

/* Weights in tiles. A tile is 32 rows; for each block of columns it holds the rows' GGML blocks field by field
   (32 scales, 32 minimums, then each 32-bit word 32 times), so that one vector lane is one output. */
typedef struct {
    const uint8_t *tiles;
    const float *bias; /* or NULL */
    size_t rows, columns;
    Format format;
} Matrix;

INLINE size_t tile_bytes(const Matrix *matrix) {
    return blocks_in(matrix->columns) * BLOCK * block_bytes(matrix->format);
}

/* One block of one token's input, rounded to 8 bits. */
typedef struct {
    int8_t values[BLOCK];
    float scale;
    union {
        int32_t zero_term; /* -zero point * sum of values: what the integer sum starts from */
        float sum;         /* scale * sum of values: what a minimum is multiplied by */
    };
} InputBlock;

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } CacheType;

typedef struct {
    const float *attention_norm, *mlp_norm;
    Matrix qkv[3], attention_out, gate, up, down;
    size_t qkv_count; /* 1 if fused */
    size_t up_row;    /* where up's rows begin: after the gate's, if the two are one matrix */
} Layer;

typedef struct {
    size_t hidden, heads, kv_heads, head_dim, mlp, rotary_dims, layer_count;
    bool interleaved;
    float norm_eps;
    const float *slopes; /* ALiBi, or NULL */
    const float *final_norm;
    Matrix head;
    Layer *layers;
} Decoder;

/* For each sequence and key/value head, keys are [capacity / 32][head_dim][32] and values
   [ceil(head_dim / 32)][capacity][32]. */
typedef struct {
    void *keys, *values;
} LayerCache;

/* `length` new tokens for each of `batch` sequences that hold `past` tokens already. */
typedef struct {
    size_t batch, length, past, capacity;
    size_t kept; /* logits are wanted for this many of each sequence's last tokens */
    CacheType cache_type;
    const LayerCache *caches;
    float *hidden;             /* [batch][length][hidden]: the embeddings, overwritten */
    const float *angles;       /* [batch][length][rotary_dims / 2], or NULL */
    const float *query_scales; /* [batch][length], or NULL */
    const float *key_ranks;    /* [batch][past + length]: real tokens count from 1, padding is 0. NULL if none is */
    float *logits;             /* [batch][kept][head.rows] */
} Step;

/* One instruction set's kernels. Those that return a bool return false when out of memory. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*quantize)(Format format, const float *values, size_t blocks, uint8_t *out, int threads);
    bool (*linear)(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads);
    bool (*decode)(const Decoder *decoder, const Step *step, int threads);
} Kernels;

#if defined(__x86_64__)
extern const Kernels avx512_kernels, avx2_kernels;
#endif
extern const Kernels portable_kernels;

/* Rearranges rows of GGML blocks into tiles, or back. */
void retile(Format format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t row_blocks, bool to_tiles, int threads);

/* The chosen rows as floats, [count][columns]. */
void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads);

#endif

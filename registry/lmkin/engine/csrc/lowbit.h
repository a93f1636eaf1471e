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
#define MAX_PARTS 3    /* matrices that read one input */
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

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } FloatType;
typedef enum { SILU, GELU_TANH, GELU } Activation;

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t larger(size_t a, size_t b) { return a > b ? a : b; }
INLINE size_t runs_in(size_t count, size_t run) { return (count + run - 1) / run; }
INLINE size_t blocks_in(size_t values) { return runs_in(values, BLOCK); }
INLINE size_t header_bytes(Format format) { return format.has_minimum ? 4 : 2; }
INLINE size_t block_bytes(Format format) { return header_bytes(format) + BLOCK * format.bits / 8; }
INLINE size_t float_bytes(FloatType type) { return type == FLOAT32 ? 4 : 2; }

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
    return blocks_in(matrix->columns) * BLOCK * block_bytes(matrix->format);
}

/* Matrices that read one input, and whose outputs lie side by side. */
typedef struct {
    Matrix parts[MAX_PARTS];
    size_t count, rows;
    size_t place; /* in an adapter's updates. Nothing is ever at place 0 */
} Projection;

/* LoRA: a matrix's output gains scale * b(a(input)). Both are in floats, and have no rows where there is no update. */
typedef struct {
    Matrix a, b;
    float scale;
} Update;

typedef struct {
    size_t rank; /* the largest */
    Update (*updates)[MAX_PARTS];
} Adapter;

typedef struct {
    const float *weight, *bias; /* Without a bias it is an RMS norm, and without a weight it is absent. */
} Norm;

typedef struct {
    Projection gate_up, down;
} Mlp;

typedef struct {
    Norm attention_norm, q_norm, k_norm, attention_post_norm, mlp_norm, mlp_post_norm;
    Projection qkv, out, router;
    Mlp *mlps;     /* one, or one for each expert */
    size_t window; /* 0 if a query sees all earlier keys */
    size_t rotary; /* which of the decoder's two */
} Layer;

typedef struct {
    size_t dims;
    int interleaved;
    float amplitude;
} Rotary;

typedef struct {
    size_t hidden, heads, kv_heads, head_dim, mlp, layer_count;
    size_t experts, chosen; /* 0 without experts */
    int grouped_qkv, gated, renormalized;
    size_t activation;
    float norm_eps, attention_scale, attention_softcap, residual_scale, logit_softcap;
    Rotary rotaries[2];
    const float *slopes; /* ALiBi, or NULL */
    Norm final_norm;
    Projection head;
    Layer *layers;
} Decoder;

/* For each key/value head, keys are [capacity / 32][head_dim][32] and values [ceil(head_dim / 32)][capacity][32]. */
typedef struct {
    uint8_t *keys, *values;
} LayerCache;

/* A sequence that holds `past` tokens and gets `length` more. Logits are wanted for the last `wanted`. */
typedef struct {
    size_t past, length, wanted, capacity;
    FloatType cache_type;
    LayerCache *caches;
    const float *key_ranks; /* [past + length]: real tokens count from 1, padding is 0. NULL if none is */
    const Adapter *adapter; /* or NULL */
} Sequence;

/* The arrays hold all the sequences' new tokens, one sequence after another. */
typedef struct {
    Sequence *sequences;
    size_t sequence_count, tokens, wanted;
    float *hidden;             /* [tokens][hidden]: the embeddings, overwritten */
    const float *angles[2];    /* [tokens][dims / 2] for each rotary */
    const float *query_scales; /* [tokens], or NULL */
    float *head_inputs;        /* [wanted][hidden], or NULL */
    float *logits;             /* [wanted][head.rows] */
} Step;

/* One instruction set's kernels. Those that return a bool return false when out of memory. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*quantize)(Format format, const float *values, size_t blocks, uint8_t *out, int threads);
    bool (*linear)(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads);
    bool (*decode)(const Decoder *decoder, const Step *step, int threads);
} Kernels;

/* Fastest first. One that this compiler or this kind of CPU cannot have is all zeros. */
extern const Kernels avx512_kernels, avx_vnni_kernels, avx2_kernels, neon_kernels, portable_kernels;
#define ALL_KERNELS {&avx512_kernels, &avx_vnni_kernels, &avx2_kernels, &neon_kernels, &portable_kernels}

/* Rearranges rows of GGML blocks into tiles, or back. */
void retile(Format format, uint8_t *blocks, uint8_t *tiles, size_t rows, size_t row_blocks, bool to_tiles, int threads);

/* The chosen rows of a matrix in tiles as floats, [count][columns]. */
void expand_rows(const Matrix *matrix, const int64_t *rows, size_t count, float *out, int threads);

/* One of `count` threads that go through the phases of a call together. */
typedef struct {
    struct Team *team;
    size_t index, count, shares_done;
    size_t next, end; /* the items that it has claimed */
    uint64_t phase, unreported, earlier_items;
} Worker;

/* Runs `work` on each thread. A thread may lag whole phases behind the others, so `work` may change things only
   inside a PARALLEL_FOR, and a phase's number of items must never change once it is known. */
void run_team(size_t threads, void (*work)(Worker *worker, const void *job), const void *job);
bool next_item(Worker *worker, size_t items, size_t *item);
#define PARALLEL_FOR(worker, item, items) for (size_t item; next_item(worker, items, &item);)

#endif

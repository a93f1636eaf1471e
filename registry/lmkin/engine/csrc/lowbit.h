/* What the Python bindings and the kernels share. docs/fast-path.md explains the design. */
#ifndef LOWBIT_H
#define LOWBIT_H

#include "network.h"

#define MAX_PANEL 256

/* Columns to round, as engine/rounding.py describes them. */
typedef struct {
    size_t rows, columns, group, trial_count;
    int has_minimum, uneven, even_signs;
    const uint64_t *codebook; /* or NULL. Bit 8c + d of word 8a + b tells whether the ranks a, b, c, d are an entry */
    float levels[2], multiples[2]; /* the lowest and the highest */
    const float *trials;           /* [trial_count][2] */
    const float *wanted;           /* [rows][columns] */
    const float *units;            /* [rows][groups][2], or NULL where scales are float16 */
    const float *shares, *cost;    /* [columns][columns] and [columns], or NULL for no feedback */
    const uint8_t *places;         /* [columns] with feedback: where each belongs among its eight */
    float *owed;                   /* [rows][columns] with feedback. It becomes the errors */
    int8_t *chosen;                /* [rows][columns] levels */
    float *found;                  /* [rows][groups] of scale, minimum and loss */
} Panel;

/* One instruction set's kernels. Those that return a bool return false when out of memory. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*quantize)(Format format, const float *values, size_t blocks, uint8_t *out, int threads);
    void (*round_panel)(const Panel *panel, int threads);
    bool (*linear)(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads);
    bool (*decode)(const Decoder *decoder, const Step *step, int threads);
    const PartKind *const *part_kinds; /* which end in NULL */
} Kernels;

/* Fastest first. One that this compiler or this kind of CPU cannot have is all zeros. */
extern const Kernels avx512_kernels, avx_vnni_kernels, avx2_kernels, neon_kernels, portable_kernels;
#define ALL_KERNELS                                                                                                    \
    { &avx512_kernels, &avx_vnni_kernels, &avx2_kernels, &neon_kernels, &portable_kernels }

#endif

/* What the Python bindings and the kernels share. docs/fast-path.md explains the design. */
#ifndef LOWBIT_H
#define LOWBIT_H

#include "network.h"

/* One instruction set's kernels. Those that return a bool return false when out of memory. */
typedef struct {
    const char *name;
    bool (*is_supported)(void);
    void (*quantize)(Format format, const float *values, size_t blocks, uint8_t *out, int threads);
    bool (*linear)(const Matrix *matrix, const float *input, size_t tokens, float *out, int threads);
    bool (*decode)(const Decoder *decoder, const Step *step, int threads);
    const PartKind *const *part_kinds; /* which end in NULL */
} Kernels;

/* Fastest first. One that this compiler or this kind of CPU cannot have is all zeros. */
extern const Kernels avx512_kernels, avx_vnni_kernels, avx2_kernels, neon_kernels, portable_kernels;
#define ALL_KERNELS                                                                                                    \
    { &avx512_kernels, &avx_vnni_kernels, &avx2_kernels, &neon_kernels, &portable_kernels }

#endif

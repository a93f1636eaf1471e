/* Runs a seeded random decoder on one instruction set, without Python, and writes its blocks and then its logits.
   test_builds.py compares what different CPUs write. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lowbit.h"

enum { HIDDEN = 96, MLP = 64, HEAD = 32, VOCABULARY = 50, TOKENS = 70, CAPACITY = 96, RANK = 7, THREADS = 3 };

static const Kernels *kernels;

static float *random_floats(size_t count, float scale, float centre) {
    static uint32_t state = 1;
    float *values = malloc(count * sizeof *values);
    for (size_t index = 0; index < count; index++) {
        state = state * 1664525 + 1013904223;
        values[index] = centre + scale * ((int32_t)state >> 16) / 32768; /* exact, whether fused or not */
    }
    return values;
}

static Matrix in_floats(size_t rows, size_t columns) {
    return (Matrix){(uint8_t *)random_floats(rows * columns, 0.125f, 0), NULL, rows, columns, true, FLOAT32};
}

/* Takes the formats in turn. */
static Projection in_blocks(size_t rows, size_t columns, size_t place) {
    static const Format formats[] = {{4}, {4, true}, {5}, {5, true}, {8}, {4, false, true}};
    static size_t made;
    Matrix matrix = {.rows = rows, .columns = columns, .format = formats[made++ % 6]};
    size_t blocks = rows * blocks_in(columns);
    uint8_t *plain = malloc(blocks * block_bytes(matrix.format)),
            *tiles = malloc(blocks_in(rows) * tile_bytes(&matrix));
    kernels->quantize(matrix.format, random_floats(rows * columns, 0.125f, 0), blocks, plain, THREADS);
    fwrite(plain, block_bytes(matrix.format), blocks, stdout);
    retile(matrix.format, plain, tiles, rows, blocks_in(columns), true, THREADS);
    matrix.data = tiles;
    return (Projection){{matrix}, 1, rows, place};
}

static Norm random_norm(void) { return (Norm){random_floats(HIDDEN, 0.5f, 1)}; }

int main(void) {
    static const Kernels *const built[] = {BUILT};
    for (size_t index = 0; !(kernels = built[index])->is_supported();) index++;
    puts(kernels->name);

    Layer layers[2] = {0};
    Mlp mlps[2];
    for (size_t index = 0; index < 2; index++) {
        Layer *layer = &layers[index];
        layer->attention_norm = random_norm(), layer->mlp_norm = random_norm();
        layer->qkv = in_blocks(5 * HEAD, HIDDEN, 1), layer->out = in_blocks(HIDDEN, 3 * HEAD, 2);
        mlps[index].gate_up = in_blocks(2 * MLP, HIDDEN, 2), mlps[index].down = in_blocks(HIDDEN, MLP, 2);
        layer->mlps = &mlps[index], layer->window = 20 * index;
    }
    Decoder decoder = {HIDDEN, 3, 1, HEAD, MLP, 2, .gated = true, .norm_eps = 1e-5f, .attention_scale = 0.5f};
    decoder.attention_softcap = 5, decoder.residual_scale = 1, decoder.rotaries[0] = (Rotary){HEAD, false, 1};
    decoder.final_norm = random_norm(), decoder.head = in_blocks(VOCABULARY, HIDDEN, 2), decoder.layers = layers;
    Update updates[3][MAX_PARTS] = {0};
    updates[1][0].a = in_floats(RANK, HIDDEN), updates[1][0].b = in_floats(5 * HEAD, RANK), updates[1][0].scale = 2;

    /* The same tokens all at once, then one by one, for each type of cache. */
    static float hidden[TOKENS][HIDDEN], logits[TOKENS][VOCABULARY], memory[4][CAPACITY * HEAD];
    float *embeddings = random_floats(TOKENS * HIDDEN, 1, 0), *angles = random_floats(TOKENS * HEAD / 2, 4, 0);
    LayerCache caches[] = {{(void *)memory[0], (void *)memory[1]}, {(void *)memory[2], (void *)memory[3]}};
    for (size_t run = 0; run < 6; run++) {
        memcpy(hidden, embeddings, sizeof hidden);
        for (size_t past = 0, count = run % 2 ? 1 : TOKENS; past < TOKENS; past += count) {
            Sequence sequence = {past, count, count, CAPACITY, run / 2, caches, NULL, &(Adapter){RANK, updates}};
            Step step = {&sequence, 1, count, count, hidden[past], {angles + past * HEAD / 2}, .logits = logits[past]};
            if (!kernels->decode(&decoder, &step, THREADS)) return 1;
        }
        fwrite(logits, sizeof logits, 1, stdout);
    }
    return 0;
}

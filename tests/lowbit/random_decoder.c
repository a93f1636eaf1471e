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
    static const FormatId formats[] = {Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL};
    static size_t made;
    Matrix matrix = {.rows = rows, .columns = columns, .format = formats[made++ % 6]};
    Format format = FORMATS[matrix.format];
    size_t blocks = rows * blocks_in(columns);
    uint8_t *plain = malloc(blocks * format.bytes), *tiles = malloc(tiles_in(rows) * tile_bytes(&matrix));
    kernels->quantize(format, random_floats(rows * columns, 0.125f, 0), blocks, plain, THREADS);
    fwrite(plain, format.bytes, blocks, stdout);
    retile(matrix.format, plain, tiles, rows, columns, true, THREADS);
    matrix.data = tiles;
    return (Projection){{matrix}, {place}, 1, rows};
}

static Norm random_norm(void) { return (Norm){random_floats(HIDDEN, 0.5f, 1), NULL, 1e-5f}; }

/* In the place of the bindings' dicts. A field that is not listed is 0, and every layer is random and fused. */
struct Fields {
    const char *name;
    float value;
};

float read_number(Fields *fields, const char *name) {
    while (fields->name && strcmp(fields->name, name)) fields++;
    return fields->value;
}

size_t read_size(Fields *fields, const char *name) { return read_number(fields, name); }
size_t read_count(Fields *fields, const char *name) { return read_number(fields, name); }
bool read_flag(Fields *fields, const char *name) { return read_number(fields, name); }
size_t read_choice(Fields *fields, const char *name, const char *const *choices) { return read_number(fields, name); }
const float *read_floats(Fields *fields, const char *name, size_t count) { return NULL; }
Norm read_norm(Fields *fields, const char *role, size_t size) { return (Norm){0}; }
void *keep(Fields *fields, size_t count, size_t size) { return calloc(count, size); }

bool expect(Fields *fields, bool condition, const char *message) {
    if (!condition) abort();
    return true;
}

Projection read_projection(Fields *fields, const Role *roles, size_t count, size_t columns) {
    size_t rows = 0;
    for (size_t index = 0; index < count; index++) rows += roles[index].rows;
    return in_blocks(rows, columns, strcmp(roles->name, "q") == 0);
}

static Part random_part(const Decoder *decoder, const char *name, Fields *fields, size_t first_buffer) {
    const PartKind *const *kind = kernels->part_kinds;
    while (strcmp((*kind)->name, name)) kind++;
    Part part = {*kind, calloc(1, (*kind)->settings_size), random_norm(), .first_buffer = first_buffer};
    part.buffer_count = part.kind->read(fields, decoder, part.settings);
    return part;
}

int main(void) {
    static const Kernels *const built[] = {BUILT};
    for (size_t index = 0; !(kernels = built[index])->is_supported();) index++;
    puts(kernels->name);

    Part parts[4];
    Decoder decoder = {HIDDEN, 4, 1, .residual_scale = 1, .parts = parts, .rotaries = &(Rotary){HEAD, false, 1}};
    for (size_t index = 0; index < 2; index++) {
        Fields fields[] = {{"num_heads", 3},         {"num_kv_heads", 1}, {"head_dim", HEAD},
                           {"window", 20 * index},   {"rotary", 1},       {"score_scale", 0.5f},
                           {"attention_softcap", 5}, {"mlp_size", MLP},   {NULL}};
        parts[2 * index] = random_part(&decoder, "attention", fields, 2 * index);
        parts[2 * index + 1] = random_part(&decoder, "mlp", fields, 0);
    }
    decoder.final_norm = random_norm(), decoder.head = in_blocks(VOCABULARY, HIDDEN, 0);
    Update updates[2] = {0};
    updates[1].a = in_floats(RANK, HIDDEN), updates[1].b = in_floats(5 * HEAD, RANK), updates[1].scale = 2;

    /* The same tokens all at once, then one by one, for each type of cache. */
    static float hidden[TOKENS][HIDDEN], logits[TOKENS][VOCABULARY], memory[4][CAPACITY * HEAD];
    float *embeddings = random_floats(TOKENS * HIDDEN, 1, 0), *angles = random_floats(TOKENS * HEAD / 2, 4, 0);
    for (size_t run = 0; run < 6; run++) {
        Buffer buffers[4];
        for (size_t index = 0; index < 4; index++)
            buffers[index] = (Buffer){(uint8_t *)memory[index], CAPACITY * HEAD * float_bytes(run / 2)};
        memcpy(hidden, embeddings, sizeof hidden);
        for (size_t past = 0, count = run % 2 ? 1 : TOKENS; past < TOKENS; past += count) {
            Sequence sequence = {past, count, count, run / 2, buffers, NULL, &(Adapter){RANK, updates}};
            Positions positions = {angles + past * HEAD / 2};
            Step step = {&sequence, 1, count, count, hidden[past], &positions, .logits = logits[past]};
            if (!kernels->decode(&decoder, &step, THREADS)) return 1;
        }
        fwrite(logits, sizeof logits, 1, stdout);
    }
    return 0;
}

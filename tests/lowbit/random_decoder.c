/* Runs a seeded random decoder on one instruction set, without Python, and writes its blocks and then its logits.
   test_builds.py compares what different CPUs write. */
#include <math.h>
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

/* Writes random blocks of every format as floats, and multiplies them by inputs that round to themselves. */
static void check_formats(void) {
    enum { ROWS = 40, COLUMNS = 256, COUNT = 3 };
    static uint8_t blocks[ROWS * 2 * COLUMNS], tiles[2 * TILE_ROWS * 2 * COLUMNS];
    static uint32_t grid[512];
    static float values[ROWS][COLUMNS], inputs[COUNT][COLUMNS], together[COUNT][ROWS], alone[ROWS];
    int64_t rows[ROWS];
    float *noise = random_floats(sizeof blocks, 128, 128);
    for (size_t row = 0; row < ROWS; row++) rows[row] = row;
    for (size_t at = 0; at < sizeof grid; at++) ((uint8_t *)grid)[at] = (uint8_t)noise[at] & 3;
    for (size_t at = 0; at < COUNT * COLUMNS; at++)
        inputs[at / COLUMNS][at % COLUMNS] = at % 8 ? (int)noise[at] % 13 - 6 : 127;
    for (FormatId id = 0; id < FORMAT_COUNT; id++) {
        Format format = FORMATS[id];
        for (size_t at = 0; at < sizeof blocks; at++) {
            bool in_header = at % format.bytes - format.header_at < format.header_bytes;
            blocks[at] = !in_header ? (uint8_t)noise[at] : format.header_bytes == 1 ? 120 : 0x20 + at % 7;
        }
        Matrix matrix = {tiles, NULL, ROWS, COLUMNS, .format = id, .grid = grid};
        retile(id, blocks, tiles, ROWS, COLUMNS, true, THREADS);
        expand_rows(&matrix, rows, ROWS, *values, THREADS);
        fwrite(values, sizeof values, 1, stdout);
        kernels->linear(&matrix, *inputs, COUNT, *together, THREADS);
        kernels->linear(&matrix, *inputs, 1, alone, THREADS);
        expect(NULL, !memcmp(alone, together, sizeof alone), "one token gets what several do");
        for (size_t at = 0; at < COUNT * ROWS; at++) {
            double error = -together[at / ROWS][at % ROWS], size = 0;
            for (size_t column = 0; column < COLUMNS; column++) {
                double product = (double)values[at % ROWS][column] * inputs[at / ROWS][column];
                error += product, size += fabs(product);
            }
            expect(NULL, fabs(error) <= 1e-5 * size, "the product is that of the values");
        }
    }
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
bool has_layer(Fields *fields, const char *role) { return false; }

const float *read_vector(Fields *fields, const char *role, size_t count, bool needed) {
    return needed ? random_floats(count, 0.5f, strcmp(role, "delta_decay") ? 0.25f : -3) : NULL;
}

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
    check_formats();

    Part parts[6];
    Decoder decoder = {HIDDEN, 6, 1, .residual_scale = 1, .parts = parts, .rotaries = &(Rotary){HEAD, false, 1}};
    for (size_t index = 0; index < 2; index++) {
        Fields fields[] = {{"num_heads", 3},         {"num_kv_heads", 1}, {"head_dim", HEAD},
                           {"window", 20 * index},   {"rotary", 1},       {"score_scale", 0.5f},
                           {"attention_softcap", 5}, {"mlp_size", MLP},   {NULL}};
        parts[2 * index] = random_part(&decoder, "attention", fields, 2 * index);
        parts[2 * index + 1] = random_part(&decoder, "mlp", fields, 0);
    }
    Fields recurrent[] = {{"key_heads", 1}, {"value_heads", 2}, {"key_dim", HEAD}, {"value_dim", HEAD},
                          {"taps", 3},      {"channels", MLP},  {NULL}};
    parts[4] = random_part(&decoder, "gated_delta", recurrent, 5);
    parts[5] = random_part(&decoder, "short_conv", recurrent, 8);
    decoder.final_norm = random_norm(), decoder.head = in_blocks(VOCABULARY, HIDDEN, 0);
    Update updates[2] = {0};
    updates[1].a = in_floats(RANK, HIDDEN), updates[1].b = in_floats(5 * HEAD, RANK), updates[1].scale = 2;

    /* The same tokens all at once, then one by one, for each type of cache. */
    static float hidden[TOKENS][HIDDEN], logits[TOKENS][VOCABULARY], memory[4][CAPACITY * HEAD], states[2][2][4096];
    float *embeddings = random_floats(TOKENS * HIDDEN, 1, 0), *angles = random_floats(TOKENS * HEAD / 2, 4, 0);
    for (size_t run = 0; run < 6; run++) {
        Buffer buffers[11] = {[4] = {(uint8_t *)&(uint32_t){0}, 4}};
        memset(states, 0, sizeof states);
        for (size_t index = 0; index < 4; index++)
            buffers[index] = (Buffer){(uint8_t *)memory[index], CAPACITY * HEAD * float_bytes(run / 2)};
        memcpy(hidden, embeddings, sizeof hidden);
        for (size_t past = 0, count = run % 2 ? 1 : TOKENS; past < TOKENS; past += count) {
            uint32_t marks[] = {past, past, past + count};
            for (size_t part = 0; part < 2; part++) {
                buffers[5 + 3 * part] = (Buffer){(uint8_t *)marks, sizeof marks};
                for (size_t after = 0; after < 2; after++)
                    buffers[6 + 3 * part + after] = (Buffer){(uint8_t *)states[part][(past + after) % 2], sizeof **states};
            }
            Sequence sequence = {past, count, count, run / 2, buffers, NULL, &(Adapter){RANK, updates}};
            Positions positions = {angles + past * HEAD / 2};
            Step step = {&sequence, 1, count, count, hidden[past], &positions, .logits = logits[past]};
            if (!kernels->decode(&decoder, &step, THREADS)) return 1;
        }
        fwrite(logits, sizeof logits, 1, stdout);
    }
    return 0;
}

/* A decoder as a list of parts, and one step through it. */
#ifndef NETWORK_H
#define NETWORK_H

#include "matrix.h"

#define MAX_MATRICES 3 /* that read one input */

/* Matrices that read one input, and whose outputs lie side by side. */
typedef struct {
    Matrix matrices[MAX_MATRICES];
    size_t places[MAX_MATRICES]; /* in an adapter's updates. Nothing is ever at place 0 */
    size_t count, rows;
} Projection;

/* LoRA: a matrix's output gains scale * b(a(input)). Both are in floats, and have no rows where there is no update. */
typedef struct {
    Matrix a, b;
    float scale;
} Update;

typedef struct {
    size_t rank; /* the largest */
    Update *updates;
} Adapter;

typedef struct {
    const float *weight, *bias; /* Without a bias it is an RMS norm, and without a weight it is absent. */
    float eps;
} Norm;

typedef struct {
    size_t dims;
    bool interleaved;
    float amplitude;
} Rotary;

/* A mixer or a feed-forward. It reads the normed residual, and its output joins the residual. */
typedef struct {
    const struct PartKind *kind;
    void *settings; /* the kind's own sizes and weights */
    Norm norm, post_norm;
    const float *block_scale;          /* one number that then multiplies the residual, or NULL */
    size_t first_buffer, buffer_count; /* its state, among a sequence's buffers */
} Part;

typedef struct {
    size_t hidden, part_count, rotary_count;
    float residual_scale, logit_softcap;
    Part *parts;
    Rotary *rotaries;
    Norm final_norm;
    Projection head;
    size_t layer_width; /* of a token's embeddings for the blocks, if it has any */
} Decoder;

typedef struct {
    uint8_t *data;
    size_t bytes;
} Buffer;

/* A sequence that holds `past` tokens and gets `length` more. Logits are wanted for the last `wanted`. */
typedef struct {
    size_t past, length, wanted;
    FloatType cache_type;
    Buffer *buffers;        /* of each part's state in turn */
    const float *key_ranks; /* [past + length]: real tokens count from 1, padding is 0. NULL if none is */
    const Adapter *adapter; /* or NULL */
} Sequence;

/* Where a step's tokens are, for one rotary. */
typedef struct {
    const float *angles;       /* [tokens][dims / 2] */
    const float *query_scales; /* [tokens], or NULL */
} Positions;

/* The arrays hold all the sequences' new tokens, one sequence after another. */
typedef struct {
    Sequence *sequences;
    size_t sequence_count, tokens, wanted;
    float *hidden;        /* [tokens][hidden]: the embeddings, overwritten */
    Positions *positions; /* for each rotary */
    float *head_inputs;   /* [wanted][hidden], or NULL */
    float *logits;        /* [wanted][head.rows] */
    float *layer_inputs;  /* [tokens][layer_width]: the rows of that table, overwritten */
} Step;

/* A part's description: its fields by name, and its layers by role. Reading checks each, and what is left unread is an
   error. After one error, further calls give zeros. */
typedef struct Fields Fields;

typedef struct {
    const char *name;
    size_t rows;
} Role;

size_t read_size(Fields *fields, const char *name);  /* from 1 up */
size_t read_count(Fields *fields, const char *name); /* may be 0, which None is too */
bool read_flag(Fields *fields, const char *name);
float read_number(Fields *fields, const char *name);
size_t read_choice(Fields *fields, const char *name, const char *const *choices); /* which end in NULL */
const float *read_floats(Fields *fields, const char *name, size_t count);         /* NULL for None */
Norm read_norm(Fields *fields, const char *role, size_t size);                    /* may be absent */
bool has_layer(Fields *fields, const char *role);
/* A layer that is no matrix and no norm. NULL if it is absent and not needed. */
const float *read_vector(Fields *fields, const char *role, size_t count, bool needed);
/* One matrix for each role, or a fused one under the first. */
Projection read_projection(Fields *fields, const Role *roles, size_t count, size_t columns);
/* Zeros that last as long as the decoder, or NULL after an error. */
void *keep(Fields *fields, size_t count, size_t size);
/* Whether `condition` holds, and there has been no error. */
bool expect(Fields *fields, bool condition, const char *message);

struct Task;
struct Memory;

/* Each file in parts/ defines one. */
typedef struct PartKind {
    const char *name;
    size_t settings_size, plan_size;
    /* Fills in the settings, and returns how many buffers the part's state has. */
    size_t (*read)(Fields *fields, const Decoder *decoder, void *settings);
    /* Whether those buffers can take the sequence's step. Only for a part that has any. */
    bool (*fits)(const void *settings, const Sequence *sequence, const Buffer *state);
    /* Gets the memory for one step, before the threads start. */
    void (*plan)(const struct Task *task, struct Memory *memory, void *plan);
    void (*run)(Worker *worker, const struct Task *task, void *plan);
} PartKind;

#endif

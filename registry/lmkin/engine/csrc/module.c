/* The Python bindings. Data comes as buffers, and every size is checked against their lengths before a kernel runs. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "lowbit.h"

#define MAX_SIZE (1 << 26) /* of any one dimension: the product of two cannot overflow */
#define DECODER_CAPSULE "lmkin.engine.decoder"
#define ADAPTER_CAPSULE "lmkin.engine.adapter"
#define SIZE(place) as_size, &(place)

static const Kernels *const all_kernels[] = ALL_KERNELS;
static const Kernels *supported[sizeof all_kernels / sizeof *all_kernels];
static size_t supported_count;

static bool require(bool condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* Converters for PyArg_ParseTuple's "O&". */

static int as_size(PyObject *object, size_t *size) {
    *size = PyLong_AsSize_t(object);
    PyErr_Clear();
    return require(*size <= MAX_SIZE, "a size is not an integer from 0 to 2^26");
}

static int as_threads(PyObject *object, int *threads) {
    size_t count;
    if (!as_size(object, &count) || !require(count > 0, "at least one thread is needed")) return false;
    *threads = (int)smaller(count, MAX_THREADS);
    return true;
}

static int as_format(PyObject *object, Format *format) {
    int bits, has_minimum, uneven;
    if (!PyArg_ParseTuple(object, "ipp", &bits, &has_minimum, &uneven)) return false;
    *format = (Format){bits, has_minimum, uneven};
    return require(uneven ? bits == 4 && !has_minimum : bits == 4 || bits == 5 || (bits == 8 && !has_minimum),
                   "unknown block format");
}

static int as_float_type(PyObject *object, FloatType *type) {
    size_t number;
    if (!as_size(object, &number) || !require(number <= BFLOAT16, "unknown float type")) return false;
    *type = number;
    return true;
}

static int as_kernels(PyObject *object, const Kernels **kernels) {
    for (size_t index = 0; index < supported_count && PyUnicode_Check(object); index++)
        if (PyUnicode_CompareWithASCIIString(object, (*kernels = supported[index])->name) == 0) return true;
    return require(false, "this CPU does not have that instruction set");
}

/* A buffer that stays pinned, or memory that stays reserved, until `release`. After one failure, further calls do
   nothing. */
typedef struct Pin {
    Py_buffer view;
    struct Pin *next;
    max_align_t memory[];
} Pin;

static Pin *new_pin(Pin **pins, size_t bytes) {
    if (PyErr_Occurred()) return NULL;
    Pin *new = calloc(1, sizeof *new + bytes);
    if (!new) return (Pin *)PyErr_NoMemory();
    new->next = *pins;
    return *pins = new;
}

/* Zeros. */
static void *reserve(Pin **pins, size_t count, size_t size) {
    Pin *new = new_pin(pins, count * size);
    return new ? new->memory : NULL;
}

enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

static void *pin(Pin **pins, PyObject *object, int use, const char *name, size_t rows, size_t columns, size_t item) {
    Pin *new = use & OPTIONAL && object == Py_None ? NULL : new_pin(pins, 0);
    if (!new || PyObject_GetBuffer(object, &new->view, use & WRITE ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) return NULL;
    size_t bytes;
    if (__builtin_mul_overflow(rows, columns, &bytes) || __builtin_mul_overflow(bytes, item, &bytes) ||
        bytes != (size_t)new->view.len)
        return PyErr_Format(PyExc_ValueError, "%s has %zd bytes, not %zu x %zu x %zu", name, new->view.len, rows,
                            columns, item);
    if (bytes && (uintptr_t)new->view.buf % item) return PyErr_Format(PyExc_ValueError, "%s is not aligned", name);
    return new->view.buf;
}

static void release(Pin *pins) {
    for (Pin *next; pins; pins = next) {
        next = pins->next;
        PyBuffer_Release(&pins->view);
        free(pins);
    }
}

/* Runs a kernel without the interpreter's lock, unless a check failed, and then releases the buffers. */
#define RUN(pins, succeeded)                                                                                           \
    ({                                                                                                                 \
        if (!PyErr_Occurred()) {                                                                                       \
            PyThreadState *state = PyEval_SaveThread();                                                                \
            bool done = (succeeded);                                                                                   \
            PyEval_RestoreThread(state);                                                                               \
            if (!done) PyErr_NoMemory();                                                                               \
        }                                                                                                              \
        release(pins);                                                                                                 \
        PyErr_Occurred() ? NULL : Py_NewRef(Py_None);                                                                  \
    })

#define PARSE(...) (!PyErr_Occurred() && PyArg_ParseTuple(__VA_ARGS__))

/* A matrix is (block format or float type, rows, columns, data, bias or None). */
static Matrix pin_matrix(Pin **pins, PyObject *object) {
    Matrix matrix = {0};
    PyObject *kind, *data, *bias;
    if (!PARSE(object, "OO&O&OO", &kind, SIZE(matrix.rows), SIZE(matrix.columns), &data, &bias)) return matrix;
    matrix.in_floats = !PyTuple_Check(kind);
    if (matrix.in_floats && as_float_type(kind, &matrix.type))
        matrix.data = pin(pins, data, READ, "the weight", matrix.rows, matrix.columns, float_bytes(matrix.type));
    if (!matrix.in_floats && as_format(kind, &matrix.format))
        matrix.data = pin(pins, data, READ, "the weight", blocks_in(matrix.rows), tile_bytes(&matrix), 1);
    matrix.bias = pin(pins, bias, OPTIONAL, "the bias", 1, matrix.rows, sizeof(float));
    return matrix;
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(supported_count);
    for (size_t index = 0; names && index < supported_count; index++)
        PyTuple_SetItem(names, index, PyUnicode_FromString(supported[index]->name));
    return names;
}

static PyObject *quantize(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads;
    Format format;
    size_t rows, row_blocks;
    PyObject *values, *blocks;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&OO", as_kernels, &kernels, as_threads, &threads, as_format, &format, as_size,
                          &rows, as_size, &row_blocks, &values, &blocks))
        return NULL;
    Pin *pins = NULL;
    const float *source = pin(&pins, values, READ, "the input", rows, row_blocks * BLOCK, sizeof(float));
    uint8_t *target = pin(&pins, blocks, WRITE, "the output", rows, row_blocks * block_bytes(format), 1);
    return RUN(pins, (kernels->quantize(format, source, rows * row_blocks, target, threads), true));
}

static PyObject *retile_blocks(PyObject *module, PyObject *args) {
    int threads, to_tiles;
    Format format;
    size_t rows, row_blocks;
    PyObject *blocks, *tiles;
    if (!PyArg_ParseTuple(args, "O&O&O&O&OOp", as_threads, &threads, as_format, &format, as_size, &rows, as_size,
                          &row_blocks, &blocks, &tiles, &to_tiles))
        return NULL;
    Pin *pins = NULL;
    size_t row_bytes = row_blocks * block_bytes(format);
    uint8_t *plain = pin(&pins, blocks, to_tiles ? READ : WRITE, "the blocks", rows, row_bytes, 1);
    uint8_t *tiled = pin(&pins, tiles, to_tiles ? WRITE : READ, "the tiles", blocks_in(rows) * BLOCK, row_bytes, 1);
    return RUN(pins, (retile(format, plain, tiled, rows, row_blocks, to_tiles, threads), true));
}

static PyObject *expand(PyObject *module, PyObject *args) {
    int threads;
    size_t count;
    PyObject *weight, *indices, *output;
    if (!PyArg_ParseTuple(args, "O&OO&OO", as_threads, &threads, &weight, as_size, &count, &indices, &output))
        return NULL;
    Pin *pins = NULL;
    Matrix matrix = pin_matrix(&pins, weight);
    require(!matrix.in_floats, "the matrix is in floats already");
    const int64_t *rows = pin(&pins, indices, READ, "the indices", 1, count, sizeof(int64_t));
    float *target = pin(&pins, output, WRITE, "the output", count, matrix.columns, sizeof(float));
    for (size_t index = 0; index < count && !PyErr_Occurred(); index++)
        if ((uint64_t)rows[index] >= matrix.rows)
            PyErr_Format(PyExc_IndexError, "index %lld is out of range for %zu rows", (long long)rows[index],
                         matrix.rows);
    return RUN(pins, (expand_rows(&matrix, rows, count, target, threads), true));
}

static PyObject *linear(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads;
    size_t tokens;
    PyObject *weight, *input, *output;
    if (!PyArg_ParseTuple(args, "O&O&OO&OO", as_kernels, &kernels, as_threads, &threads, &weight, as_size, &tokens,
                          &input, &output))
        return NULL;
    Pin *pins = NULL;
    Matrix matrix = pin_matrix(&pins, weight);
    const float *source = pin(&pins, input, READ, "the input", tokens, matrix.columns, sizeof(float));
    float *target = pin(&pins, output, WRITE, "the output", tokens, matrix.rows, sizeof(float));
    return RUN(pins, kernels->linear(&matrix, source, tokens, target, threads));
}

/* Hands the pins to a capsule, or releases them if a check failed. */
static void free_capsule(PyObject *capsule) { release(PyCapsule_GetContext(capsule)); }

static PyObject *new_capsule(Pin *pins, void *content, const char *name) {
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(content, name, free_capsule);
    if (capsule) PyCapsule_SetContext(capsule, pins);
    else release(pins);
    return capsule;
}

/* A projection is a tuple of 1 or `parts` matrices that together have `rows` rows. */
static Projection pin_projection(Pin **pins, PyObject *tuple, size_t parts, size_t rows, size_t columns, size_t place) {
    Projection projection = {.count = PyErr_Occurred() ? 0 : PyTuple_Size(tuple), .place = place};
    if (!require(projection.count == 1 || projection.count == parts, "wrong number of matrices")) return projection;
    for (size_t index = 0; index < projection.count; index++) {
        projection.parts[index] = pin_matrix(pins, PyTuple_GetItem(tuple, index));
        projection.rows += projection.parts[index].rows;
        require(projection.parts[index].columns == columns, "a matrix has the wrong number of columns");
    }
    require(projection.rows == rows, "a matrix has the wrong number of rows");
    return projection;
}

/* A norm is (weight, bias or None). Where it is optional, so is its weight. */
static Norm pin_norm(Pin **pins, PyObject *object, int use, size_t size) {
    PyObject *weight, *bias;
    if (!PARSE(object, "OO", &weight, &bias)) return (Norm){0};
    return (Norm){pin(pins, weight, use, "a norm", 1, size, sizeof(float)),
                  pin(pins, bias, OPTIONAL, "a norm's bias", 1, size, sizeof(float))};
}

/* An adapter names qkv, out, gate and up, and down of layer n by the places 4n + 1 to 4n + 4. The head comes next. */
INLINE size_t head_place(const Decoder *decoder) { return 4 * decoder->layer_count + 1; }

static const Projection *projection_at(const Decoder *decoder, size_t place) {
    if (place == head_place(decoder)) return &decoder->head;
    if (place == 0 || place > head_place(decoder)) return NULL;
    const Layer *layer = &decoder->layers[(place - 1) / 4];
    const Projection *all[] = {&layer->qkv, &layer->out, &layer->mlps->gate_up, &layer->mlps->down};
    return all[(place - 1) % 4]->place ? all[(place - 1) % 4] : NULL;
}

static void pin_layer(Pin **pins, const Decoder *decoder, PyObject *object, size_t index) {
    Layer *layer = &decoder->layers[index];
    PyObject *norms[6], *qkv, *out, *router, *mlps, *gate_up, *down;
    if (!PARSE(object, "O&O&(OOOOOO)OOOO!", SIZE(layer->window), SIZE(layer->rotary), &norms[0], &norms[1], &norms[2],
               &norms[3], &norms[4], &norms[5], &qkv, &out, &router, &PyTuple_Type, &mlps))
        return;
    size_t hidden = decoder->hidden, size = decoder->head_dim, count = larger(decoder->experts, 1), place = 4 * index;
    require(layer->rotary < 2, "unknown rotary scheme");
    layer->attention_norm = pin_norm(pins, norms[0], READ, hidden);
    layer->q_norm = pin_norm(pins, norms[1], OPTIONAL, size);
    layer->k_norm = pin_norm(pins, norms[2], OPTIONAL, size);
    layer->attention_post_norm = pin_norm(pins, norms[3], OPTIONAL, hidden);
    layer->mlp_norm = pin_norm(pins, norms[4], READ, hidden);
    layer->mlp_post_norm = pin_norm(pins, norms[5], OPTIONAL, hidden);
    layer->qkv = pin_projection(pins, qkv, 3, (decoder->heads + 2 * decoder->kv_heads) * size, hidden, place + 1);
    layer->out = pin_projection(pins, out, 1, hidden, decoder->heads * size, place + 2);
    if (decoder->experts) layer->router = pin_projection(pins, router, 1, count, hidden, 0);
    require((size_t)PyTuple_Size(mlps) == count, "wrong number of experts");
    layer->mlps = reserve(pins, count, sizeof(Mlp));
    for (size_t number = 0, parts = 1 + decoder->gated, dense = !decoder->experts; number < count; number++) {
        if (!PARSE(PyTuple_GetItem(mlps, number), "OO", &gate_up, &down)) return;
        Mlp *mlp = &layer->mlps[number];
        mlp->gate_up = pin_projection(pins, gate_up, parts, parts * decoder->mlp, hidden, dense * (place + 3));
        mlp->down = pin_projection(pins, down, 1, hidden, decoder->mlp, dense * (place + 4));
        require(mlp->gate_up.count == 1 || mlp->gate_up.parts[0].rows == decoder->mlp, "gate and up differ in size");
    }
}

static PyObject *new_decoder(PyObject *module, PyObject *args) {
    Pin *pins = NULL;
    Decoder *decoder = reserve(&pins, 1, sizeof *decoder);
    if (!decoder) return NULL;
    size_t vocabulary;
    PyObject *slopes, *layers, *final_norm, *head;
    Rotary *rotaries = decoder->rotaries;
    if (PARSE(args, "(O&O&O&O&O&O&O&O&O&)(ppp)(fffff)((O&pf)(O&pf))OO!OO", SIZE(vocabulary), SIZE(decoder->hidden),
              SIZE(decoder->heads), SIZE(decoder->kv_heads), SIZE(decoder->head_dim), SIZE(decoder->mlp),
              SIZE(decoder->experts), SIZE(decoder->chosen), SIZE(decoder->activation), &decoder->grouped_qkv,
              &decoder->gated, &decoder->renormalized, &decoder->norm_eps, &decoder->attention_scale,
              &decoder->attention_softcap, &decoder->residual_scale, &decoder->logit_softcap, SIZE(rotaries[0].dims),
              &rotaries[0].interleaved, &rotaries[0].amplitude, SIZE(rotaries[1].dims), &rotaries[1].interleaved,
              &rotaries[1].amplitude, &slopes, &PyTuple_Type, &layers, &final_norm, &head) &&
        require(decoder->hidden && decoder->heads && decoder->kv_heads && decoder->head_dim && decoder->mlp &&
                    (decoder->layer_count = PyTuple_Size(layers)),
                "a size is zero")) {
        require(decoder->heads % decoder->kv_heads == 0, "the heads do not divide into groups");
        require(decoder->chosen <= decoder->experts && !decoder->chosen == !decoder->experts,
                "wrong number of experts");
        require(decoder->activation <= GELU, "unknown activation");
        for (size_t kind = 0; kind < 2; kind++)
            require(rotaries[kind].dims % 2 == 0 && rotaries[kind].dims <= decoder->head_dim,
                    "wrong number of rotary dimensions");
        decoder->slopes = pin(&pins, slopes, OPTIONAL, "the slopes", 1, decoder->heads, sizeof(float));
        decoder->final_norm = pin_norm(&pins, final_norm, READ, decoder->hidden);
        decoder->head = pin_projection(&pins, head, 1, vocabulary, decoder->hidden, head_place(decoder));
        decoder->layers = reserve(&pins, decoder->layer_count, sizeof(Layer));
        for (size_t index = 0; index < decoder->layer_count && !PyErr_Occurred(); index++)
            pin_layer(&pins, decoder, PyTuple_GetItem(layers, index), index);
    }
    return new_capsule(pins, decoder, DECODER_CAPSULE);
}

typedef struct {
    Adapter adapter;
    const Decoder *decoder; /* the one that it was checked against */
} CheckedAdapter;

/* An update is (place, part, a, b, scale). */
static PyObject *new_adapter(PyObject *module, PyObject *args) {
    PyObject *capsule, *updates, *a, *b;
    if (!PARSE(args, "OO!", &capsule, &PyTuple_Type, &updates)) return NULL;
    const Decoder *decoder = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    Pin *pins = NULL, *holder = new_pin(&pins, sizeof(CheckedAdapter));
    if (!holder) return NULL;
    holder->view.obj = Py_NewRef(capsule); /* so that no other decoder can come to have its address */
    CheckedAdapter *checked = (CheckedAdapter *)holder->memory;
    *checked = (CheckedAdapter){{0, reserve(&pins, head_place(decoder) + 1, MAX_PARTS * sizeof(Update))}, decoder};
    for (Py_ssize_t index = 0; index < PyTuple_Size(updates); index++) {
        size_t place, part;
        Update update;
        if (!PARSE(PyTuple_GetItem(updates, index), "O&O&OOf", SIZE(place), SIZE(part), &a, &b, &update.scale)) break;
        const Projection *projection = projection_at(decoder, place);
        if (!require(projection && part < projection->count, "an update is for a matrix that can have none")) break;
        update.a = pin_matrix(&pins, a);
        update.b = pin_matrix(&pins, b);
        require(update.a.in_floats && update.b.in_floats && update.a.columns == projection->parts[part].columns &&
                    update.b.columns == update.a.rows && update.b.rows == projection->parts[part].rows,
                "an update does not fit its matrix");
        checked->adapter.updates[place][part] = update;
        checked->adapter.rank = larger(checked->adapter.rank, update.a.rows);
    }
    return new_capsule(pins, checked, ADAPTER_CAPSULE);
}

/* A sequence is (past, length, wanted, capacity, cache type, each layer's keys and values, key ranks, adapter). */
static void pin_sequence(Pin **pins, const Decoder *decoder, PyObject *object, Sequence *sequence) {
    PyObject *caches, *key_ranks, *adapter;
    if (!PARSE(object, "O&O&O&O&O&O!OO", SIZE(sequence->past), SIZE(sequence->length), SIZE(sequence->wanted),
               SIZE(sequence->capacity), as_float_type, &sequence->cache_type, &PyTuple_Type, &caches, &key_ranks,
               &adapter))
        return;
    size_t total = sequence->past + sequence->length, item = float_bytes(sequence->cache_type);
    require(sequence->length && sequence->wanted <= sequence->length, "wrong number of tokens");
    require(sequence->capacity % BLOCK == 0 && total <= sequence->capacity, "the cache is too small");
    require((size_t)PyTuple_Size(caches) == 2 * decoder->layer_count, "each layer needs keys and values");
    sequence->caches = reserve(pins, decoder->layer_count, sizeof(LayerCache));
    for (size_t index = 0; index < decoder->layer_count && !PyErr_Occurred(); index++) {
        sequence->caches[index].keys = pin(pins, PyTuple_GetItem(caches, 2 * index), WRITE, "the keys",
                                           decoder->kv_heads, sequence->capacity * decoder->head_dim, item);
        sequence->caches[index].values =
            pin(pins, PyTuple_GetItem(caches, 2 * index + 1), WRITE, "the values", decoder->kv_heads,
                sequence->capacity * blocks_in(decoder->head_dim) * BLOCK, item);
    }
    sequence->key_ranks = pin(pins, key_ranks, OPTIONAL, "the mask", 1, total, sizeof(float));
    if (adapter == Py_None || PyErr_Occurred()) return;
    const CheckedAdapter *checked = PyCapsule_GetPointer(adapter, ADAPTER_CAPSULE);
    if (require(checked && checked->decoder == decoder, "the adapter is another decoder's"))
        sequence->adapter = &checked->adapter;
}

static PyObject *decode(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads;
    PyObject *capsule, *sequences, *hidden, *angles[2], *query_scales, *head_inputs, *logits;
    if (!PARSE(args, "O&O&OO!O(OO)OOO", as_kernels, &kernels, as_threads, &threads, &capsule, &PyTuple_Type, &sequences,
               &hidden, &angles[0], &angles[1], &query_scales, &head_inputs, &logits))
        return NULL;
    const Decoder *decoder = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    if (!decoder) return NULL;
    Pin *pins = NULL;
    Step step = {.sequence_count = PyTuple_Size(sequences)};
    step.sequences = reserve(&pins, step.sequence_count, sizeof(Sequence));
    for (size_t index = 0; index < step.sequence_count && !PyErr_Occurred(); index++) {
        pin_sequence(&pins, decoder, PyTuple_GetItem(sequences, index), &step.sequences[index]);
        step.tokens += step.sequences[index].length;
        step.wanted += step.sequences[index].wanted;
    }
    step.hidden = pin(&pins, hidden, WRITE, "the embeddings", step.tokens, decoder->hidden, sizeof(float));
    for (size_t kind = 0; kind < 2; kind++) {
        size_t pairs = decoder->rotaries[kind].dims / 2;
        step.angles[kind] =
            pin(&pins, angles[kind], pairs ? READ : OPTIONAL, "the angles", step.tokens, pairs, sizeof(float));
    }
    step.query_scales = pin(&pins, query_scales, OPTIONAL, "the query scales", 1, step.tokens, sizeof(float));
    step.head_inputs =
        pin(&pins, head_inputs, WRITE | OPTIONAL, "the head's inputs", step.wanted, decoder->hidden, sizeof(float));
    step.logits = pin(&pins, logits, WRITE, "the logits", step.wanted, decoder->head.rows, sizeof(float));
    return RUN(pins, kernels->decode(decoder, &step, threads));
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU has, fastest first."},
    {"quantize", quantize, METH_VARARGS, "Floats to GGML blocks."},
    {"retile", retile_blocks, METH_VARARGS, "GGML blocks to tiles, or back."},
    {"expand", expand, METH_VARARGS, "Chosen rows of a matrix as floats."},
    {"linear", linear, METH_VARARGS, "Inputs times a transposed matrix, plus its bias."},
    {"new_decoder", new_decoder, METH_VARARGS, "Checks a decoder's weights and holds on to them."},
    {"new_adapter", new_adapter, METH_VARARGS, "Checks LoRA matrices against a decoder and holds on to them."},
    {"decode", decode, METH_VARARGS, "Runs new tokens through a decoder."},
    {NULL},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "lmkin's low-bit kernels.", -1, methods};
    supported_count = 0;
    for (size_t index = 0; index < sizeof all_kernels / sizeof *all_kernels; index++)
        if (all_kernels[index]->name && all_kernels[index]->is_supported())
            supported[supported_count++] = all_kernels[index];
    return PyModule_Create(&definition);
}

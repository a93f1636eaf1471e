/* The Python bindings. Data comes as buffers, and every size is checked against their lengths before a kernel runs. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "lowbit.h"

#define MAX_SIZE (1 << 26) /* of any one dimension: the product of two cannot overflow */
#define DECODER_CAPSULE "lmkin.lowbit.decoder"

static const Kernels *supported[3];
static size_t supported_count;

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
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

static int as_kernels(PyObject *object, const Kernels **kernels) {
    for (size_t index = 0; index < supported_count && PyUnicode_Check(object); index++)
        if (PyUnicode_CompareWithASCIIString(object, (*kernels = supported[index])->name) == 0) return true;
    return require(false, "this CPU does not have that instruction set");
}

/* Buffers that stay pinned until `release`. After one failure, further calls do nothing. */
typedef struct Pin {
    Py_buffer view;
    struct Pin *next;
} Pin;

enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

static void *pin(Pin **pins, PyObject *object, int use, const char *name, size_t rows, size_t columns, size_t item) {
    if (PyErr_Occurred() || (use & OPTIONAL && object == Py_None)) return NULL;
    Pin *new = malloc(sizeof *new);
    if (!new) return PyErr_NoMemory();
    if (PyObject_GetBuffer(object, &new->view, use & WRITE ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) {
        free(new);
        return NULL;
    }
    new->next = *pins;
    *pins = new;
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

/* A matrix is (format, rows, columns, tiles, bias or None). */
static Matrix pin_matrix(Pin **pins, PyObject *object) {
    Matrix matrix = {0};
    PyObject *tiles, *bias;
    if (PyErr_Occurred() || !PyArg_ParseTuple(object, "O&O&O&OO", as_format, &matrix.format, as_size, &matrix.rows,
                                              as_size, &matrix.columns, &tiles, &bias))
        return matrix;
    matrix.tiles = pin(pins, tiles, READ, "the weight", blocks_in(matrix.rows), tile_bytes(&matrix), 1);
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

typedef struct {
    Decoder decoder;
    Pin *pins;
    Layer layers[];
} PinnedDecoder;

/* Matrices that read the same inputs, and together have `rows` rows. Returns how many there are: 1 or `parts`. */
static size_t pin_group(Pin **pins, PyObject *tuple, size_t parts, size_t rows, size_t columns, Matrix *out) {
    if (PyErr_Occurred()) return 0;
    size_t count = PyTuple_Size(tuple), total = 0;
    if (!require(count == 1 || count == parts, "wrong number of matrices")) return 0;
    for (size_t index = 0; index < count; index++) {
        out[index] = pin_matrix(pins, PyTuple_GetItem(tuple, index));
        if (PyErr_Occurred()) return 0;
        total += out[index].rows;
        require(out[index].columns == columns, "a matrix has the wrong number of columns");
        require(block_bytes(out[index].format) == block_bytes(out->format) &&
                    out[index].format.uneven == out->format.uneven,
                "matrices with one input differ in format");
    }
    require(total == rows, "a matrix has the wrong number of rows");
    return count;
}

/* A layer is (attention norm, qkv, attention out, MLP norm, gate and up, down), with a tuple of matrices for each. */
static void pin_layer(Pin **pins, const Decoder *decoder, PyObject *object, Layer *layer) {
    PyObject *attention_norm, *qkv, *attention_out, *mlp_norm, *gate_up, *down;
    if (!PyArg_ParseTuple(object, "OOOOOO", &attention_norm, &qkv, &attention_out, &mlp_norm, &gate_up, &down)) return;
    size_t hidden = decoder->hidden, qkv_rows = (decoder->heads + 2 * decoder->kv_heads) * decoder->head_dim;
    Matrix mlp[2] = {0};
    layer->attention_norm = pin(pins, attention_norm, READ, "a norm", 1, hidden, sizeof(float));
    layer->mlp_norm = pin(pins, mlp_norm, READ, "a norm", 1, hidden, sizeof(float));
    layer->qkv_count = pin_group(pins, qkv, 3, qkv_rows, hidden, layer->qkv);
    pin_group(pins, attention_out, 1, hidden, decoder->heads * decoder->head_dim, &layer->attention_out);
    pin_group(pins, down, 1, hidden, decoder->mlp, &layer->down);
    bool fused = pin_group(pins, gate_up, 2, 2 * decoder->mlp, hidden, mlp) == 1;
    if (PyErr_Occurred()) return;
    layer->gate = mlp[0];
    layer->up = mlp[!fused];
    layer->up_row = fused ? decoder->mlp : 0;
    require(layer->gate.rows == layer->up.rows, "gate and up differ in size");
    require(!layer->gate.bias && !layer->up.bias, "gate and up cannot have a bias");
}

static void free_decoder(PyObject *capsule) {
    PinnedDecoder *pinned = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    release(pinned->pins);
    free(pinned);
}

static PyObject *new_decoder(PyObject *module, PyObject *args) {
    Decoder decoder = {0};
    size_t vocabulary;
    int interleaved;
    PyObject *slopes, *layers, *final_norm, *head;
    if (!PyArg_ParseTuple(args, "(O&O&O&O&O&O&O&)pfOO!OO", as_size, &vocabulary, as_size, &decoder.hidden, as_size,
                          &decoder.heads, as_size, &decoder.kv_heads, as_size, &decoder.head_dim, as_size, &decoder.mlp,
                          as_size, &decoder.rotary_dims, &interleaved, &decoder.norm_eps, &slopes, &PyTuple_Type,
                          &layers, &final_norm, &head) ||
        !require(decoder.hidden && decoder.heads && decoder.kv_heads && decoder.head_dim && decoder.mlp,
                 "a size is zero") ||
        !require(decoder.heads % decoder.kv_heads == 0, "the heads do not divide into groups") ||
        !require(decoder.rotary_dims % 2 == 0 && decoder.rotary_dims <= decoder.head_dim,
                 "wrong number of rotary dimensions"))
        return NULL;
    decoder.interleaved = interleaved;
    decoder.layer_count = PyTuple_Size(layers);
    PinnedDecoder *pinned = calloc(1, sizeof *pinned + decoder.layer_count * sizeof(Layer));
    if (!pinned) return PyErr_NoMemory();
    decoder.layers = pinned->layers;
    decoder.slopes = pin(&pinned->pins, slopes, OPTIONAL, "the slopes", 1, decoder.heads, sizeof(float));
    decoder.final_norm = pin(&pinned->pins, final_norm, READ, "a norm", 1, decoder.hidden, sizeof(float));
    pin_group(&pinned->pins, head, 1, vocabulary, decoder.hidden, &decoder.head);
    for (size_t index = 0; index < decoder.layer_count && !PyErr_Occurred(); index++)
        pin_layer(&pinned->pins, &decoder, PyTuple_GetItem(layers, index), &decoder.layers[index]);
    pinned->decoder = decoder;
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(pinned, DECODER_CAPSULE, free_decoder);
    if (!capsule) {
        release(pinned->pins);
        free(pinned);
    }
    return capsule;
}

static PyObject *decode(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads, cache_type;
    Step step = {0};
    PyObject *capsule, *caches, *hidden, *angles, *query_scales, *key_ranks, *logits;
    if (!PyArg_ParseTuple(args, "O&O&O(O&O&O&O&O&)iO!OOOOO", as_kernels, &kernels, as_threads, &threads, &capsule,
                          as_size, &step.batch, as_size, &step.length, as_size, &step.past, as_size, &step.capacity,
                          as_size, &step.kept, &cache_type, &PyTuple_Type, &caches, &hidden, &angles, &query_scales,
                          &key_ranks, &logits))
        return NULL;
    const PinnedDecoder *pinned = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    if (!pinned) return NULL;
    const Decoder *decoder = &pinned->decoder;
    if (!require(step.batch && step.length && step.kept <= step.length, "wrong number of tokens") ||
        !require(step.capacity % BLOCK == 0 && step.past + step.length <= step.capacity, "the cache is too small") ||
        !require(cache_type >= FLOAT32 && cache_type <= BFLOAT16, "unknown cache type") ||
        !require((size_t)PyTuple_Size(caches) == 2 * decoder->layer_count, "each layer needs keys and values"))
        return NULL;
    LayerCache *layer_caches = calloc(decoder->layer_count + 1, sizeof(LayerCache));
    if (!layer_caches) return PyErr_NoMemory();
    Pin *pins = NULL;
    size_t tokens = step.batch * step.length, heads = step.batch * decoder->kv_heads,
           item = cache_type == FLOAT32 ? 4 : 2;
    for (size_t index = 0; index < decoder->layer_count; index++) {
        layer_caches[index].keys = pin(&pins, PyTuple_GetItem(caches, 2 * index), WRITE, "the keys", heads,
                                       step.capacity * decoder->head_dim, item);
        layer_caches[index].values = pin(&pins, PyTuple_GetItem(caches, 2 * index + 1), WRITE, "the values", heads,
                                         step.capacity * blocks_in(decoder->head_dim) * BLOCK, item);
    }
    step.caches = layer_caches;
    step.cache_type = cache_type;
    step.hidden = pin(&pins, hidden, WRITE, "the embeddings", tokens, decoder->hidden, sizeof(float));
    step.angles = pin(&pins, angles, decoder->rotary_dims ? READ : OPTIONAL, "the angles", tokens,
                      decoder->rotary_dims / 2, sizeof(float));
    step.query_scales = pin(&pins, query_scales, OPTIONAL, "the query scales", 1, tokens, sizeof(float));
    step.key_ranks = pin(&pins, key_ranks, OPTIONAL, "the mask", step.batch, step.past + step.length, sizeof(float));
    step.logits = pin(&pins, logits, WRITE, "the logits", step.batch * step.kept, decoder->head.rows, sizeof(float));
    PyObject *result = RUN(pins, kernels->decode(decoder, &step, threads));
    free(layer_caches);
    return result;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU has, fastest first."},
    {"quantize", quantize, METH_VARARGS, "Floats to GGML blocks."},
    {"retile", retile_blocks, METH_VARARGS, "GGML blocks to tiles, or back."},
    {"expand", expand, METH_VARARGS, "Chosen rows of a matrix as floats."},
    {"linear", linear, METH_VARARGS, "Inputs times a transposed matrix, plus its bias."},
    {"new_decoder", new_decoder, METH_VARARGS, "Checks a decoder's weights and holds on to them."},
    {"decode", decode, METH_VARARGS, "Runs new tokens through a decoder."},
    {NULL},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "lmkin's low-bit kernels.", -1, methods};
    const Kernels *all[] = {
#if defined(__x86_64__)
        &avx512_kernels,
        &avx2_kernels,
#endif
        &portable_kernels,
    };
    supported_count = 0;
    for (size_t index = 0; index < sizeof all / sizeof *all; index++)
        if (all[index]->is_supported()) supported[supported_count++] = all[index];
    PyObject *module = PyModule_Create(&definition);
#ifdef _OPENMP
    bool threaded = true;
#else
    bool threaded = false;
#endif
    if (module && PyModule_AddObjectRef(module, "threaded", threaded ? Py_True : Py_False) < 0) Py_CLEAR(module);
    return module;
}

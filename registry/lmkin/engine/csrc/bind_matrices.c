/* The bindings for single matrices. */
#include "bindings.h"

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

/* A matrix is (block format or float type, rows, columns, data, bias or None). */
Matrix pin_matrix(Pin **pins, PyObject *object) {
    Matrix matrix = {0};
    PyObject *kind, *data, *bias;
    if (!PARSE(object, "OO&O&OO", &kind, SIZE(matrix.rows), SIZE(matrix.columns), &data, &bias)) return matrix;
    matrix.in_floats = !PyTuple_Check(kind);
    if (matrix.in_floats && as_float_type(kind, &matrix.type))
        matrix.data = pin(pins, data, READ, "the weight", matrix.rows, matrix.columns, float_bytes(matrix.type));
    if (!matrix.in_floats && as_format(kind, &matrix.format))
        matrix.data = pin(pins, data, READ, "the weight", tiles_in(matrix.rows), tile_bytes(&matrix), 1);
    matrix.bias = pin(pins, bias, OPTIONAL, "the bias", 1, matrix.rows, sizeof(float));
    return matrix;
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
    uint8_t *tiled = pin(&pins, tiles, to_tiles ? WRITE : READ, "the tiles", tiles_in(rows) * TILE_ROWS, row_bytes, 1);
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

PyMethodDef matrix_methods[] = {
    {"quantize", quantize, METH_VARARGS, "Floats to GGML blocks."},
    {"retile", retile_blocks, METH_VARARGS, "GGML blocks to tiles, or back."},
    {"expand", expand, METH_VARARGS, "Chosen rows of a matrix as floats."},
    {"linear", linear, METH_VARARGS, "Inputs times a transposed matrix, plus its bias."},
    {NULL},
};

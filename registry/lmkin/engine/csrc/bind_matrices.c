/* The bindings for single matrices. */
#include "bindings.h"

static int as_format(PyObject *object, FormatId *format) {
    for (*format = 0; *format < FORMAT_COUNT && PyUnicode_Check(object); ++*format)
        if (PyUnicode_CompareWithASCIIString(object, FORMATS[*format].name) == 0) return true;
    return require(false, "unknown block format");
}

/* Only a block of 32 may be left partly unused. */
static bool fills_blocks(FormatId format, size_t columns) {
    size_t values = FORMATS[format].values;
    return require(values == BLOCK || columns % values == 0, "the columns are not whole blocks");
}

/* Blocks are (format, grid or None, order or None). */
static void pin_blocks(Pin **pins, PyObject *kind, PyObject *data, Matrix *matrix) {
    PyObject *grid, *order;
    if (!PARSE(kind, "O&OO", as_format, &matrix->format, &grid, &order) ||
        !fills_blocks(matrix->format, matrix->columns))
        return;
    size_t entries = FORMATS[matrix->format].grid_size;
    matrix->data = pin(pins, data, READ, "the weight", tiles_in(matrix->rows), tile_bytes(matrix), 1);
    matrix->grid = pin(pins, grid, entries ? READ : OPTIONAL, "the grid", 1, entries, sizeof(uint32_t));
    matrix->order = pin(pins, order, OPTIONAL, "the order", 1, matrix->columns, sizeof(uint32_t));
    uint32_t last = 0;
    for (size_t column = 0; matrix->order && column < matrix->columns; column++)
        last = larger(last, matrix->order[column]);
    require(!last || last < matrix->columns, "the order names an input that there is not");
}

static int as_float_type(PyObject *object, FloatType *type) {
    size_t number;
    if (!as_size(object, &number) || !require(number <= BFLOAT16, "unknown float type")) return false;
    *type = number;
    return true;
}

/* A matrix is (blocks or float type, rows, columns, data, bias or None). */
Matrix pin_matrix(Pin **pins, PyObject *object) {
    Matrix matrix = {0};
    PyObject *kind, *data, *bias;
    if (!PARSE(object, "OO&O&OO", &kind, SIZE(matrix.rows), SIZE(matrix.columns), &data, &bias)) return matrix;
    matrix.in_floats = !PyTuple_Check(kind);
    if (matrix.in_floats && as_float_type(kind, &matrix.type))
        matrix.data = pin(pins, data, READ, "the weight", matrix.rows, matrix.columns, float_bytes(matrix.type));
    if (!matrix.in_floats) pin_blocks(pins, kind, data, &matrix);
    matrix.bias = pin(pins, bias, OPTIONAL, "the bias", 1, matrix.rows, sizeof(float));
    return matrix;
}

static PyObject *quantize(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads;
    FormatId format;
    size_t rows, row_blocks;
    PyObject *values, *blocks;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&OO", as_kernels, &kernels, as_threads, &threads, as_format, &format, as_size,
                          &rows, as_size, &row_blocks, &values, &blocks))
        return NULL;
    Pin *pins = NULL;
    require(FORMATS[format].bits, "the kernels cannot round to this format");
    const float *source = pin(&pins, values, READ, "the input", rows, row_blocks * BLOCK, sizeof(float));
    uint8_t *target = pin(&pins, blocks, WRITE, "the output", rows, row_blocks * FORMATS[format].bytes, 1);
    return RUN(pins, (kernels->quantize(FORMATS[format], source, rows * row_blocks, target, threads), true));
}

static PyObject *round_panel(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    int threads;
    Panel panel;
    PyObject *trials, *codebook, *wanted, *units, *shares, *cost, *places, *owed, *chosen, *found;
    if (!PyArg_ParseTuple(args, "O&O&(O&pp(ff)(ff)O&OOp)O&O&OOOOOOOO", as_kernels, &kernels, as_threads, &threads,
                          SIZE(panel.group), &panel.has_minimum, &panel.uneven, panel.levels, panel.levels + 1,
                          panel.multiples, panel.multiples + 1, SIZE(panel.trial_count), &trials, &codebook,
                          &panel.even_signs, SIZE(panel.rows), SIZE(panel.columns), &wanted, &units, &shares, &cost,
                          &places, &owed, &chosen, &found))
        return NULL;
    size_t rows = panel.rows, columns = panel.columns;
    bool fits = (panel.group == 16 || panel.group == BLOCK) && columns <= MAX_PANEL && columns % panel.group == 0;
    fits &= codebook == Py_None || panel.group == BLOCK;
    if (!require(fits && panel.trial_count, "the panel is not one of whole groups, or has no trials")) return NULL;
    Pin *pins = NULL;
    int feedback = shares == Py_None ? OPTIONAL : READ;
    panel.trials = pin(&pins, trials, READ, "the trials", panel.trial_count, 2, sizeof(float));
    panel.codebook = pin(&pins, codebook, OPTIONAL, "the codebook", 1, 64, sizeof(uint64_t));
    panel.wanted = pin(&pins, wanted, READ, "the input", rows, columns, sizeof(float));
    panel.units = pin(&pins, units, OPTIONAL, "the units", rows, columns / panel.group * 2, sizeof(float));
    panel.shares = pin(&pins, shares, feedback, "the shares", columns, columns, sizeof(float));
    panel.cost = pin(&pins, cost, feedback, "the cost", 1, columns, sizeof(float));
    panel.places = pin(&pins, places, feedback, "the places", 1, columns, 1);
    panel.owed = pin(&pins, owed, feedback | WRITE, "what is owed", rows, columns, sizeof(float));
    panel.chosen = pin(&pins, chosen, WRITE, "the levels", rows, columns, 1);
    panel.found = pin(&pins, found, WRITE, "the scales", rows, columns / panel.group * 3, sizeof(float));
    return RUN(pins, (kernels->round_panel(&panel, threads), true));
}

static PyObject *retile_blocks(PyObject *module, PyObject *args) {
    int threads, to_tiles;
    FormatId format;
    size_t rows, columns;
    PyObject *blocks, *tiles;
    if (!PyArg_ParseTuple(args, "O&O&O&O&OOp", as_threads, &threads, as_format, &format, as_size, &rows, as_size,
                          &columns, &blocks, &tiles, &to_tiles) ||
        !fills_blocks(format, columns))
        return NULL;
    Pin *pins = NULL;
    size_t size = row_bytes(format, columns);
    uint8_t *plain = pin(&pins, blocks, to_tiles ? READ : WRITE, "the blocks", rows, size, 1);
    uint8_t *tiled = pin(&pins, tiles, to_tiles ? WRITE : READ, "the tiles", tiles_in(rows) * TILE_ROWS, size, 1);
    return RUN(pins, (retile(format, plain, tiled, rows, columns, to_tiles, threads), true));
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
    {"round_panel", round_panel, METH_VARARGS, "Floats to levels and scales, with error feedback."},
    {"retile", retile_blocks, METH_VARARGS, "GGML blocks to tiles, or back."},
    {"expand", expand, METH_VARARGS, "Chosen rows of a matrix as floats."},
    {"linear", linear, METH_VARARGS, "Inputs times a transposed matrix, plus its bias."},
    {NULL},
};

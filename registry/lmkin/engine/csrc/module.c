/* The Python module, and the checks that all its bindings use. */
#include "bindings.h"

#include <stdlib.h>

static const Kernels *const all_kernels[] = ALL_KERNELS;
static const Kernels *supported[sizeof all_kernels / sizeof *all_kernels];
static size_t supported_count;

bool require(bool condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

int as_size(PyObject *object, size_t *size) {
    *size = PyLong_AsSize_t(object);
    PyErr_Clear();
    return require(*size <= MAX_SIZE, "a size is not an integer from 0 to 2^26");
}

int as_threads(PyObject *object, int *threads) {
    size_t count;
    if (!as_size(object, &count) || !require(count > 0, "at least one thread is needed")) return false;
    *threads = (int)smaller(count, MAX_THREADS);
    return true;
}

int as_kernels(PyObject *object, const Kernels **kernels) {
    for (size_t index = 0; index < supported_count && PyUnicode_Check(object); index++)
        if (PyUnicode_CompareWithASCIIString(object, (*kernels = supported[index])->name) == 0) return true;
    return require(false, "this CPU does not have that instruction set");
}

Pin *new_pin(Pin **pins, size_t bytes) {
    if (PyErr_Occurred()) return NULL;
    Pin *new = calloc(1, sizeof *new + bytes);
    if (!new) return (Pin *)PyErr_NoMemory();
    new->next = *pins;
    return *pins = new;
}

void *reserve(Pin **pins, size_t count, size_t size) {
    Pin *new = new_pin(pins, count * size);
    return new ? new->memory : NULL;
}

Buffer pin_buffer(Pin **pins, PyObject *object, int use, const char *name, size_t alignment) {
    Pin *new = new_pin(pins, 0);
    if (!new || PyObject_GetBuffer(object, &new->view, use & WRITE ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
        return (Buffer){0};
    if (new->view.len && (uintptr_t) new->view.buf % alignment)
        PyErr_Format(PyExc_ValueError, "%s is not aligned", name);
    return (Buffer){new->view.buf, new->view.len};
}

void *pin(Pin **pins, PyObject *object, int use, const char *name, size_t rows, size_t columns, size_t item) {
    if (use & OPTIONAL && object == Py_None) return NULL;
    Buffer buffer = pin_buffer(pins, object, use, name, item);
    if (PyErr_Occurred()) return NULL;
    size_t bytes;
    if (__builtin_mul_overflow(rows, columns, &bytes) || __builtin_mul_overflow(bytes, item, &bytes) ||
        bytes != buffer.bytes)
        return PyErr_Format(PyExc_ValueError, "%s has %zu bytes, not %zu x %zu x %zu", name, buffer.bytes, rows,
                            columns, item);
    return buffer.data;
}

void release(Pin *pins) {
    for (Pin *next; pins; pins = next) {
        next = pins->next;
        PyBuffer_Release(&pins->view);
        free(pins);
    }
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(supported_count);
    for (size_t index = 0; names && index < supported_count; index++)
        PyTuple_SetItem(names, index, PyUnicode_FromString(supported[index]->name));
    return names;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this CPU has, fastest first."},
    {NULL},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "lmkin's low-bit kernels.", -1, methods};
    supported_count = 0;
    for (size_t index = 0; index < sizeof all_kernels / sizeof *all_kernels; index++)
        if (all_kernels[index]->name && all_kernels[index]->is_supported())
            supported[supported_count++] = all_kernels[index];
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, matrix_methods) || PyModule_AddFunctions(module, network_methods)))
        Py_CLEAR(module);
    return module;
}

/* What the Python bindings share. Data comes as buffers, and every size is checked against their lengths before a
   kernel runs. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "lowbit.h"

#define MAX_SIZE (1 << 26) /* of any one dimension: the product of two cannot overflow */

/* Sets a ValueError, unless there is an error already. */
bool require(bool condition, const char *message);

/* Converters for PyArg_ParseTuple's "O&". */
int as_size(PyObject *object, size_t *size);
int as_threads(PyObject *object, int *threads);
int as_kernels(PyObject *object, const Kernels **kernels);
#define SIZE(place) as_size, &(place)
#define PARSE(...) (!PyErr_Occurred() && PyArg_ParseTuple(__VA_ARGS__))

/* A buffer that stays pinned, or memory that stays reserved, until `release`. After one failure, further calls do
   nothing. */
typedef struct Pin {
    Py_buffer view;
    struct Pin *next;
    max_align_t memory[];
} Pin;

enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

Pin *new_pin(Pin **pins, size_t bytes);
void *reserve(Pin **pins, size_t count, size_t size); /* zeros */
Buffer pin_buffer(Pin **pins, PyObject *object, int use, const char *name, size_t alignment);
void *pin(Pin **pins, PyObject *object, int use, const char *name, size_t rows, size_t columns, size_t item);
void release(Pin *pins);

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

/* bind_matrices.c */
Matrix pin_matrix(Pin **pins, PyObject *object);
extern PyMethodDef matrix_methods[];

/* fields.c */

/* A matrix that an adapter may update. */
typedef struct {
    size_t rows, columns;
} Place;

struct Fields {
    Pin **pins;
    PyObject *unread; /* a copy of the dict, from which reading takes keys */
    Place *places;    /* filled in as their matrices are read */
    size_t place_count;
};

/* The fields of `dict`, with the pins and places of `outer`. */
Fields open_fields(Fields outer, PyObject *dict);
void close_fields(Fields *fields);
/* A borrowed reference. None after an error. */
PyObject *read_object(Fields *fields, const char *name);
/* The same for a tuple, whose length is 0 after an error. */
PyObject *read_tuple(Fields *fields, const char *name, size_t *length);

/* bind_network.c */
extern PyMethodDef network_methods[];

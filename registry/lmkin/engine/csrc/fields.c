/* The `Fields` of network.h, read from a dict. */
#include "bindings.h"

bool expect(Fields *fields, bool condition, const char *message) {
    return require(condition, message) && !PyErr_Occurred();
}

void *keep(Fields *fields, size_t count, size_t size) { return reserve(fields->pins, count, size); }

Fields open_fields(Fields outer, PyObject *dict) {
    outer.unread = expect(&outer, dict && PyDict_Check(dict), "a description is not a dict") ? PyDict_Copy(dict) : NULL;
    return outer;
}

void close_fields(Fields *fields) {
    PyObject *name;
    if (!PyErr_Occurred() && PyDict_Next(fields->unread, &(Py_ssize_t){0}, &name, NULL))
        PyErr_Format(PyExc_ValueError, "the kernels have no use for %S", name);
    Py_XDECREF(fields->unread);
}

bool has_layer(Fields *fields, const char *name) {
    return !PyErr_Occurred() && PyDict_GetItemString(fields->unread, name);
}

/* The original dict keeps the value alive. */
PyObject *read_object(Fields *fields, const char *name) {
    if (PyErr_Occurred()) return Py_None;
    PyObject *value = PyDict_GetItemString(fields->unread, name);
    if (!value) PyErr_Format(PyExc_ValueError, "%s is missing", name);
    return value && PyDict_DelItemString(fields->unread, name) == 0 ? value : Py_None;
}

PyObject *read_tuple(Fields *fields, const char *name, size_t *length) {
    PyObject *tuple = read_object(fields, name);
    *length = expect(fields, PyTuple_Check(tuple), "a list is not a tuple") ? PyTuple_Size(tuple) : 0;
    return tuple;
}

size_t read_count(Fields *fields, const char *name) {
    PyObject *value = read_object(fields, name);
    size_t count;
    return value != Py_None && as_size(value, &count) ? count : 0;
}

size_t read_size(Fields *fields, const char *name) {
    size_t size = read_count(fields, name);
    if (!size && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%s is zero", name);
    return size;
}

bool read_flag(Fields *fields, const char *name) { return PyObject_IsTrue(read_object(fields, name)) > 0; }

float read_number(Fields *fields, const char *name) {
    PyObject *value = read_object(fields, name);
    return PyErr_Occurred() ? 0 : PyFloat_AsDouble(value);
}

size_t read_choice(Fields *fields, const char *name, const char *const *choices) {
    PyObject *value = read_object(fields, name);
    for (size_t index = 0; choices[index] && PyUnicode_Check(value); index++)
        if (PyUnicode_CompareWithASCIIString(value, choices[index]) == 0) return index;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "the kernels do not know the %s %R", name, value);
    return 0;
}

const float *read_floats(Fields *fields, const char *name, size_t count) {
    return pin(fields->pins, read_object(fields, name), OPTIONAL, name, 1, count, sizeof(float));
}

const float *read_vector(Fields *fields, const char *role, size_t count, bool needed) {
    return needed || has_layer(fields, role)
               ? pin(fields->pins, read_object(fields, role), READ, role, 1, count, sizeof(float))
               : NULL;
}

/* A norm is (weight, bias or None, epsilon). */
Norm read_norm(Fields *fields, const char *role, size_t size) {
    Norm norm = {0};
    PyObject *weight, *bias, *tuple = has_layer(fields, role) ? read_object(fields, role) : NULL;
    if (!tuple || !PARSE(tuple, "OOf", &weight, &bias, &norm.eps)) return norm;
    norm.weight = pin(fields->pins, weight, READ, role, 1, size, sizeof(float));
    norm.bias = pin(fields->pins, bias, OPTIONAL, role, 1, size, sizeof(float));
    return norm;
}

/* A linear layer is (matrix, its place in an adapter). */
static Matrix read_matrix(Fields *fields, Role role, size_t columns, size_t *place) {
    PyObject *object, *tuple = read_object(fields, role.name);
    if (!PARSE(tuple, "OO&", &object, SIZE(*place))) return (Matrix){0};
    Matrix matrix = pin_matrix(fields->pins, object);
    if (!PyErr_Occurred() && (matrix.rows != role.rows || matrix.columns != columns))
        PyErr_Format(PyExc_ValueError, "%s is %zu x %zu, not %zu x %zu", role.name, matrix.rows, matrix.columns,
                     role.rows, columns);
    if (*place && expect(fields, *place < fields->place_count && !fields->places[*place].rows, "a place is not free"))
        fields->places[*place] = (Place){matrix.rows, matrix.columns};
    return matrix;
}

Projection read_projection(Fields *fields, const Role *roles, size_t count, size_t columns) {
    if (!expect(fields, count <= MAX_MATRICES, "too many matrices read one input")) return (Projection){0};
    Projection projection = {.count = count > 1 && has_layer(fields, roles[1].name) ? count : 1};
    for (size_t index = 0; index < count; index++) projection.rows += roles[index].rows;
    for (size_t index = 0; index < projection.count; index++) {
        Role role = {roles[index].name, projection.count == 1 ? projection.rows : roles[index].rows};
        projection.matrices[index] = read_matrix(fields, role, columns, &projection.places[index]);
        require(!projection.places[index] == !projection.places[0], "only some matrices of one input have a place");
    }
    return projection;
}

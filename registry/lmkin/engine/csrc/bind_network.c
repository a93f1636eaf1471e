/* The bindings for a whole decoder: its description, its adapters and its steps. */
#include "bindings.h"

#define DECODER_CAPSULE "lmkin.engine.decoder"
#define ADAPTER_CAPSULE "lmkin.engine.adapter"

typedef struct {
    Decoder decoder;
    const Kernels *kernels; /* those that its parts belong to */
    Place *places;
    size_t place_count, buffer_count;
} CheckedDecoder;

typedef struct {
    Adapter adapter;
    const CheckedDecoder *decoder; /* the one that it was checked against */
} CheckedAdapter;

static void free_capsule(PyObject *capsule) { release(PyCapsule_GetContext(capsule)); }

/* Hands the pins to a capsule, or releases them if a check failed. */
static PyObject *new_capsule(Pin *pins, void *content, const char *name) {
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(content, name, free_capsule);
    if (capsule) PyCapsule_SetContext(capsule, pins);
    else release(pins);
    return capsule;
}

/* Goes through the dicts in a tuple, each as the Fields `item`. */
#define FOR_EACH(item, index, fields, tuple, count)                                                                    \
    for (size_t index = 0; index < (count) && !PyErr_Occurred(); index++)                                              \
        for (Fields opened = open_fields(fields, PyTuple_GetItem(tuple, index)), *item = &opened; item;                \
             close_fields(item), item = NULL)

static void read_rotary(Fields *fields, Rotary *rotary) {
    rotary->dims = read_size(fields, "dims");
    rotary->interleaved = read_flag(fields, "interleaved");
    rotary->amplitude = read_number(fields, "amplitude");
    require(rotary->dims % 2 == 0, "rotary dimensions come in pairs");
}

static void read_part(Fields *fields, CheckedDecoder *checked, Part *part) {
    PyObject *name = read_object(fields, "kind");
    for (const PartKind *const *kind = checked->kernels->part_kinds; *kind && PyUnicode_Check(name); kind++)
        if (PyUnicode_CompareWithASCIIString(name, (*kind)->name) == 0) part->kind = *kind;
    part->norm = read_norm(fields, "norm", checked->decoder.hidden);
    part->block_scale = read_vector(fields, "block_scale", 1, false);
    part->post_norm = read_norm(fields, "post_norm", checked->decoder.hidden);
    if (!require(part->kind, "unknown kind of part") || !(part->settings = keep(fields, 1, part->kind->settings_size)))
        return;
    part->first_buffer = checked->buffer_count;
    checked->buffer_count += part->buffer_count = part->kind->read(fields, &checked->decoder, part->settings);
}

static PyObject *new_decoder(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    PyObject *description;
    if (!PARSE(args, "O&O", as_kernels, &kernels, &description)) return NULL;
    Pin *pins = NULL;
    CheckedDecoder *checked = reserve(&pins, 1, sizeof *checked);
    if (!checked) return NULL;
    checked->kernels = kernels;
    Fields fields = open_fields((Fields){&pins}, description);
    checked->place_count = fields.place_count = read_size(&fields, "places");
    checked->places = fields.places = keep(&fields, fields.place_count, sizeof(Place));

    Decoder *decoder = &checked->decoder;
    decoder->hidden = read_size(&fields, "hidden_size");
    decoder->residual_scale = read_number(&fields, "residual_scale");
    decoder->logit_softcap = read_number(&fields, "logit_softcap");
    decoder->layer_width = read_count(&fields, "layer_width");
    decoder->final_norm = read_norm(&fields, "final_norm", decoder->hidden);
    require(decoder->final_norm.weight, "the final norm is missing");
    decoder->head = read_projection(&fields, &(Role){"head", read_size(&fields, "vocab_size")}, 1, decoder->hidden);
    PyObject *rotaries = read_tuple(&fields, "rotaries", &decoder->rotary_count);
    decoder->rotaries = keep(&fields, decoder->rotary_count, sizeof(Rotary));
    FOR_EACH (item, index, fields, rotaries, decoder->rotary_count) read_rotary(item, &decoder->rotaries[index]);
    PyObject *parts = read_tuple(&fields, "parts", &decoder->part_count);
    decoder->parts = keep(&fields, decoder->part_count, sizeof(Part));
    FOR_EACH (item, index, fields, parts, decoder->part_count) read_part(item, checked, &decoder->parts[index]);
    close_fields(&fields);
    return new_capsule(pins, checked, DECODER_CAPSULE);
}

static void read_update(Fields *fields, CheckedAdapter *checked) {
    size_t place = read_size(fields, "place");
    Update update = {pin_matrix(fields->pins, read_object(fields, "a")),
                     pin_matrix(fields->pins, read_object(fields, "b")), read_number(fields, "scale")};
    if (!expect(fields, place < checked->decoder->place_count, "an update is for a matrix that can have none")) return;
    Place shape = checked->decoder->places[place];
    require(update.a.in_floats && update.b.in_floats && update.a.columns == shape.columns &&
                update.b.columns == update.a.rows && update.b.rows == shape.rows,
            "an update does not fit its matrix");
    checked->adapter.updates[place] = update;
    checked->adapter.rank = larger(checked->adapter.rank, update.a.rows);
}

static PyObject *new_adapter(PyObject *module, PyObject *args) {
    PyObject *capsule, *updates;
    if (!PARSE(args, "OO!", &capsule, &PyTuple_Type, &updates)) return NULL;
    const CheckedDecoder *decoder = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    Pin *pins = NULL, *holder = new_pin(&pins, sizeof(CheckedAdapter));
    if (!holder) return NULL;
    holder->view.obj = Py_NewRef(capsule); /* so that no other decoder can come to have its address */
    CheckedAdapter *checked = (CheckedAdapter *)holder->memory;
    *checked = (CheckedAdapter){{0, reserve(&pins, decoder->place_count, sizeof(Update))}, decoder};
    FOR_EACH (item, index, (Fields){&pins}, updates, (size_t)PyTuple_Size(updates)) read_update(item, checked);
    return new_capsule(pins, checked, ADAPTER_CAPSULE);
}

static void read_state(Fields *fields, const CheckedDecoder *checked, Sequence *sequence) {
    size_t count;
    PyObject *buffers = read_tuple(fields, "buffers", &count);
    require(count == checked->buffer_count, "the cache has the wrong number of buffers");
    sequence->buffers = keep(fields, count, sizeof(Buffer));
    for (size_t index = 0; index < count && !PyErr_Occurred(); index++)
        sequence->buffers[index] =
            pin_buffer(fields->pins, PyTuple_GetItem(buffers, index), WRITE, "the cache", sizeof(float));
    for (size_t index = 0; index < checked->decoder.part_count && !PyErr_Occurred(); index++) {
        const Part *part = &checked->decoder.parts[index];
        if (part->buffer_count)
            require(part->kind->fits(part->settings, sequence, sequence->buffers + part->first_buffer),
                    "the cache is too small, or of another shape");
    }
}

static void read_sequence(Fields *fields, const CheckedDecoder *checked, Sequence *sequence) {
    static const char *const float_types[] = {"float32", "float16", "bfloat16", NULL};
    sequence->past = read_count(fields, "past");
    sequence->length = read_size(fields, "length");
    sequence->wanted = read_count(fields, "wanted");
    sequence->cache_type = read_choice(fields, "cache_type", float_types);
    sequence->key_ranks = read_floats(fields, "key_ranks", sequence->past + sequence->length);
    require(sequence->wanted <= sequence->length, "more logits are wanted than there are tokens");
    read_state(fields, checked, sequence);
    PyObject *capsule = read_object(fields, "adapter");
    if (capsule == Py_None) return;
    const CheckedAdapter *adapter = PyCapsule_GetPointer(capsule, ADAPTER_CAPSULE);
    if (require(adapter && adapter->decoder == checked, "the adapter is another decoder's"))
        sequence->adapter = &adapter->adapter;
}

static float *read_rows(Fields *fields, const char *name, int use, size_t rows, size_t columns) {
    return pin(fields->pins, read_object(fields, name), use, name, rows, columns, sizeof(float));
}

static PyObject *decode(PyObject *module, PyObject *args) {
    int threads;
    PyObject *capsule, *description;
    if (!PARSE(args, "O&OO", as_threads, &threads, &capsule, &description)) return NULL;
    const CheckedDecoder *checked = PyCapsule_GetPointer(capsule, DECODER_CAPSULE);
    if (!checked) return NULL;
    const Decoder *decoder = &checked->decoder;
    Pin *pins = NULL;
    Fields fields = open_fields((Fields){&pins}, description);
    Step step = {0};
    PyObject *sequences = read_tuple(&fields, "sequences", &step.sequence_count);
    step.sequences = keep(&fields, step.sequence_count, sizeof(Sequence));
    FOR_EACH (item, index, fields, sequences, step.sequence_count) {
        read_sequence(item, checked, &step.sequences[index]);
        step.tokens += step.sequences[index].length;
        step.wanted += step.sequences[index].wanted;
    }
    size_t count;
    PyObject *positions = read_tuple(&fields, "positions", &count);
    require(count == decoder->rotary_count, "each rotary needs its positions");
    step.positions = keep(&fields, count, sizeof(Positions));
    FOR_EACH (item, index, fields, positions, count) {
        step.positions[index].angles = read_rows(item, "angles", READ, step.tokens, decoder->rotaries[index].dims / 2);
        step.positions[index].query_scales = read_floats(item, "query_scales", step.tokens);
    }
    step.hidden = read_rows(&fields, "hidden", WRITE, step.tokens, decoder->hidden);
    step.layer_inputs =
        read_rows(&fields, "layer_inputs", decoder->layer_width ? WRITE : OPTIONAL, step.tokens, decoder->layer_width);
    step.head_inputs = read_rows(&fields, "head_inputs", WRITE | OPTIONAL, step.wanted, decoder->hidden);
    step.logits = read_rows(&fields, "logits", WRITE, step.wanted, decoder->head.rows);
    close_fields(&fields);
    return RUN(pins, checked->kernels->decode(decoder, &step, threads));
}

PyMethodDef network_methods[] = {
    {"new_decoder", new_decoder, METH_VARARGS, "Checks a decoder's weights and holds on to them."},
    {"new_adapter", new_adapter, METH_VARARGS, "Checks LoRA matrices against a decoder and holds on to them."},
    {"decode", decode, METH_VARARGS, "Runs new tokens through a decoder."},
    {NULL},
};

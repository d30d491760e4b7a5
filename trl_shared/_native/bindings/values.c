/* Python bindings for values outside a ring, which values/values.h explains. */
#include "bindings/module.h" /* first, as it includes Python.h */

#include <errno.h>

static const char VALUES[] = "trl_shared.values", PILE[] = "trl_shared.pile";

/* Returns a capsule of zeroed memory. */
static PyObject *new_capsule(size_t bytes, const char *name, PyCapsule_Destructor destructor) {
    void *memory = PyMem_Calloc(1, bytes);
    PyObject *capsule = memory ? PyCapsule_New(memory, name, destructor) : PyErr_NoMemory();
    if (!capsule) PyMem_Free(memory);
    return capsule;
}

static void free_pile(PyObject *capsule) {
    Pile *pile = PyCapsule_GetPointer(capsule, PILE);
    pile_free(pile);
    PyMem_Free(pile);
}

static void free_values(PyObject *capsule) {
    Values *values = PyCapsule_GetPointer(capsule, VALUES);
    pile_free(&values->pile);
    PyMem_Free(values);
}

PyObject *new_pile(PyObject *Py_UNUSED(module), PyObject *args) {
    uintptr_t room = 0;
    size_t bytes = 0, most = 0;
    int borrows = false;
    if (!PyArg_ParseTuple(args, "|kkpk", &room, &bytes, &borrows, &most)) return NULL;
    PyObject *capsule = new_capsule(sizeof(Pile), PILE, free_pile);
    if (capsule)
        *(Pile *)PyCapsule_GetPointer(capsule, PILE) =
            (Pile){.room = (char *)room, .room_bytes = bytes, .most = most, .borrows = borrows};
    return capsule;
}

PyObject *pile_size(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Pile *pile = PyCapsule_GetPointer(capsule, PILE);
    return pile ? PyLong_FromSize_t(atomic_load(&pile->wanted)) : NULL;
}

PyObject *rebase(PyObject *Py_UNUSED(module), PyObject *args) {
    uintptr_t address, from, to;
    size_t count, size, total = 0;
    if (!PyArg_ParseTuple(args, "kkkkk", &address, &count, &from, &to, &size)) return NULL;
    if (!rebase_extents((Extent *)address, count, from, to, size, &total))
        return PyErr_Format(PyExc_ValueError, "a value lies outside the %zu bytes of all", size);
    return PyLong_FromSize_t(total);
}

int pile_or_none(PyObject *object, Pile **pile) {
    *pile = object == Py_None ? NULL : PyCapsule_GetPointer(object, PILE);
    return object == Py_None || *pile;
}

int values_or_none(PyObject *object, Values **values) {
    *values = object == Py_None ? NULL : PyCapsule_GetPointer(object, VALUES);
    return object == Py_None || *values;
}

int codec_from(PyObject *tuple, Codec *codec) {
    return PyArg_ParseTuple(tuple, "kkkkk", &codec->extents, &codec->flags, &codec->stack,
                            &codec->frame, &codec->runs);
}

PyObject *use_lz4(PyObject *Py_UNUSED(module), PyObject *args) {
    uintptr_t compress, decompress;
    if (!PyArg_ParseTuple(args, "kk", &compress, &decompress)) return NULL;
    lz4_compress = (Lz4 *)compress;
    lz4_decompress = (Lz4 *)decompress;
    return Py_BuildValue("");
}

/* Returns false with a Python error set. */
static bool add_sources(Values *values, PyObject *list) {
    values->source_count = (size_t)PyList_Size(list);
    values->sources = pile_add(&values->pile, values->source_count * sizeof(ValueSource));
    if (!values->sources) return PyErr_NoMemory();
    for (size_t s = 0; s < values->source_count; s++) {
        ValueSource *source = &values->sources[s];
        uintptr_t address;
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)s), "kO&k", &source->column,
                              codec_from, &source->codec, &address))
            return false;
        source->rows = (const char *)address;
    }
    return true;
}

static PyObject *encode_into(Values *values, PyObject *sources, bool encoded) {
    if (!add_sources(values, sources)) return NULL;
    size_t width = 0;
    for (size_t s = 0; s < values->source_count; s++)
        width += coded_width(&values->sources[s].codec, false);

    PyThreadState *thread = unlock_for(values->rows * width);
    bool is_done = encode_values(values, encoded);
    relock(thread);
    if (is_done) return PyLong_FromUnsignedLong(values->bytes);
    if (errno == ENOMEM) return PyErr_NoMemory();
    return PyErr_Format(PyExc_ValueError, "an encoded frame does not have its column's size");
}

PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sources;
    uint64_t rows;
    int encoded;
    if (!PyArg_ParseTuple(args, "O!kp", &PyList_Type, &sources, &rows, &encoded)) return NULL;
    PyObject *capsule = new_capsule(sizeof(Values), VALUES, free_values);
    if (!capsule) return NULL;
    Values *values = PyCapsule_GetPointer(capsule, VALUES);
    values->rows = rows;
    return Py_BuildValue("NN", capsule, encode_into(values, sources, encoded));
}

PyObject *join(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *list;
    uintptr_t data;
    if (!PyArg_ParseTuple(args, "OO!k", &capsule, &PyList_Type, &list, &data)) return NULL;
    Values *values = PyCapsule_GetPointer(capsule, VALUES);
    uint64_t *targets = values ? words_from(list, values->source_count) : NULL;
    if (!targets) return NULL;

    PyThreadState *thread = unlock_for(values->bytes);
    join_values(values, (char *)data);
    for (size_t s = 0; s < values->source_count; s++)
        write_extents(values, &values->sources[s], (Extent *)targets[s]);
    relock(thread);
    PyMem_Free(targets);
    return Py_BuildValue("");
}

PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Codec codec;
    uintptr_t from, to;
    size_t count;
    if (!PyArg_ParseTuple(args, "O&kkk", codec_from, &codec, &from, &count, &to)) return NULL;
    Decoder decoder = {0};
    PyThreadState *thread = unlock_for(count * codec.frame);
    bool is_done = decode_arrays(&decoder, &codec, (const Extent *)from, count, (char *)to);
    bool has_memory = is_done || errno != ENOMEM;
    pile_free(&decoder.scratch);
    relock(thread);
    return has_memory ? PyBool_FromLong(is_done) : PyErr_NoMemory();
}

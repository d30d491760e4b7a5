/* The fast path of a uniform `sample`: allocates a batch, draws its slots and reads it in one call.
 * core.pyi has the details. Everything specific to torch and TensorDict is passed in as
 * arguments. */
#include "bindings/task.h" /* first, as it includes Python.h */

#include <string.h>

#include "sampling/queue.h"

typedef struct {
    PyObject *address_of, *randomize, *new_object, *wrapped;
    const Table *table; /* if given, `addresses` are in its order */
    size_t columns; /* of the template's schema; the slots and the generations follow them */
    char **addresses;
    PyObject *slots; /* borrowed from the batch */
} Maker;

static PyObject *dict_name;

static PyObject *make_like(Maker *maker, PyObject *model);

static PyObject *make_tensor(Maker *maker, PyObject *leaf) {
    size_t column = PyLong_AsSize_t(PyTuple_GetItem(leaf, 0));
    if (column >= maker->columns + 2) return PyErr_Format(PyExc_ValueError, "no such column");
    PyObject *tensor = PyObject_CallNoArgs(PyTuple_GetItem(leaf, 1));
    PyObject *address =
        tensor ? PyObject_CallFunctionObjArgs(maker->address_of, tensor, NULL) : NULL;
    size_t place = maker->table ? place_of(maker->table, column) : column;
    if (address) maker->addresses[place] = PyLong_AsVoidPtr(address);
    if (!address) Py_CLEAR(tensor);
    Py_XDECREF(address);
    if (column == maker->columns) maker->slots = tensor;
    return tensor;
}

/* Replaces the template `model`, which is `dict[key]`, with a new value built from it. */
static bool make_item(Maker *maker, PyObject *dict, PyObject *key, PyObject *model) {
    PyObject *value = make_like(maker, model);
    bool is_set = value && PyDict_SetItem(dict, key, value) == 0;
    Py_XDECREF(value);
    return is_set;
}

static PyObject *make_dict(Maker *maker, PyObject *model) {
    PyObject *dict = PyDict_Copy(model), *key, *child;
    for (Py_ssize_t position = 0; dict && PyDict_Next(model, &position, &key, &child);)
        if (!make_item(maker, dict, key, child)) Py_CLEAR(dict);
    return dict;
}

static PyObject *make_wrapper(Maker *maker, PyObject *model) {
    PyObject *own = PyObject_GetAttr(model, dict_name), *wrapper = NULL;
    PyObject *attributes = own ? PyDict_Copy(own) : NULL;
    if (attributes &&
        make_item(maker, attributes, maker->wrapped, PyDict_GetItem(own, maker->wrapped)))
        wrapper = PyObject_CallFunctionObjArgs(maker->new_object, Py_TYPE(model), NULL);
    if (wrapper && PyObject_SetAttr(wrapper, dict_name, attributes) < 0) Py_CLEAR(wrapper);
    Py_XDECREF(attributes);
    Py_XDECREF(own);
    return wrapper;
}

static PyObject *make_like(Maker *maker, PyObject *model) {
    if (PyTuple_CheckExact(model)) return make_tensor(maker, model);
    return PyDict_CheckExact(model) ? make_dict(maker, model) : make_wrapper(maker, model);
}

static PyObject *make_batch(Maker *maker, PyObject *model) {
    if (!dict_name && !(dict_name = PyUnicode_InternFromString("__dict__"))) return NULL;
    maker->addresses = PyMem_Calloc(maker->columns + 3, sizeof(char *));
    return maker->addresses ? make_like(maker, model) : PyErr_NoMemory();
}

PyObject *new_batch(PyObject *Py_UNUSED(module), PyObject *args) {
    Maker maker = {0};
    PyObject *model;
    if (!PyArg_ParseTuple(args, "(OOOO)(Ok)", &maker.address_of, &maker.randomize,
                          &maker.new_object, &maker.wrapped, &model, &maker.columns))
        return NULL;
    PyObject *batch = make_batch(&maker, model);
    PyObject *addresses = batch ? list_of((uint64_t *)maker.addresses, maker.columns + 2) : NULL;
    PyMem_Free(maker.addresses);
    return Py_BuildValue("NN", batch, addresses);
}

static bool randomize(const Maker *maker, uint64_t size, PyObject *generator) {
    PyObject *arguments = Py_BuildValue("Ok", maker->slots, size), *result = NULL;
    PyObject *keywords =
        generator == Py_None ? NULL : Py_BuildValue("{sO}", "generator", generator);
    if (arguments && (keywords || generator == Py_None))
        result = PyObject_Call(maker->randomize, arguments, keywords);
    Py_XDECREF(arguments);
    Py_XDECREF(keywords);
    Py_XDECREF(result);
    return result != NULL;
}

static Gather gather_for(const Table *table, const Maker *maker, uint64_t count) {
    return (Gather){.count = count,
                    .indices = (const int64_t *)maker->addresses[maker->columns + 1],
                    .parts = 1,
                    .targets = maker->addresses,
                    .generations = (int64_t *)maker->addresses[maker->columns + 2],
                    .threads = 1,
                    .late = maker->columns + 1 - table->count};
}

static Outcome read_all(Task *task) {
    uint64_t done = 0;
    Outcome outcome = ring_read_parallel(task->ring, &task->gather, &done);
    if (outcome == DONE && done < task->gather.count) return CONTENDED;
    return outcome == DONE && is_outgrown(task->ring->control, task->gather.late) ? OUTGROWN
                                                                                  : outcome;
}

/* How a draw finds its slots. */
typedef struct {
    enum { AT_RANDOM, GIVEN, OLDEST } kind;
    PyObject *object; /* a generator, the slots' bytes, or the uses of a queue's rows */
    uint64_t count, size;
    Oldest oldest;
} Choice;

static bool can_choose(const Ring *ring, const Table *table, Choice *choice) {
    PyObject *object = choice->object;
    choice->kind = PyBytes_CheckExact(object)  ? GIVEN
                   : PyLong_CheckExact(object) ? OLDEST
                                               : AT_RANDOM;
    if (choice->kind == GIVEN)
        return (size_t)PyBytes_Size(object) == choice->count * sizeof(int64_t);
    if (choice->kind == OLDEST) return find_oldest(ring, choice->count, &choice->oldest);
    State state;
    read_state(ring->control, &state);
    choice->size = state.cursor - state.floor;
    bool starts_at_0 = choice->size == table->capacity || state.floor % table->capacity == 0;
    return choice->size && choice->size <= table->capacity && starts_at_0;
}

static bool choose(const Ring *ring, const Maker *maker, const Choice *choice) {
    int64_t *slots = (int64_t *)maker->addresses[maker->columns + 1];
    if (choice->kind == AT_RANDOM) return randomize(maker, choice->size, choice->object);
    if (choice->kind == OLDEST)
        list_oldest(ring, &choice->oldest, slots);
    else
        memcpy(slots, PyBytes_AsString(choice->object), choice->count * sizeof *slots);
    return true;
}

PyObject *core_draw(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    const Table *table = mapped_table(ring);
    Maker maker = {.table = table};
    PyObject *model;
    Choice choice;
    uint64_t count;
    int is_counted, is_task = false;
    if (!table || !PyArg_ParseTuple(args, "(OOOO)(Ok)kOp|p", &maker.address_of, &maker.randomize,
                                    &maker.new_object, &maker.wrapped, &model, &maker.columns,
                                    &count, &choice.object, &is_counted, &is_task))
        return NULL;
    if (maker.columns + 1 - table->count > atomic_load(&table->late))
        return PyErr_Format(PyExc_ValueError, "the template has other columns");

    choice.count = count;
    if (!can_choose(ring, table, &choice)) return Py_BuildValue("");
    uint32_t uses = choice.kind == OLDEST ? (uint32_t)PyLong_AsUnsignedLongMask(choice.object) : 0;

    PyObject *batch = make_batch(&maker, model);
    if (!maker.addresses) return NULL;
    if (batch && !choose(ring, &maker, &choice)) Py_CLEAR(batch);
    Task task = {.work = read_all, .ring = ring, .memory = maker.addresses};
    task.gather = gather_for(table, &maker, count);
    size_t bytes = count * bytes_per_part(table, &task.gather);
    if (batch && is_task)
        return Py_BuildValue("NN", batch, start_task(&task, PyTuple_Pack(2, self, batch)));

    bool is_read = batch && (task.gather.threads = threads_for(bytes));
    PyThreadState *thread = is_read ? unlock_for(bytes) : NULL;
    is_read = is_read && read_all(&task) == DONE &&
              (choice.kind != OLDEST || claim_oldest(ring, &choice.oldest, uses));
    relock(thread);
    PyMem_Free(maker.addresses);
    if (is_read && is_counted) count_sample(ring->control, count, 1);
    if (!is_read) Py_CLEAR(batch);
    return is_read || PyErr_Occurred() ? batch : Py_BuildValue("");
}

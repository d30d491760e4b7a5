/* The extension's Python bindings, which core.pyi documents. Memory is passed as addresses, which
 * the ring layer takes from buffers whose sizes it has checked. */
#include "bindings/module.h" /* first, as it includes Python.h */

#include "net/listen.h"
#include "protocol/arena.h"
#include "sampling/index.h"

/* Below this size, releasing the GIL costs more than the copy. */
#define BYTES_WORTH_UNLOCKING (64 << 10)

PyObject *outcome_or_errno(Outcome outcome, const char *folder) {
    if (outcome == FAILED) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, folder);
    return PyLong_FromLong(outcome);
}

/* Returns false with a Python error set. */
bool word_at(PyObject *list, size_t position, uint64_t *word) {
    PyObject *item = PyList_GetItem(list, (Py_ssize_t)position);
    return item && ((*word = PyLong_AsUnsignedLongLong(item)) != UINT64_MAX || !PyErr_Occurred());
}

/* Copies a list of `count` integers to memory that the caller frees. */
uint64_t *words_from(PyObject *list, size_t count) {
    if (PyList_Size(list) != (Py_ssize_t)count)
        return (void *)PyErr_Format(PyExc_ValueError, "expected a list of %zu integers", count);
    uint64_t *words = PyMem_Calloc(count + 1, sizeof(uint64_t));
    if (!words) return (void *)PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        if (word_at(list, i, &words[i])) continue;
        PyMem_Free(words);
        return NULL;
    }
    return words;
}

PyObject *list_of(const uint64_t *words, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *word = PyLong_FromUnsignedLong(words[i]);
        if (!word || PyList_SetItem(list, (Py_ssize_t)i, word) < 0) Py_CLEAR(list);
    }
    return list;
}

const Table *mapped_table(Ring *ring) {
    const Table *table = atomic_load(&ring->table);
    if (!table) PyErr_SetString(PyExc_ValueError, "the columns are not mapped");
    return table;
}

/* Returns an address for each mapped column, in memory that the caller frees. The list may be for
 * an earlier schema: `*late` is set to the number of late columns that it covers. */
char **addresses_from(const Table *table, PyObject *list, size_t *late) {
    size_t given = (size_t)PyList_Size(list), mapped = atomic_load(&table->late);
    if ((*late = given - (table->count - 1)) > mapped)
        return (void *)PyErr_Format(PyExc_ValueError, "expected %zu columns", table->count - 1);
    char **addresses = PyMem_Calloc(table->count + mapped, sizeof(char *));
    if (!addresses) return (void *)PyErr_NoMemory();
    for (size_t c = 0; c < given; c++) {
        uint64_t address;
        if (!word_at(list, c, &address)) {
            PyMem_Free(addresses);
            return NULL;
        }
        addresses[place_of(table, c)] = (char *)address;
        /* Once a column is widened, its integers have no width for Python. */
        size_t integers = table->columns[place_of(table, c)].integers;
        if (integers) addresses[integers - 1] = NULL;
    }
    return addresses;
}

bool has_pile_if_needed(const Table *table, const Gather *gather) {
    for (size_t c = 0; !gather->pile && c < table->count + gather->late; c++) {
        const Codec *codec = &table->columns[c].codec;
        if (gather->targets[c] && codec->extents && !holds_arrays(codec, gather->encoded))
            return PyErr_Format(PyExc_TypeError, "reading encoded values needs a pile");
    }
    return true;
}

PyThreadState *unlock_for(size_t bytes) {
    return bytes >= BYTES_WORTH_UNLOCKING ? PyEval_SaveThread() : NULL;
}

static PyObject *thread_count; /* a Python callback, or NULL for one thread */

static PyObject *count_threads_with(PyObject *Py_UNUSED(module), PyObject *function) {
    PyObject *before = thread_count;
    thread_count = Py_NewRef(function);
    Py_XDECREF(before);
    return Py_BuildValue("");
}

unsigned threads_for(size_t bytes) {
    if (bytes < 2 * BYTES_WORTH_A_THREAD || !thread_count) return 1;
    PyObject *answer = PyObject_CallNoArgs(thread_count);
    long count = answer ? PyLong_AsLong(answer) : 0;
    Py_XDECREF(answer);
    return PyErr_Occurred() ? 0 : count > 1 ? (unsigned)count : 1;
}

void relock(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread); /* preserves errno */
}

static PyObject *reply_to_python(Ring *ring, Outcome outcome, const Reply *reply) {
    if (outcome == FAILED) return outcome_or_errno(outcome, ring->folder);
    return Py_BuildValue("ikI", outcome, reply->value, reply->detail);
}

PyObject *write_rows(Ring *ring, Request *request, PyObject *sources, uint64_t streams,
                     uint64_t start) {
    size_t late;
    const Table *table = mapped_table(ring);
    char **addresses = table ? addresses_from(table, sources, &late) : NULL;
    if (!addresses) return NULL;
    addresses[table->count - 1] = (char *)streams;
    bool listed[table->count + late];
    for (size_t c = 0; c < table->count + late; c++) {
        uint64_t address = (uint64_t)addresses[c] & ~LISTED;
        listed[c] = (uint64_t)addresses[c] & LISTED;
        size_t step = listed[c] ? sizeof(char *) : table->columns[c].width;
        if (address) addresses[c] = (char *)address + start * step;
    }
    request->listed = listed;
    if (request->priorities) request->priorities += start * table->lanes;
    complete_sources(table, request, addresses);

    bool valid = request->rows > 0 && request->rows <= table->capacity;
    for (size_t c = 0; request->kind == APPEND && c + 1 < table->count; c++)
        valid &= addresses[c] || !table->columns[c].width || table->columns[c].codec.extents;
    if (request->values) valid &= request->values->rows == request->rows && ring->arena;
    size_t bytes = valid ? journal_bytes(table, request) : 0;
    if (!valid || (bytes > table->max_journal && !request->late)) {
        PyMem_Free(addresses);
        return PyErr_Format(PyExc_ValueError, "a column has no memory, or %lu rows are too many",
                            request->rows);
    }

    Reply reply = {0};
    PyThreadState *thread = unlock_for(bytes + (request->values ? request->values->bytes : 0));
    Outcome outcome = bytes > table->max_journal ? OUTGROWN : ring_write(ring, request, &reply);
    relock(thread);
    PyObject *result = reply_to_python(ring, outcome, &reply);
    PyMem_Free(addresses);
    return result;
}

static PyObject *write_state(Ring *ring, const Request *request) {
    Reply reply;
    return reply_to_python(ring, ring_write(ring, request, &reply), &reply);
}

static PyObject *core_append(PyObject *self, PyObject *args) {
    Request request = {.kind = APPEND};
    PyObject *sources;
    uint64_t priorities, start, streams, writer = 0, sequence = 0;
    if (!PyArg_ParseTuple(args, "OO&kkkkkklkk|kk", &sources, values_or_none, &request.values,
                          &priorities, &start, &request.rows, &request.dropped, &request.stream,
                          &streams, &request.slot, &request.bound, &request.restarts, &writer,
                          &sequence))
        return NULL;
    set_receipt(&request, writer, sequence);
    request.priorities = (const float *)priorities;
    return write_rows(ring_of(self), &request, sources, streams, start);
}

static PyObject *core_edit(PyObject *self, PyObject *args) {
    Request request = {.kind = EDIT};
    PyObject *sources;
    uint64_t start, tickets;
    int moves = false;
    if (!PyArg_ParseTuple(args, "OO&kkkk|p", &sources, values_or_none, &request.values, &start,
                          &request.rows, &tickets, &request.since, &moves))
        return NULL;
    request.moves = moves;
    request.tickets = (const uint64_t *)tickets + start;
    return write_rows(ring_of(self), &request, sources, 0, start);
}

static PyObject *core_replace(PyObject *self, PyObject *args) {
    Request request = {.kind = EDIT, .replaces = true};
    PyObject *sources;
    uint64_t priorities, start, tickets, writer = 0, sequence = 0;
    if (!PyArg_ParseTuple(args, "Okkkkkkkk|kk", &sources, &priorities, &start, &tickets,
                          &request.rows, &request.dropped, &request.since, &request.floor,
                          &request.cursor, &writer, &sequence))
        return NULL;
    set_receipt(&request, writer, sequence);
    request.priorities = (const float *)priorities;
    request.tickets = (const uint64_t *)tickets;
    return write_rows(ring_of(self), &request, sources, 0, start);
}

static PyObject *core_edited(PyObject *self, PyObject *args) {
    size_t column;
    const Table *table = mapped_table(ring_of(self));
    if (!table || !PyArg_ParseTuple(args, "k", &column)) return NULL;
    return PyLong_FromUnsignedLong(atomic_load(edited_word(table, place_of(table, column))));
}

static PyObject *core_restart(PyObject *self, PyObject *args) {
    Request request = {.kind = RESTART};
    if (!PyArg_ParseTuple(args, "klkk", &request.ticket, &request.written, &request.inserted,
                          &request.taken))
        return NULL;
    return write_state(ring_of(self), &request);
}

static PyObject *core_claim(PyObject *self, PyObject *args) {
    Request request = {.kind = CLAIM};
    if (!PyArg_ParseTuple(args, "kkk", &request.taken, &request.bound, &request.restarts))
        return NULL;
    return write_state(ring_of(self), &request);
}

static PyObject *core_use(PyObject *self, PyObject *args) {
    Request request = {.kind = CLAIM, .bound = NO_BOUND};
    uintptr_t tickets;
    const Table *table = mapped_table(ring_of(self));
    if (!table || !PyArg_ParseTuple(args, "kkIk", &tickets, &request.claimed, &request.uses,
                                    &request.restarts))
        return NULL;
    request.tickets = (const uint64_t *)tickets;
    bool valid = request.claimed > 0 && request.claimed <= table->capacity &&
                 claim_bytes(request.claimed) <= table->max_journal;
    for (uint64_t row = 1; valid && row < request.claimed; row++)
        valid = request.tickets[row - 1] < request.tickets[row];
    if (!valid) return PyErr_Format(PyExc_ValueError, "a claim needs rows' ascending tickets");
    return write_state(ring_of(self), &request);
}

static PyObject *core_awaited(PyObject *self, PyObject *Py_UNUSED(args)) {
    uint64_t goal = atomic_load(&ring_of(self)->control->goals[TAKEN]);
    return PyLong_FromUnsignedLong(goal ? ~goal : 0);
}

static PyObject *core_shutdown(PyObject *self, PyObject *Py_UNUSED(args)) {
    return write_state(ring_of(self), &(Request){.kind = SHUTDOWN});
}

static PyObject *core_reopen(PyObject *self, PyObject *Py_UNUSED(args)) {
    return write_state(ring_of(self), &(Request){.kind = SHUTDOWN, .reopens = true});
}

static PyObject *core_evict(PyObject *self, PyObject *Py_UNUSED(args)) {
    return write_state(ring_of(self), &(Request){.kind = EVICT});
}

static PyObject *core_arena(PyObject *self, PyObject *Py_UNUSED(args)) {
    Arena *arena = atomic_load(&ring_of(self)->arena);
    ArenaState state = {0};
    if (arena) read_arena_state(ring_of(self)->control, arena, &state);
    uint64_t size = arena ? atomic_load(&arena->shared->size) : 0;
    return Py_BuildValue("kkkk", state.head - state.tail, state.displaced, state.sweep, size);
}

static PyObject *core_settle(PyObject *self, PyObject *Py_UNUSED(args)) {
    Reply reply = {0};
    return reply_to_python(ring_of(self), ring_settle(ring_of(self), &reply), &reply);
}

static PyObject *core_seal(PyObject *self, PyObject *args) {
    uint64_t seal;
    if (!PyArg_ParseTuple(args, "k", &seal)) return NULL;
    raise_to(&ring_of(self)->control->seal, seal);
    return PyLong_FromUnsignedLong(atomic_load(&ring_of(self)->control->seal));
}

static PyObject *core_recover_from_reboot(PyObject *self, PyObject *Py_UNUSED(args)) {
    ring_recover_from_reboot(ring_of(self));
    return Py_BuildValue("");
}

static PyObject *core_read(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    Gather gather;
    int encoded;
    PyObject *targets;
    uint64_t indices, streams, generations, done;
    if (!PyArg_ParseTuple(args, "kkkOkkkO&p", &indices, &gather.count, &gather.parts, &targets,
                          &streams, &generations, &done, pile_or_none, &gather.pile, &encoded))
        return NULL;
    if (!gather.parts) return PyErr_Format(PyExc_ValueError, "a row has at least one part");

    const Table *table = mapped_table(ring);
    char **addresses = table ? addresses_from(table, targets, &gather.late) : NULL;
    if (!addresses) return NULL;
    addresses[table->count - 1] = (char *)streams;
    gather.indices = (const int64_t *)indices;
    gather.generations = (int64_t *)generations;
    gather.targets = addresses;
    gather.encoded = encoded;
    size_t bytes = bytes_per_part(table, &gather) * gather.count;
    if (!has_pile_if_needed(table, &gather) || !(gather.threads = threads_for(bytes))) {
        PyMem_Free(addresses);
        return NULL;
    }

    PyThreadState *thread = unlock_for(gather.pile ? SIZE_MAX : bytes); /* text has any size */
    Outcome outcome = ring_read_parallel(ring, &gather, &done);
    relock(thread);
    if (outcome == DONE && is_outgrown(ring->control, gather.late)) outcome = OUTGROWN;
    PyObject *result = outcome == FAILED ? outcome_or_errno(outcome, ring->folder)
                                         : Py_BuildValue("ik", outcome, done);
    PyMem_Free(addresses);
    return result;
}

static PyObject *core_is_intact(PyObject *self, PyObject *capsule) {
    Pile *pile;
    if (!pile_or_none(capsule, &pile)) return NULL;
    return PyBool_FromLong(!pile || is_intact(ring_of(self), pile));
}

static PyObject *core_state(PyObject *self, PyObject *Py_UNUSED(args)) {
    State state;
    uint64_t word = read_state(ring_of(self)->control, &state);
    return Py_BuildValue("kkkkkkkk", number_of(word), state.floor, state.cursor, state.written,
                         state.restarts, state.shut_down, state.inserted, state.taken);
}

static PyObject *core_size(PyObject *self, PyObject *Py_UNUSED(args)) {
    State state;
    read_state(ring_of(self)->control, &state);
    return PyLong_FromUnsignedLong(state.cursor - state.floor);
}

/* Each of these words only grows, and does so once a file has been added or enlarged. */
static uint64_t files_version(const Ring *ring) {
    const Control *control = ring->control;
    const Arena *arena = atomic_load(&ring->arena);
    uint64_t used = atomic_load(&control->journals_used), sum = atomic_load(&control->late);
    for (size_t j = 0; j <= used && j < MAX_JOURNALS; j++)
        sum += atomic_load(&control->journals[j].size);
    sum += atomic_load(&control->more_counters[REMOTE_WRITERS - COUNTERS]) > 0;
    return sum + (arena ? atomic_load(&arena->shared->size) : 0);
}

static PyObject *core_usage(PyObject *self, PyObject *Py_UNUSED(args)) {
    Control *control = ring_of(self)->control;
    State state;
    read_state(control, &state);
    return Py_BuildValue("kkkkk", state.cursor - state.floor, state.written,
                         atomic_load(&control->counters[SAMPLE_CALLS]),
                         atomic_load(&control->counters[SAMPLED_ROWS]),
                         files_version(ring_of(self)));
}

static PyObject *core_count(PyObject *self, PyObject *args) {
    unsigned counter;
    uint64_t amount;
    if (!PyArg_ParseTuple(args, "Ik", &counter, &amount)) return NULL;
    if (counter >= ALL_COUNTERS) return PyErr_Format(PyExc_ValueError, "no counter %u", counter);
    Control *control = ring_of(self)->control;
    Word *word = counter < COUNTERS ? &control->counters[counter]
                                    : &control->more_counters[counter - COUNTERS];
    return PyLong_FromUnsignedLong(atomic_fetch_add(word, amount) + amount);
}

static PyObject *core_count_sample(PyObject *self, PyObject *args) {
    uint64_t count, calls = 1;
    if (!PyArg_ParseTuple(args, "k|k", &count, &calls)) return NULL;
    count_sample(ring_of(self)->control, count, calls);
    return Py_BuildValue("");
}

static PyObject *core_file_grew(PyObject *self, PyObject *args) {
    unsigned file;
    uint64_t size;
    if (!PyArg_ParseTuple(args, "Ik", &file, &size)) return NULL;
    ring_file_grew(ring_of(self), file, size);
    return Py_BuildValue("");
}

static PyObject *core_await_finish(PyObject *self, PyObject *args) {
    uint64_t word;
    double seconds;
    if (!PyArg_ParseTuple(args, "kd", &word, &seconds)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    await_finish(ring_of(self)->control, word, seconds);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("");
}

static PyObject *core_await_goal(PyObject *self, PyObject *args) {
    uint64_t number, count;
    int taken;
    double seconds;
    if (!PyArg_ParseTuple(args, "kpkd", &number, &taken, &count, &seconds)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    await_goal(ring_of(self)->control, number, taken ? TAKEN : INSERTED, count, seconds);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("");
}

static PyObject *core_open(PyObject *self, PyObject *args) {
    const char *folder;
    if (!PyArg_ParseTuple(args, "y", &folder)) return NULL;
    return outcome_or_errno(ring_open(ring_of(self), folder), folder);
}

/* Returns the columns in memory that the caller frees. `table` is NULL for the first ones. */
static Column *columns_from(const Table *table, PyObject *list) {
    size_t count = (size_t)PyList_Size(list);
    Column *columns = PyMem_Calloc(count + 1, sizeof(Column));
    if (!columns) return (void *)PyErr_NoMemory();
    for (size_t c = 0; c < count; c++) {
        long integers;
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)c), "klO&", &columns[c].width,
                              &integers, codec_from, &columns[c].codec)) {
            PyMem_Free(columns);
            return NULL;
        }
        if (table && integers >= 0) columns[c].integers = place_of(table, (size_t)integers) + 1;
    }
    return columns;
}

static PyObject *core_bind(PyObject *self, PyObject *args) {
    const char *folder;
    Table sizes = {0};
    PyObject *list;
    if (!PyArg_ParseTuple(args, "ykkkkpO!", &folder, &sizes.capacity, &sizes.lanes,
                          &sizes.log_length, &sizes.max_journal, &sizes.is_ranked, &PyList_Type,
                          &list))
        return NULL;
    sizes.count = (size_t)PyList_Size(list);
    Column *columns = columns_from(NULL, list);
    if (!columns) return NULL;
    PyObject *result = outcome_or_errno(ring_bind(ring_of(self), folder, &sizes, columns), folder);
    PyMem_Free(columns);
    return result;
}

static PyObject *core_bind_late(PyObject *self, PyObject *args) {
    const char *folder;
    size_t first;
    PyObject *list;
    const Table *table = mapped_table(ring_of(self));
    if (!table || !PyArg_ParseTuple(args, "ykO!", &folder, &first, &PyList_Type, &list))
        return NULL;
    Column *columns = columns_from(table, list);
    if (!columns) return NULL;
    size_t count = (size_t)PyList_Size(list);
    Outcome outcome = ring_bind_late(ring_of(self), folder, first, columns, count);
    PyObject *result = outcome_or_errno(outcome, folder);
    PyMem_Free(columns);
    return result;
}

static PyObject *core_bind_arena(PyObject *self, PyObject *args) {
    const char *folder;
    Arena settings = {0};
    size_t late;
    if (!PyArg_ParseTuple(args, "ykkkkpk", &folder, &settings.capacity, &settings.budget,
                          &settings.reach, &settings.hint_count, &settings.is_queue, &late))
        return NULL;
    return outcome_or_errno(ring_bind_arena(ring_of(self), folder, &settings, late), folder);
}

static PyObject *core_adopt_arena(PyObject *self, PyObject *args) {
    Arena *arena = atomic_load(&ring_of(self)->arena);
    ArenaState state = {0};
    if (!PyArg_ParseTuple(args, "kk", &state.tail, &state.head)) return NULL;
    if (!arena) return PyErr_Format(PyExc_ValueError, "the arena is not mapped");
    state.barrier = state.head;
    /* The order of the values is not known, so no row is evicted before a sweep. */
    if (arena->budget != NO_BOUND) state.displaced = state.head - state.tail;
    return PyLong_FromUnsignedLong(adopt_arena(arena, &state));
}

static PyObject *core_late(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLong(atomic_load(&ring_of(self)->control->late));
}

static void core_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ring_close(ring_of(self));
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *format(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *folder;
    if (!PyArg_ParseTuple(args, "y", &folder)) return NULL;
    return outcome_or_errno(ring_format(folder), folder);
}

static PyObject *file_system(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    return PyLong_FromUnsignedLong(os_file_system(path));
}

static PyObject *lock_first_byte(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    return os_lock_range(fd, 0, 1) ? Py_BuildValue("") : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *is_first_byte_locked(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    int64_t length = os_locked_length(fd, 0);
    return length < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyBool_FromLong(length);
}

static PyObject *memory_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    int fd = os_memory_file(name);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    uint64_t offset, length;
    if (!PyArg_ParseTuple(args, "ikk", &fd, &offset, &length)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    os_prefer_huge_pages(fd, offset, length);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("");
}

static PyObject *fill_slots(PyObject *Py_UNUSED(module), PyObject *args) {
    uint64_t address, ticket, count, capacity;
    if (!PyArg_ParseTuple(args, "kkkk", &address, &ticket, &count, &capacity)) return NULL;
    uint64_t slot = ticket % capacity;
    for (uint64_t i = 0; i < count; i++) {
        ((uint64_t *)address)[i] = slot;
        if (++slot == capacity) slot = 0;
    }
    return Py_BuildValue("");
}

/* G3: the update is atomic, so a killed process holds no lock. G5: the sum never wraps. */
static PyObject *add_to(PyObject *Py_UNUSED(module), PyObject *args) {
    uint64_t address;
    int64_t amount, sum;
    if (!PyArg_ParseTuple(args, "kl", &address, &amount)) return NULL;
    _Atomic int64_t *word = (_Atomic int64_t *)address;
    int64_t seen = atomic_load(word);
    do {
        if (__builtin_add_overflow(seen, amount, &sum))
            return PyErr_Format(PyExc_OverflowError, "the sum does not fit in 64 bits");
    } while (amount && !atomic_compare_exchange_weak(word, &seen, sum));
    return PyLong_FromLong(sum);
}

static PyMethodDef core_methods[] = {
    {"open", core_open, METH_VARARGS, NULL},
    {"bind", core_bind, METH_VARARGS, NULL},
    {"bind_late", core_bind_late, METH_VARARGS, NULL},
    {"adopt_arena", core_adopt_arena, METH_VARARGS, NULL},
    {"bind_arena", core_bind_arena, METH_VARARGS, NULL},
    {"late", core_late, METH_NOARGS, NULL},
    {"append", core_append, METH_VARARGS, NULL},
    {"edit", core_edit, METH_VARARGS, NULL},
    {"replace", core_replace, METH_VARARGS, NULL},
    {"edited", core_edited, METH_VARARGS, NULL},
    {"restart", core_restart, METH_VARARGS, NULL},
    {"claim", core_claim, METH_VARARGS, NULL},
    {"use", core_use, METH_VARARGS, NULL},
    {"awaited", core_awaited, METH_NOARGS, NULL},
    {"shutdown", core_shutdown, METH_NOARGS, NULL},
    {"reopen", core_reopen, METH_NOARGS, NULL},
    {"evict", core_evict, METH_NOARGS, NULL},
    {"arena", core_arena, METH_NOARGS, NULL},
    {"settle", core_settle, METH_NOARGS, NULL},
    {"seal", core_seal, METH_VARARGS, NULL},
    {"recover_from_reboot", core_recover_from_reboot, METH_NOARGS, NULL},
    {"read", core_read, METH_VARARGS, NULL},
    {"assign", core_assign, METH_VARARGS, NULL},
    {"is_intact", core_is_intact, METH_O, NULL},
    {"draw", core_draw, METH_VARARGS, NULL},
    {"state", core_state, METH_NOARGS, NULL},
    {"size", core_size, METH_NOARGS, NULL},
    {"usage", core_usage, METH_NOARGS, NULL},
    {"count", core_count, METH_VARARGS, NULL},
    {"count_sample", core_count_sample, METH_VARARGS, NULL},
    {"file_grew", core_file_grew, METH_VARARGS, NULL},
    {"await_finish", core_await_finish, METH_VARARGS, NULL},
    {"await_goal", core_await_goal, METH_VARARGS, NULL},
    {"new_index", core_new_index, METH_VARARGS, NULL},
    {"sample", core_sample, METH_VARARGS, NULL},
    {"locate", core_locate, METH_VARARGS, NULL},
    {"update_priorities", core_update_priorities, METH_VARARGS, NULL},
    {"read_priorities", core_read_priorities, METH_VARARGS, NULL},
    {"running_maximum", core_running_maximum, METH_VARARGS, NULL},
    {0},
};

static PyType_Spec core_spec = {
    .name = "trl_shared._native.core.Core",
    .basicsize = sizeof(Core),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_methods, core_methods}, {Py_tp_dealloc, core_dealloc}, {0}},
};

static PyMethodDef functions[] = {
    {"format", format, METH_VARARGS, NULL},
    {"file_system", file_system, METH_VARARGS, NULL},
    {"lock_first_byte", lock_first_byte, METH_VARARGS, NULL},
    {"is_first_byte_locked", is_first_byte_locked, METH_VARARGS, NULL},
    {"memory_file", memory_file, METH_VARARGS, NULL},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, NULL},
    {"address_of", address_of, METH_O, NULL},
    {"match_batch", match_batch, METH_VARARGS, NULL},
    {"new_batch", new_batch, METH_VARARGS, NULL},
    {"name_rows", name_rows, METH_VARARGS, NULL},
    {"count_threads_with", count_threads_with, METH_O, NULL},
    {"fill_slots", fill_slots, METH_VARARGS, NULL},
    {"add_to", add_to, METH_VARARGS, NULL},
    {"packed_size", packed_size, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"new_pile", new_pile, METH_VARARGS, NULL},
    {"pile_size", pile_size, METH_O, NULL},
    {"rebase", rebase, METH_VARARGS, NULL},
    {"use_lz4", use_lz4, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"join", join, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {"ragged_measure", ragged_measure, METH_VARARGS, NULL},
    {"ragged_gather", ragged_gather, METH_VARARGS, NULL},
    {"ragged_concatenate", ragged_concatenate, METH_VARARGS, NULL},
    {"view", view, METH_VARARGS, NULL},
    {"finish", finish, METH_O, NULL},
    {"exchange", exchange, METH_VARARGS, NULL},
    {"begin_exchange", begin_exchange, METH_VARARGS, NULL},
    {"use_zeromq", use_zeromq, METH_O, NULL},
    {"answer_one", answer_one, METH_VARARGS, NULL},
    {"answer_all", answer_all, METH_VARARGS, NULL},
    {"find_bad_priority", find_bad_priority, METH_VARARGS, NULL},
    {"discount", discount, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "trl_shared._native.core",
    .m_size = -1,
    .m_methods = functions,
};

static const struct {
    const char *name;
    long value;
} constants[] = {
    {"DONE", DONE},
    {"BLOCKED", BLOCKED},
    {"CONTENDED", CONTENDED},
    {"NEEDS_ROOM", NEEDS_ROOM},
    {"UNBOUND", UNBOUND},
    {"OUTGROWN", OUTGROWN},
    {"CONFLICT", CONFLICT},
    {"LIMITED", LIMITED},
    {"NOTHING", NOTHING},
    {"REPEATED", REPEATED},
    {"RECEIPT_EXPIRED", RECEIPT_EXPIRED},
    {"FULL", FULL},
    {"DISPLACED", DISPLACED},
    {"SHUT_DOWN", SHUT_DOWN},
    {"DEAD_SLOT", DEAD_SLOT},
    {"OUTDATED", OUTDATED},
    {"DAMAGED", DAMAGED},
    {"FAILED", FAILED},
    {"STREAMS", STREAMS},
    {"SEEDS", SEEDS},
    {"SAMPLE_CALLS", SAMPLE_CALLS},
    {"SAMPLED_ROWS", SAMPLED_ROWS},
    {"SAMPLE_WAITS", SAMPLE_WAITS},
    {"SAMPLE_POLLS", SAMPLE_POLLS},
    {"PRIORITIZED", PRIORITIZED},
    {"STALE_UPDATES", STALE_UPDATES},
    {"SHARD_WRITERS", SHARD_WRITERS},
    {"REMOTE_WRITERS", REMOTE_WRITERS},
    {"EVICTED", EVICTED},
    {"RECEIPTS", RECEIPTS},
    {"RECEIPT_BYTES", sizeof(Receipt)},
    {"SEQUENCE_BITS", SEQUENCE_BITS},
    {"ARRAY", ARRAY},
    {"COMPRESSED", COMPRESSED},
    {"SHARED", SHARED},
    {"ARENA_FILE", ARENA_FILE},
    {"ARENA_CONTROL_BYTES", sizeof(ArenaControl)},
    {"BLOCK_UNIT", BLOCK_UNIT},
    {"REPLACEMENT", REPLACEMENT},
    {"MAX_LATE", MAX_LATE},
    {"MAX_ENDS", MAX_ENDS},
    {"MAX_EPISODE_CELLS", MAX_EPISODE_CELLS},
    {"PRIORITY_HEADER_BYTES", sizeof(Priorities)},
    {"FORMAT_VERSION", FORMAT_VERSION},
    {"CONTROL_BYTES", sizeof(Control)},
    {"FRAME_VERSION", FRAME_VERSION},
    {"MAX_PAYLOAD", MAX_PAYLOAD},
    {"PEER_BYTES", PEER_BYTES},
    {"REMEMBERED_PEERS", REMEMBERED_PEERS},
};

PyMODINIT_FUNC PyInit_core(void) {
    os_init();
    if (!tokens_init()) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;

    PyObject *type = PyType_FromSpec(&core_spec);
    bool ready = PyModule_AddObjectRef(module, "Core", type) == 0;
    Py_XDECREF(type);
    for (size_t i = 0; ready && i < sizeof constants / sizeof *constants; i++)
        ready = PyModule_AddIntConstant(module, constants[i].name, constants[i].value) == 0;
    if (!ready) Py_CLEAR(module);
    return module;
}

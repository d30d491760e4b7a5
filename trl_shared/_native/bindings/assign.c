/* The fast path of an edit of whole rows: from their slots to an operation, in one call. */
#include "bindings/module.h" /* first, as it includes Python.h */

#define POSITION_BITS 20
#define DIGIT_BITS 7
#define NO_ROW UINT64_MAX

/* A stable radix sort by the bits above the position. Returns whichever array has the result. */
static uint64_t *sorted(uint64_t *keys, uint64_t *spare, size_t count, uint64_t live) {
    const uint64_t mask = (1 << DIGIT_BITS) - 1;
    for (unsigned shift = POSITION_BITS; live; shift += DIGIT_BITS, live >>= DIGIT_BITS) {
        uint32_t starts[(1 << DIGIT_BITS) + 1] = {0};
        for (size_t i = 0; i < count; i++)
            starts[(keys[i] >> shift & mask) + 1]++;
        for (size_t digit = 0; digit < mask; digit++)
            starts[digit + 1] += starts[digit];
        for (size_t i = 0; i < count; i++)
            spare[starts[keys[i] >> shift & mask]++] = keys[i];
        uint64_t *done = spare;
        spare = keys;
        keys = done;
    }
    return keys;
}

typedef struct {
    size_t count;
    const uint64_t *slots;
    const uint64_t *generations; /* if given, other rows are skipped */
} Records;

/* Returns the ticket of a record's row, or NO_ROW. */
static uint64_t ticket_of(const Table *table, const State *state, const Records *records,
                          size_t i) {
    uint64_t slot = records->slots[i], first = state->floor % table->capacity;
    uint64_t lap = state->floor / table->capacity + (slot < first);
    uint64_t ticket = lap * table->capacity + slot;
    bool is_meant = !records->generations || records->generations[i] == lap;
    return slot < table->capacity && ticket < state->cursor && is_meant ? ticket : NO_ROW;
}

/* Fills in the request's rows, tickets and order. False if a slot that it needs holds no row. */
static bool find_rows(const Table *table, const State *state, const Records *records,
                      uint64_t *memory, Request *request) {
    size_t count = 0;
    bool is_sorted = true;
    for (size_t i = 0; i < records->count; i++) {
        uint64_t ticket = ticket_of(table, state, records, i);
        if (ticket == NO_ROW && !records->generations) return false;
        if (ticket == NO_ROW) continue;
        memory[count] = (ticket - state->floor) << POSITION_BITS | i;
        is_sorted &= !count || memory[count - 1] < memory[count];
        count++;
    }
    uint64_t *keys =
        is_sorted ? memory : sorted(memory, memory + count, count, state->cursor - state->floor);
    uint64_t *order = keys == memory ? memory + count : memory;
    for (size_t i = 0; i < count; i++) {
        /* Where a slot comes twice, its last value wins. */
        if (i + 1 < count && keys[i + 1] >> POSITION_BITS == keys[i] >> POSITION_BITS) continue;
        order[request->rows] = keys[i] & ((1 << POSITION_BITS) - 1);
        keys[request->rows++] = state->floor + (keys[i] >> POSITION_BITS);
    }
    request->tickets = keys;
    request->order = is_sorted && request->rows == records->count ? NULL : order;
    return true;
}

/* `result` says how many of the request's rows were overwritten before it committed. */
static void flag_edited(const Table *table, const State *state, const Records *records,
                        const Request *request, PyObject *result, bool *flags) {
    uint64_t gone = PyLong_AsUnsignedLongLong(PyTuple_GetItem(result, 1));
    uint64_t first = gone < request->rows ? request->tickets[gone] : NO_ROW;
    for (size_t i = 0; i < records->count; i++) {
        uint64_t ticket = ticket_of(table, state, records, i);
        flags[i] = ticket != NO_ROW && ticket >= first;
    }
}

PyObject *core_assign(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    const Table *table = mapped_table(ring);
    Request request = {.kind = EDIT};
    Records records;
    PyObject *sources;
    Py_ssize_t bytes, generation_bytes;
    bool *flags;
    if (!table ||
        !PyArg_ParseTuple(args, "Oy#z#kk", &sources, &records.slots, &bytes, &records.generations,
                          &generation_bytes, &flags, &request.since))
        return NULL;
    if (records.generations && generation_bytes != bytes)
        return PyErr_Format(PyExc_ValueError, "each slot needs a generation");
    records.count = (size_t)bytes / sizeof *records.slots;
    uint64_t *memory = PyMem_Malloc(2 * (size_t)bytes);
    if (!memory) return PyErr_NoMemory();

    State state;
    read_state(ring->control, &state);
    bool is_found =
        records.count >> POSITION_BITS == 0 && find_rows(table, &state, &records, memory, &request);
    PyObject *result = is_found && request.rows
                           ? write_rows(ring, &request, sources, 0, 0)
                           : Py_BuildValue("iii", is_found ? DONE : DEAD_SLOT, 0, 0);
    if (result && flags) flag_edited(table, &state, &records, &request, result, flags);
    PyMem_Free(memory);
    return result;
}

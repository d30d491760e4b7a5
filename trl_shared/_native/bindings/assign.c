/* The fast path of an edit of whole rows: from their slots to an operation, in one call. */
#include "bindings/module.h" /* first, as it includes Python.h */

#define POSITION_BITS 20
#define DIGIT_BITS 7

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

/* Fills in the request's rows, tickets and order. False if a slot holds no row. */
static bool find_rows(const Table *table, const State *state, const uint64_t *slots, size_t count,
                      uint64_t *memory, Request *request) {
    const uint64_t first = state->floor % table->capacity, live = state->cursor - state->floor;
    for (size_t i = 0; i < count; i++) {
        uint64_t slot = slots[i], age = slot - first + (slot < first ? table->capacity : 0);
        if (slot >= table->capacity || age >= live) return false;
        memory[i] = age << POSITION_BITS | i;
    }
    uint64_t *keys = sorted(memory, memory + count, count, live);
    uint64_t *order = keys == memory ? memory + count : memory;
    for (size_t i = 0; i < count; i++) {
        /* Where a slot comes twice, its last value wins. */
        if (i + 1 < count && keys[i + 1] >> POSITION_BITS == keys[i] >> POSITION_BITS) continue;
        order[request->rows] = keys[i] & ((1 << POSITION_BITS) - 1);
        keys[request->rows++] = state->floor + (keys[i] >> POSITION_BITS);
    }
    request->tickets = keys;
    request->order = order;
    return true;
}

PyObject *core_assign(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    const Table *table = mapped_table(ring);
    Request request = {.kind = EDIT, .since = UINT64_MAX};
    PyObject *sources;
    uintptr_t slots;
    size_t count;
    if (!table || !PyArg_ParseTuple(args, "Okk", &sources, &slots, &count)) return NULL;
    uint64_t *memory = PyMem_Malloc(2 * count * sizeof *memory);
    if (!memory) return PyErr_NoMemory();

    State state;
    read_state(ring->control, &state);
    bool is_found = count >> POSITION_BITS == 0 &&
                    find_rows(table, &state, (const uint64_t *)slots, count, memory, &request);
    PyObject *result = is_found ? write_rows(ring, &request, sources, 0, 0)
                                : Py_BuildValue("iii", DEAD_SLOT, 0, 0);
    PyMem_Free(memory);
    return result;
}

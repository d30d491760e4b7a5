/* The Python face of priorities and indexes. */
#include "bindings/task.h" /* first, as it includes Python.h */

static const char INDEX[] = "trl_shared.index";

static void free_capsule(PyObject *capsule) { index_free(PyCapsule_GetPointer(capsule, INDEX)); }

/* Also turns Python's number for the column into the table's. */
static bool check_episode_column(const Table *table, int64_t *column) {
    if (*column == NO_COLUMN) return true;
    if (*column < 0 || (size_t)*column + 1 >= table->count + atomic_load(&table->late))
        return false;
    *column = (int64_t)place_of(table, (size_t)*column);
    size_t width = table->columns[*column].width;
    return width && !table->columns[*column].codec.extents && width % table->lanes == 0 &&
           width / table->lanes <= sizeof(uint64_t);
}

/* An index that was made for another schema may follow columns that this draw does not read. */
static bool reads_episode_columns(const Table *table, const Index *index, const Draw *draw) {
    for (size_t c = 0; c < index->columns; c++)
        if (index->scratch[c] && c + 1 != table->count && !draw->targets[c]) return false;
    return true;
}

static bool parse_episode_columns(const Table *table, PyObject *tuple, EpisodeColumns *fields) {
    PyObject *ends;
    if (!PyArg_ParseTuple(tuple, "llllO!", &fields->id, &fields->step, &fields->next_step,
                          &fields->start, &PyTuple_Type, &ends))
        return false;
    fields->end_count = (size_t)PyTuple_Size(ends);
    bool valid = !table->is_ranked && cells_of(table) <= MAX_EPISODE_CELLS &&
                 fields->end_count <= MAX_ENDS && check_episode_column(table, &fields->id) &&
                 check_episode_column(table, &fields->step) &&
                 check_episode_column(table, &fields->next_step) &&
                 check_episode_column(table, &fields->start);
    for (size_t e = 0; valid && e < fields->end_count; e++) {
        fields->ends[e] = PyLong_AsLong(PyTuple_GetItem(ends, (Py_ssize_t)e));
        valid = fields->ends[e] != NO_COLUMN && check_episode_column(table, &fields->ends[e]);
    }
    if (!valid) PyErr_SetString(PyExc_ValueError, "these columns cannot mark episodes");
    return valid;
}

PyObject *core_new_index(PyObject *self, PyObject *args) {
    int prioritized;
    PyObject *tuple;
    EpisodeColumns fields;
    const Table *table = mapped_table(ring_of(self));
    if (!table || !PyArg_ParseTuple(args, "pO", &prioritized, &tuple)) return NULL;
    if (tuple != Py_None && !parse_episode_columns(table, tuple, &fields)) return NULL;

    Index *index = index_new(table, prioritized, tuple == Py_None ? NULL : &fields);
    if (!index) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(index, INDEX, free_capsule);
    if (!capsule) index_free(index);
    return capsule;
}

static Outcome sample(Task *task) {
    const Table *table = atomic_load(&task->ring->table);
    if (task->draw.targets && !reads_episode_columns(table, task->index, &task->draw))
        return OUTGROWN;
    Outcome outcome = ring_sample(task->ring, task->index, &task->params, &task->draw);
    bool is_stale = task->draw.targets && is_outgrown(task->ring->control, task->draw.late);
    return outcome == DONE && is_stale ? OUTGROWN : outcome;
}

PyObject *core_sample(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    PyObject *capsule, *list, *owner = NULL;
    SamplerParams params;
    Draw draw = {0};
    uint64_t cells, generations, weights, lengths;
    if (!PyArg_ParseTuple(args, "O(kkkpdddp)kkdOkkkpkO&p|O", &capsule, &params.length, &params.left,
                          &params.right, &params.strict, &params.alpha, &draw.beta, &params.eps,
                          &params.lowers_maximum, &draw.count, &draw.seed, &draw.min_weight, &list,
                          &cells, &generations, &weights, &draw.doubles, &lengths, pile_or_none,
                          &draw.pile, &draw.encoded, &owner))
        return NULL;
    Index *index = PyCapsule_GetPointer(capsule, INDEX);
    if (!index) return NULL;
    if (params.left >= params.length || params.right >= params.length ||
        (!index->episodic && (params.length > 1 || lengths)) ||
        (draw.count && index->prioritized != (weights != 0)))
        return PyErr_Format(PyExc_ValueError, "this draw does not suit its index");

    const Table *table = mapped_table(ring);
    char **targets = draw.count ? addresses_from(table, list, &draw.late) : NULL;
    if (draw.count && !targets) return NULL;
    draw.targets = targets;
    Gather step = {.parts = table->lanes,
                   .targets = targets,
                   .late = draw.late,
                   .encoded = draw.encoded,
                   .pile = draw.pile};
    size_t width = targets ? bytes_per_part(table, &step) : 0;
    draw.threads = owner ? 1 : threads_for(width * draw.count * params.length);
    if (!draw.threads || (targets && !has_pile_if_needed(table, &step))) {
        PyMem_Free(targets);
        return NULL;
    }
    draw.cells = (int64_t *)cells;
    draw.generations = (int64_t *)generations;
    draw.weights = (void *)weights;
    draw.lengths = (int64_t *)lengths;

    Task task = {sample, targets, .ring = ring, .index = index, .params = params, .draw = draw};
    if (owner) return start_task(&task, PyTuple_Pack(2, self, args));

    PyThreadState *thread = PyEval_SaveThread();
    Outcome outcome = sample(&task);
    PyEval_RestoreThread(thread);
    double mass = outcome == DONE ? mass_of(table, index) : 0;
    PyObject *result = outcome == FAILED
                           ? outcome_or_errno(outcome, ring->folder)
                           : Py_BuildValue("idd", outcome, mass, min_weight_of(index));
    PyMem_Free(targets);
    return result;
}

PyObject *core_locate(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    PyObject *capsule;
    SamplerParams params;
    double beta;
    uint64_t questions, count, offsets, answers;
    if (!PyArg_ParseTuple(args, "O(kkkpdddp)kkkk", &capsule, &params.length, &params.left,
                          &params.right, &params.strict, &params.alpha, &beta, &params.eps,
                          &params.lowers_maximum, &questions, &count, &offsets, &answers))
        return NULL;
    Index *index = PyCapsule_GetPointer(capsule, INDEX);
    if (!index) return NULL;
    if (!index->episodic || params.right >= params.length)
        return PyErr_Format(PyExc_ValueError, "this index has no such episodes");

    const Table *table = mapped_table(ring);
    PyThreadState *thread = PyEval_SaveThread();
    Outcome outcome = catch_up(ring, index, &params);
    if (outcome == DONE && questions)
        locate_steps(table, index, (const int64_t *)questions, count, offsets, (int64_t *)answers);
    else if (outcome == DONE)
        list_episodes(table, index, (Listed *)answers, count);
    PyEval_RestoreThread(thread);
    if (outcome == FAILED) return outcome_or_errno(outcome, ring->folder);
    return Py_BuildValue("iII", outcome, index->episodes.count, index->episodes.ended_count);
}

PyObject *core_update_priorities(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    uint64_t cells, generations, priorities, count;
    if (!mapped_table(ring) ||
        !PyArg_ParseTuple(args, "kkkk", &cells, &generations, &priorities, &count))
        return NULL;
    Update update = {count, (const int64_t *)cells, (const int64_t *)generations,
                     (const float *)priorities};
    return outcome_or_errno(update_priorities(ring, &update), ring->folder);
}

PyObject *core_read_priorities(PyObject *self, PyObject *args) {
    Ring *ring = ring_of(self);
    uint64_t cells, count, priorities;
    if (!mapped_table(ring) || !PyArg_ParseTuple(args, "kkk", &cells, &count, &priorities))
        return NULL;
    Outcome outcome = read_priorities(ring, (const int64_t *)cells, count, (float *)priorities);
    return outcome_or_errno(outcome, ring->folder);
}

PyObject *core_running_maximum(PyObject *self, PyObject *args) {
    float value;
    const Table *table = mapped_table(ring_of(self));
    if (!table || !PyArg_ParseTuple(args, "f", &value)) return NULL;
    State state;
    read_state(ring_of(self)->control, &state);
    if (first_bad_priority(&value, 1) < 0)
        raise_maximum(table, tagged(state.restarts, as_priority(value)));
    return PyFloat_FromDouble(as_float(running_maximum(table, state.restarts)));
}

PyObject *find_bad_priority(PyObject *Py_UNUSED(module), PyObject *args) {
    uint64_t priorities, count;
    if (!PyArg_ParseTuple(args, "kk", &priorities, &count)) return NULL;
    return PyLong_FromLong(first_bad_priority((const float *)priorities, count));
}

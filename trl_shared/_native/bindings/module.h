/* Declarations shared by the Python bindings, which core.pyi documents. */
#ifndef TRL_MODULE_H
#define TRL_MODULE_H

#include "bindings/match.h" /* first, as it includes Python.h */

#include "protocol/ring.h"

typedef struct {
    PyObject ob_base;
    Ring ring;
} Core;

static inline Ring *ring_of(PyObject *self) { return &((Core *)self)->ring; }

/* module.c. Each function sets a Python error when it returns NULL. */
PyObject *outcome_or_errno(Outcome outcome, const char *folder);
const Table *mapped_table(Ring *ring);
bool word_at(PyObject *list, size_t position, uint64_t *word);
uint64_t *words_from(PyObject *list, size_t count);
PyObject *list_of(const uint64_t *words, size_t count);
PyThreadState *unlock_for(size_t bytes);
unsigned threads_for(size_t bytes); /* returns 0 with a Python error set */
void relock(PyThreadState *thread);
char **addresses_from(const Table *table, PyObject *list, size_t *late);
bool has_pile_if_needed(const Table *table, const Gather *gather);

/* samplers.c */
PyObject *core_new_index(PyObject *self, PyObject *args);
PyObject *core_sample(PyObject *self, PyObject *args);
PyObject *core_locate(PyObject *self, PyObject *args);
PyObject *core_update_priorities(PyObject *self, PyObject *args);
PyObject *core_read_priorities(PyObject *self, PyObject *args);
PyObject *core_running_maximum(PyObject *self, PyObject *args);
PyObject *find_bad_priority(PyObject *module, PyObject *args);

/* returns.c */
PyObject *discount(PyObject *module, PyObject *args);

/* uniform.c */
PyObject *new_batch(PyObject *module, PyObject *args);
PyObject *core_draw(PyObject *self, PyObject *args);

/* values.c. The first three are converters for PyArg_ParseTuple. */
int pile_or_none(PyObject *object, Pile **pile);
int values_or_none(PyObject *object, Values **values);
int codec_from(PyObject *tuple, Codec *codec);
PyObject *write_rows(Ring *ring, Request *request, PyObject *sources, uint64_t streams,
                     uint64_t start);
PyObject *core_assign(PyObject *self, PyObject *args);
PyObject *new_pile(PyObject *module, PyObject *args);
PyObject *pile_size(PyObject *module, PyObject *capsule);
PyObject *rebase(PyObject *module, PyObject *args);
PyObject *use_lz4(PyObject *module, PyObject *args);
PyObject *encode(PyObject *module, PyObject *args);
PyObject *join(PyObject *module, PyObject *args);
PyObject *decode(PyObject *module, PyObject *args);

/* ragged.c */
PyObject *ragged_concatenate(PyObject *module, PyObject *args);
PyObject *ragged_measure(PyObject *module, PyObject *args);
PyObject *ragged_gather(PyObject *module, PyObject *args);

/* task.c */
PyObject *finish(PyObject *module, PyObject *capsule);

/* exchange.c */
PyObject *exchange(PyObject *module, PyObject *args);
PyObject *begin_exchange(PyObject *module, PyObject *args);

/* serving.c */
PyObject *use_zeromq(PyObject *module, PyObject *list);
PyObject *answer_one(PyObject *module, PyObject *args);
PyObject *answer_all(PyObject *module, PyObject *args);

/* packing.c */
PyObject *packed_size(PyObject *module, PyObject *args);
PyObject *pack(PyObject *module, PyObject *args);
PyObject *view(PyObject *module, PyObject *args);

#endif

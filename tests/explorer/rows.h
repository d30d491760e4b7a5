/* Self-checking rows. A row has an id, a version that edits change, and a payload that depends on
 * both. Its priority is its id, or its id and a half once a learner has updated it.
 *
 * Two late columns may come: a note, which only some rows have, and then floats that widen the
 * versions. */
#ifndef EXPLORER_ROWS_H
#define EXPLORER_ROWS_H

#include <stdbool.h>
#include <stdint.h>

#define MAX_ROWS 5

enum { ID, PAYLOAD, VERSION, STREAM, NOTE, FLOAT_VERSION, COLUMNS };
enum { FIRST_COLUMNS = NOTE, LATE_COLUMNS = COLUMNS - NOTE };

typedef struct {
    uint64_t ids[MAX_ROWS], payloads[MAX_ROWS][2], versions[MAX_ROWS], notes[MAX_ROWS];
    float float_versions[MAX_ROWS];
} Rows;

/* Initializes the sources of a write or the targets of a read. */
#define COLUMNS_OF(rows)                                                                           \
    {(char *)(rows).ids,      (char *)(rows).payloads,                                             \
     (char *)(rows).versions, NULL,                                                                \
     (char *)(rows).notes,    NULL}

/* Rows that were read, and their places. */
typedef struct {
    uint64_t count;
    int64_t slots[MAX_ROWS], generations[MAX_ROWS];
    Rows rows;
} Batch;

static inline uint64_t payload_of(uint64_t id, uint64_t version) { return id << 32 | version; }

static inline void set_row(Rows *rows, uint64_t r, uint64_t id, uint64_t version) {
    rows->ids[r] = id;
    rows->versions[r] = version;
    rows->payloads[r][0] = rows->payloads[r][1] = payload_of(id, version);
}

static inline bool is_whole(const Rows *rows, uint64_t r) {
    uint64_t payload = payload_of(rows->ids[r], rows->versions[r]);
    return rows->payloads[r][0] == payload && rows->payloads[r][1] == payload;
}

#endif

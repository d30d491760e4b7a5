/* Self-checking rows. A row has an id, a version that edits change, and a payload that depends on
 * both. Its priority is its id, or its id and a half once a learner has updated it.
 *
 * Two late columns may come: a note, which only some rows have, and then floats that widen the
 * versions.
 *
 * A fifth of the schedules have a ranked ring, and half of the others have an arena. A row then has
 * two frames, of which it shares one with the next id, and a text of up to two words. */
#ifndef EXPLORER_ROWS_H
#define EXPLORER_ROWS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "values/values.h"

#define MAX_ROWS 5
#define USES 2 /* of a row in a queue */

enum { ID, PAYLOAD, VERSION, FRAMES, TEXT, STREAM, NOTE, FLOAT_VERSION, COLUMNS };
enum { FIRST_COLUMNS = NOTE, LATE_COLUMNS = COLUMNS - NOTE };

typedef struct {
    uint64_t ids[MAX_ROWS], payloads[MAX_ROWS][2], versions[MAX_ROWS], notes[MAX_ROWS];
    float float_versions[MAX_ROWS];
    uint64_t frames[MAX_ROWS][2];
    Extent texts[MAX_ROWS];
} Rows;

/* Initializes the sources of a write or the targets of a read. */
#define COLUMNS_OF(rows)                                                                           \
    {                                                                                              \
        (char *)(rows).ids, (char *)(rows).payloads, (char *)(rows).versions,                      \
            (char *)(rows).frames, (char *)(rows).texts, NULL, (char *)(rows).notes, NULL          \
    }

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
    rows->frames[r][0] = id + version;
    rows->frames[r][1] = id + version + 1;
    rows->texts[r] = (Extent){(uint64_t)rows->payloads[r], (id + version) % 3 * sizeof(uint64_t)};
}

static inline bool is_whole(const Rows *rows, uint64_t r) {
    uint64_t payload = payload_of(rows->ids[r], rows->versions[r]);
    return rows->payloads[r][0] == payload && rows->payloads[r][1] == payload;
}

static inline bool has_its_values(const Rows *rows, uint64_t r) {
    uint64_t sum = rows->ids[r] + rows->versions[r];
    Extent text = rows->texts[r];
    return rows->frames[r][0] == sum && rows->frames[r][1] == sum + 1 &&
           text.length == sum % 3 * sizeof(uint64_t) &&
           (!text.length || memcmp((const void *)text.place, rows->payloads[r], text.length) == 0);
}

#endif

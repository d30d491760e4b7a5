#include "fake_files.h"

#include <stdlib.h>
#include <string.h>

#include "schedule.h"
#include "scheduler.h"

Files files;
Table *table;

#define TABLE_BYTES (sizeof(Table) + COLUMNS * sizeof(Column))

void reset_files(uint64_t capacity) {
    memset(&files, 0, sizeof files);
    for (unsigned j = 0; j < JOURNAL_FILES; j++)
        files.control.journals[j].size = JOURNAL_BYTES;

    Column columns[COLUMNS] = {
        {(char *)files.rows.ids, sizeof *files.rows.ids, 0},
        {(char *)files.rows.payloads, sizeof *files.rows.payloads, 0},
        {(char *)files.rows.versions, sizeof *files.rows.versions, 0},
        {(char *)files.streams, sizeof *files.streams, 0},
        {(char *)files.rows.notes, sizeof *files.rows.notes, 0},
        {(char *)files.rows.float_versions, sizeof *files.rows.float_versions, VERSION + 1},
    };
    if (!table) table = malloc(TABLE_BYTES);
    *table = (Table){.capacity = capacity,
                     .lanes = 1,
                     .log_length = LOG_LENGTH,
                     .max_journal = JOURNAL_BYTES,
                     .stamps = files.stamps,
                     .edited = files.edited,
                     .priorities = (Priorities *)files.priorities,
                     .count = FIRST_COLUMNS};
    memcpy(table->columns, columns, sizeof columns);
}

void open_files(Ring *ring, unsigned process) {
    static Table *tables[MAX_TASKS + 1];
    if (!tables[process]) tables[process] = malloc(TABLE_BYTES);
    ring->control = &files.control;
    ring->table = memcpy(tables[process], table, TABLE_BYTES);
}

size_t bind_late(size_t count) {
    Table *own = current->process->ring.table;
    if (own->late < count) {
        raise_to(&files.control.late, count);
        step(__LINE__);
        raise_to(&own->late, count);
    }
    return own->late;
}

Outcome map_journal(Ring *ring, const Table *, unsigned journal, size_t bytes, char **data) {
    require(journal < JOURNAL_FILES && bytes <= JOURNAL_BYTES, "a journal is out of bounds");
    ring->journals[journal].data = *data = files.journals[journal];
    return DONE;
}

Outcome map_receipt(Ring *, uint32_t, Receipt **receipt) {
    *receipt = &files.receipt;
    return DONE;
}

#include "fake_files.h"

#include <stdlib.h>
#include <string.h>

#include "schedule.h"

Files files;
Table *table;

void reset_files(uint64_t capacity) {
    memset(&files, 0, sizeof files);
    for (unsigned j = 0; j < JOURNAL_FILES; j++)
        files.control.journals[j].size = JOURNAL_BYTES;

    Column columns[COLUMNS] = {
        {(char *)files.rows.ids, sizeof *files.rows.ids},
        {(char *)files.rows.payloads, sizeof *files.rows.payloads},
        {(char *)files.rows.versions, sizeof *files.rows.versions},
        {(char *)files.streams, sizeof *files.streams},
    };
    if (!table) table = malloc(sizeof *table + sizeof columns);
    *table = (Table){.capacity = capacity,
                     .lanes = 1,
                     .log_length = LOG_LENGTH,
                     .max_journal = JOURNAL_BYTES,
                     .stamps = files.stamps,
                     .edited = files.edited,
                     .priorities = (Priorities *)files.priorities,
                     .count = COLUMNS};
    memcpy(table->columns, columns, sizeof columns);
}

void open_files(Ring *ring) {
    ring->control = &files.control;
    ring->table = table;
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

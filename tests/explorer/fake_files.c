#include "fake_files.h"

#include <stdlib.h>
#include <string.h>

#include "schedule.h"
#include "scheduler.h"

Files files;
Table *table;
Arena *arena;
bool is_queue;

#define TABLE_BYTES (sizeof(Table) + COLUMNS * sizeof(Column))

static void add_arena(Column *columns, uint64_t capacity) {
    static Arena mapped;
    mapped = (Arena){.capacity = capacity,
                     .budget = one_in(3) ? 64 + 32 * below(4) : NO_BOUND,
                     .reach = below(capacity / 2 + 1),
                     .hint_count = HINTS,
                     .shared = &files.arena,
                     .bases = files.bases,
                     .hints = files.hints};
    arena = &mapped;
    files.arena.size = ARENA_BYTES;
    columns[FRAMES] = (Column){(char *)files.frames, sizeof *files.frames,
                               .codec = {2, ARRAY | SHARED, 2, sizeof(uint64_t), 1}};
    columns[TEXT] = (Column){(char *)files.rows.texts, sizeof(Extent), .codec = {.extents = 1}};
}

void reset_files(uint64_t capacity, bool is_ranked) {
    memset(&files, 0, sizeof files);
    for (unsigned j = 0; j < JOURNAL_FILES; j++)
        files.control.journals[j].size = JOURNAL_BYTES;

    Column columns[COLUMNS] = {
        [ID] = {(char *)files.rows.ids, .width = sizeof *files.rows.ids},
        [PAYLOAD] = {(char *)files.rows.payloads, .width = sizeof *files.rows.payloads},
        [VERSION] = {(char *)files.rows.versions, .width = sizeof *files.rows.versions},
        [STREAM] = {(char *)files.streams, .width = sizeof *files.streams},
        [NOTE] = {(char *)files.rows.notes, .width = sizeof *files.rows.notes},
        [FLOAT_VERSION] = {(char *)files.rows.float_versions, sizeof *files.rows.float_versions,
                           .integers = VERSION + 1},
    };
    arena = NULL;
    if (!is_ranked && one_in(2)) add_arena(columns, capacity);
    if (!table) table = malloc(TABLE_BYTES);
    *table = (Table){.capacity = capacity,
                     .lanes = 1,
                     .log_length = LOG_LENGTH,
                     .max_journal = JOURNAL_BYTES,
                     .is_ranked = is_ranked,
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
    ring->arena = arena;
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

Outcome map_journal(Ring *ring, unsigned journal, size_t bytes, char **data) {
    require(journal < JOURNAL_FILES && bytes <= JOURNAL_BYTES, "a journal is out of bounds");
    static Region regions[JOURNAL_FILES];
    *data = regions[journal].data = files.journals[journal];
    ring->journals[journal].region = &regions[journal];
    return DONE;
}

Outcome map_arena(Arena *, size_t bytes, char **data) {
    require(bytes <= ARENA_BYTES, "a block is out of bounds");
    *data = files.blocks;
    return DONE;
}

Outcome map_receipt(Ring *, uint32_t, Receipt **receipt) {
    *receipt = &files.receipt;
    return DONE;
}

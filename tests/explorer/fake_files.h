/* Stands in for mapping.c: all the files of one small ring, in one struct. */
#ifndef EXPLORER_FAKE_FILES_H
#define EXPLORER_FAKE_FILES_H

#include "protocol/ring.h"
#include "rows.h"

#define JOURNAL_FILES 32
#define JOURNAL_BYTES 1280
#define ARENA_BYTES 7168 /* all the blocks that there can be */
#define HINTS 8
#define LOG_LENGTH 8

typedef struct {
    Control control;
    Rows rows;
    uint64_t streams[MAX_ROWS];
    Word stamps[MAX_ROWS], edited[FIRST_COLUMNS];
    Receipt receipt;
    Extent frames[MAX_ROWS][2];
    ArenaControl arena;
    Word bases[MAX_ROWS], hints[HINTS];
    char blocks[ARENA_BYTES];
    alignas(CACHE_LINE) char priorities[sizeof(Priorities) + sizeof(Word[MAX_ROWS + LOG_LENGTH])];
    alignas(CACHE_LINE) char journals[JOURNAL_FILES][JOURNAL_BYTES];
} Files;

extern Files files;
extern Table *table;
extern Arena *arena;  /* or NULL */
extern bool is_queue; /* only requests differ, not the files */

void reset_files(uint64_t capacity, bool is_ranked);
/* Each process has a table of its own, as it maps late columns in its own time. */
void open_files(Ring *ring, unsigned process);
/* Maps the first `count` late columns for the current task's process, and returns how many it has.
 */
size_t bind_late(size_t count);

#endif

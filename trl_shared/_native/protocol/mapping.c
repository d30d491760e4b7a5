/* Validates and maps a ring's files: corruption is an error, never a crash (G9). */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/ring.h"

#define PATH_BYTES 4096

static Outcome failure(void) { return errno == EBADMSG || errno == ENOENT ? DAMAGED : FAILED; }

/* `name` may hold one %zu, for `number`. */
static bool join_path(char path[PATH_BYTES], const char *folder, const char *name, size_t number) {
    char file[64];
    snprintf(file, sizeof file, name, number);
    if (snprintf(path, PATH_BYTES, "%s/%s", folder, file) < PATH_BYTES) return true;
    errno = ENAMETOOLONG;
    return false;
}

static void *map_file(const char *folder, const char *name, size_t number, size_t needed,
                      size_t length) {
    char path[PATH_BYTES];
    return join_path(path, folder, name, number) ? os_map(path, needed, length) : NULL;
}

static Control *map_control(const char *folder) {
    return map_file(folder, "control", 0, sizeof(Control), sizeof(Control));
}

/* Writes only the header. Zeros are the commit word and the state of an empty ring, and the other
 * words of format 2 mean the same in format 3. The version is written last, because it marks a
 * creation or a migration as complete. */
Outcome ring_format(const char *folder) {
    Control *control = map_control(folder);
    if (!control) return failure();
    control->magic = MAGIC;
    control->size = sizeof(Control);
    atomic_store(&control->version, FORMAT_VERSION);
    os_unmap(control, sizeof(Control));
    return DONE;
}

Outcome ring_open(Ring *ring, const char *folder) {
    ring->folder = malloc(strlen(folder) + 1);
    if (!ring->folder) return FAILED;
    strcpy(ring->folder, folder);

    const Control *control = ring->control = map_control(folder);
    if (!control) return failure();
    uint64_t version = control->magic == MAGIC ? atomic_load(&control->version) : 0;
    if (version == 2) return OUTDATED;
    return version == FORMAT_VERSION && control->size == sizeof(Control) ? DONE : DAMAGED;
}

Outcome ring_acquire_token(Ring *ring) {
    char path[PATH_BYTES];
    bool has_one = join_path(path, ring->folder, "control", 0) &&
                   token_acquire(&ring->token, path, &ring->control->tokens);
    return has_one ? DONE : failure();
}

/* After a reboot, the disk may lack a journal file's growth and the most recently issued ids.
 * Calling this on a ring that is in use is harmless. */
void ring_recover_from_reboot(Ring *ring) {
    Control *control = ring->control;
    for (unsigned j = 0; j < MAX_JOURNALS; j++)
        atomic_store(&control->journals[j].size, 0);
    atomic_fetch_add(&control->tokens, 1 << 28);
    atomic_fetch_add(&control->counters[STREAMS], (uint64_t)1 << 32);
    atomic_fetch_add(&control->more_counters[REMOTE_WRITERS - COUNTERS], RECEIPTS);
}

static size_t priority_bytes(const Table *table) {
    return sizeof(Priorities) + (cells_of(table) + table->log_length) * sizeof(Word);
}

static void unmap_columns(const Table *table, size_t first, size_t end) {
    for (size_t c = first; c < end; c++)
        os_unmap(table->columns[c].data, table->capacity * table->columns[c].width);
}

static void free_table(Table *table) {
    if (!table) return;
    unmap_columns(table, 0, table->count + table->late);
    os_unmap(table->stamps, table->capacity * sizeof(Word));
    os_unmap(table->edited, table->count * sizeof(Word));
    os_unmap(table->priorities, priority_bytes(table));
    free(table);
}

static void *map_whole(const char *folder, const char *name, size_t number, size_t bytes) {
    return map_file(folder, name, number, bytes, bytes);
}

static bool map_table(Table *table, const char *folder) {
    for (size_t c = 0; c < table->count; c++) {
        size_t bytes = table->capacity * table->columns[c].width;
        const char *name = c + 1 < table->count ? "%zu" : "streams";
        table->columns[c].data = map_whole(folder, name, c, bytes);
        if (!table->columns[c].data) return false;
    }
    return (table->stamps = map_whole(folder, "stamps", 0, table->capacity * sizeof(Word))) &&
           (table->edited = map_whole(folder, "edited", 0, table->count * sizeof(Word))) &&
           (table->priorities = map_whole(folder, "priorities", 0, priority_bytes(table)));
}

/* `sizes` has no mappings, and does not count the column of stream ids. */
Outcome ring_bind(Ring *ring, const char *columns, const Table *sizes, const uint64_t *widths) {
    size_t count = sizes->count;
    Table *table = calloc(1, sizeof(Table) + (count + 1 + MAX_LATE) * sizeof(Column));
    if (!table) return FAILED;
    *table = *sizes;
    table->count = count + 1;
    for (size_t c = 0; c <= count; c++)
        table->columns[c].width = c < count ? widths[c] : sizeof(uint64_t);

    Outcome outcome = map_table(table, columns) ? DONE : failure();
    Table *none = NULL;
    /* Release [mapped]. If another thread won the race, its table is equivalent. */
    if (outcome != DONE || !atomic_compare_exchange_strong(&ring->table, &none, table)) {
        int error = errno;
        free_table(table);
        errno = error;
    }
    return outcome;
}

static bool can_widen(const Table *table, const Column *floats, size_t column) {
    size_t integers = floats->integers - 1;
    return integers < column && table->columns[integers].width == 2 * floats->width &&
           floats->width % (table->lanes * sizeof(float)) == 0;
}

/* Maps the `count` late columns that follow the first `first`, unless they are mapped. Only one
 * thread of a process may call this at a time. */
Outcome ring_bind_late(Ring *ring, const char *folder, size_t first, const Column *sizes,
                       size_t count) {
    Table *table = atomic_load(&ring->table);
    if (atomic_load(&table->late) != first) return DONE;
    if (count > MAX_LATE - first) return DAMAGED;

    size_t start = table->count + first;
    for (size_t c = start; c < start + count; c++) {
        Column *column = &table->columns[c];
        *column = sizes[c - start];
        errno = EBADMSG;
        if (!column->integers || can_widen(table, column, c))
            column->data = map_whole(folder, "%zu", c - 1, table->capacity * column->width);
        if (!column->data) {
            int error = errno;
            unmap_columns(table, start, c);
            errno = error;
            return failure();
        }
    }
    raise_to(&ring->control->late, first + count);
    atomic_store(&table->late, first + count); /* Release [mapped]. */
    return DONE;
}

/* A journal is mapped once, at the largest size that its file can reach, so a mapping is never
 * replaced while another thread reads it. */
Outcome map_journal(Ring *ring, const Table *table, unsigned journal, size_t bytes, char **data) {
    Mapping *mapping = &ring->journals[journal];
    /* Acquire [mapped]. */
    if (bytes > atomic_load_explicit(&mapping->checked, memory_order_acquire)) {
        char *none = NULL;
        char *fresh = map_file(ring->folder, "journal-%zu", journal, bytes, table->max_journal);
        if (!fresh) return failure();
        if (!atomic_compare_exchange_strong(&mapping->data, &none, fresh))
            os_unmap(fresh, table->max_journal);
        raise_to(&mapping->checked, bytes); /* Release [mapped]. */
    }
    *data = atomic_load_explicit(&mapping->data, memory_order_relaxed);
    return DONE;
}

/* `number` counts from 1. The receipts file exists only once there has been a remote writer. */
Outcome map_receipt(Ring *ring, uint32_t number, Receipt **receipt) {
    if (number > RECEIPTS) return DAMAGED;
    if (!atomic_load(&ring->receipts)) {
        Receipt *none = NULL;
        Receipt *fresh = map_whole(ring->folder, "receipts", 0, RECEIPTS * sizeof(Receipt));
        if (!fresh) return failure();
        if (!atomic_compare_exchange_strong(&ring->receipts, &none, fresh))
            os_unmap(fresh, RECEIPTS * sizeof(Receipt));
    }
    *receipt = atomic_load(&ring->receipts) + (number - 1);
    return DONE;
}

void ring_close(Ring *ring) {
    token_release(&ring->token);
    Table *table = atomic_load(&ring->table);
    for (unsigned j = 0; table && j < MAX_JOURNALS; j++)
        os_unmap(atomic_load(&ring->journals[j].data), table->max_journal);
    free_table(table);
    os_unmap(atomic_load(&ring->receipts), RECEIPTS * sizeof(Receipt));
    os_unmap(ring->control, sizeof(Control));
    free(ring->folder);
}

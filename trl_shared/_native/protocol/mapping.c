/* Validates and maps a ring's files: corruption is an error, never a crash (G9). */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/ring.h"

#define PATH_BYTES 4096
#define SMALLEST_REGION (16 << 20)

static Outcome failure(void) { return errno == EBADMSG || errno == ENOENT ? DAMAGED : FAILED; }

/* `name` may hold one %zu, for `number`. */
static bool join_path(char path[PATH_BYTES], const char *folder, const char *name, size_t number) {
    char file[64];
    snprintf(file, sizeof file, name, number);
    if (snprintf(path, PATH_BYTES, "%s/%s", folder, file) < PATH_BYTES) return true;
    errno = ENAMETOOLONG;
    return false;
}

static void *map_file(const char *folder, const char *name, size_t number, size_t *needed,
                      size_t length) {
    char path[PATH_BYTES];
    return join_path(path, folder, name, number) ? os_map(path, needed, length) : NULL;
}

static char *copy_of(const char *path) {
    char *copy = malloc(strlen(path) + 1);
    return copy ? strcpy(copy, path) : NULL;
}

static void *map_whole(const char *folder, const char *name, size_t number, size_t bytes) {
    return map_file(folder, name, number, &(size_t){bytes}, bytes);
}

static Control *map_control(const char *folder) {
    return map_whole(folder, "control", 0, sizeof(Control));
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
    if (!(ring->folder = copy_of(folder))) return FAILED;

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
Outcome ring_bind(Ring *ring, const char *columns, const Table *sizes, const Column *widths) {
    size_t count = sizes->count;
    Table *table = calloc(1, sizeof(Table) + (count + 1 + MAX_LATE) * sizeof(Column));
    if (!table) return FAILED;
    *table = *sizes;
    table->count = count + 1;
    for (size_t c = 0; c <= count; c++)
        table->columns[c] = c < count ? widths[c] : (Column){.width = sizeof(uint64_t)};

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

/* Makes `region` the mapping's, unless that has one with `bytes` bytes. */
static bool replace_region(Mapping *mapping, Region *region, size_t bytes) {
    region->outgrown = atomic_load(&mapping->region);
    do {
        if (region->outgrown && region->outgrown->length >= bytes) return false;
    } while (!atomic_compare_exchange_strong(&mapping->region, &region->outgrown, region));
    if (region->outgrown) os_forget_pages(region->outgrown->data, region->outgrown->length);
    return true;
}

/* A region extends past the end of its file, so it is seldom outgrown. */
static Outcome map_growing(Mapping *mapping, const char *folder, const char *name, size_t number,
                           size_t bytes, char **data) {
    /* Acquire [mapped]. */
    if (bytes > atomic_load_explicit(&mapping->checked, memory_order_acquire)) {
        if (bytes > PTRDIFF_MAX / 4) return DAMAGED;
        Region *region = malloc(sizeof *region);
        if (!region) return FAILED;
        size_t size = bytes;
        region->length = bytes < SMALLEST_REGION / 2 ? SMALLEST_REGION : 2 * bytes;
        region->data = map_file(folder, name, number, &size, region->length);
        Outcome outcome = region->data ? DONE : failure();
        if (outcome != DONE || !replace_region(mapping, region, bytes)) {
            os_unmap(region->data, region->length);
            free(region);
        }
        if (outcome != DONE) return outcome;
        size_t length = atomic_load(&mapping->region)->length;
        raise_to(&mapping->checked, size < length ? size : length); /* Release [mapped]. */
    }
    *data = atomic_load(&mapping->region)->data;
    return DONE;
}

static void unmap_regions(Mapping *mapping) {
    for (Region *region = atomic_load(&mapping->region), *next; region; region = next) {
        next = region->outgrown;
        os_unmap(region->data, region->length);
        free(region);
    }
}

Outcome map_journal(Ring *ring, unsigned journal, size_t bytes, char **data) {
    return map_growing(&ring->journals[journal], ring->folder, "journal-%zu", journal, bytes, data);
}

Outcome map_arena(Arena *arena, size_t bytes, char **data) {
    return map_growing(&arena->blocks, arena->folder, "arena", 0, bytes, data);
}

static void free_arena(Arena *arena) {
    if (!arena) return;
    unmap_regions(&arena->blocks);
    os_unmap(arena->shared, sizeof(ArenaControl));
    os_unmap(arena->bases, arena->capacity * sizeof(Word));
    os_unmap(arena->hints, arena->hint_count * sizeof(Word));
    free(arena->folder);
    free(arena);
}

/* Does nothing if the arena is mapped. `settings` has no mappings, and `late` counts the late
 * columns of the schema that brought it. */
Outcome ring_bind_arena(Ring *ring, const char *folder, const Arena *settings, size_t late) {
    if (atomic_load(&ring->arena)) return DONE;
    Arena *arena = malloc(sizeof *arena), *none = NULL;
    if (!arena) return FAILED;
    *arena = *settings;
    bool is_mapped =
        (arena->folder = copy_of(folder)) &&
        (arena->shared = map_whole(folder, "arena-control", 0, sizeof(ArenaControl))) &&
        (arena->bases = map_whole(folder, "bases", 0, arena->capacity * sizeof(Word))) &&
        (arena->hints = map_whole(folder, "hints", 0, arena->hint_count * sizeof(Word)));

    Outcome outcome = is_mapped ? DONE : failure();
    /* From here on, no process that lacks the arena's descriptors commits. */
    if (is_mapped) raise_to(&ring->control->late, late);
    /* Release [mapped]. If another thread won the race, its arena is equivalent. */
    if (outcome != DONE || !atomic_compare_exchange_strong(&ring->arena, &none, arena)) {
        int error = errno;
        free_arena(arena);
        errno = error;
    }
    return outcome;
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
    for (unsigned j = 0; j < MAX_JOURNALS; j++)
        unmap_regions(&ring->journals[j]);
    free_table(atomic_load(&ring->table));
    free_arena(atomic_load(&ring->arena));
    os_unmap(atomic_load(&ring->receipts), RECEIPTS * sizeof(Receipt));
    os_unmap(ring->control, sizeof(Control));
    free(ring->folder);
}

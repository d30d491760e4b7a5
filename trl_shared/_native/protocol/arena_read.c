/* Reads the values of rows whose extents have been validated. A value never changes, so the copy is
 * right if its position is still at or above the tail afterwards (G2). */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/arena.h"

/* No shape is longer, so the shapes of borrowed arrays have been validated. */
#define NEVER_BORROWED (MAX_RANK * sizeof(int64_t))

static size_t extents_per_part(const Table *table, const Gather *gather, size_t column) {
    return gather->targets[column] ? table->columns[column].codec.extents / gather->parts : 0;
}

size_t extents_wanted(const Table *table, const Gather *gather) {
    size_t count = 0;
    for (size_t c = 0; c < table->count + gather->late; c++)
        count += extents_per_part(table, gather, c);
    return count;
}

/* Returns them row by row, in memory that the caller frees. */
Extent *copy_extents(Ring *ring, const Table *table, const Gather *gather, const Row *rows,
                     size_t count) {
    Extent *extents = malloc(count * extents_wanted(table, gather) * sizeof(Extent)), *to = extents;
    for (const Row *row = rows; extents && row < rows + count; row++)
        for (size_t c = 0; c < table->count + gather->late; c++) {
            size_t wanted = extents_per_part(table, gather, c);
            if (wanted) memcpy(to, find_part(ring, table, gather, row, c), wanted * sizeof(Extent));
            to += wanted;
        }
    return extents;
}

typedef struct {
    Ring *ring;
    const View *view;
    const Gather *gather;
    Decoder decoder;
} Reader;

/* Replaces a position by an address. A value that lies in several pieces is joined first. */
static Outcome find_value(Reader *reader, Row *row, Extent *extent) {
    uint64_t position = extent->place, head = reader->view->arena_state.head;
    if (position & RELATIVE) {
        const char *staged = NULL;
        if (row->pending)
            staged = staged_value(&row->pending->change, journal_with(reader->ring, row), *extent);
        extent->place = (uint64_t)staged;
        row->is_in_place = false;
        return staged ? DONE : DAMAGED;
    }
    if (position < reader->view->arena_state.tail || position > head ||
        extent->length > head - position)
        return DAMAGED;
    if (position < row->lowest) row->lowest = position;

    char *piece, *joined = NULL;
    for (uint64_t done = 0, length; done < extent->length; done += length) {
        length = extent->length - done;
        Outcome outcome = locate(reader->view->arena, position + done, &piece, &length);
        if (outcome != DONE) return outcome;
        if (length == extent->length) break;
        if (!joined && !(joined = pile_add(&reader->decoder.scratch, extent->length)))
            return FAILED;
        memcpy(joined + done, piece, length);
    }
    extent->place = (uint64_t)(joined ? joined : piece);
    row->is_in_place &= !joined;
    __builtin_prefetch(piece);
    return DONE;
}

static Outcome find_values(Reader *reader, Row *row, Extent *extents, size_t count) {
    row->lowest = UINT64_MAX;
    row->is_in_place = true;
    Outcome outcome = DONE;
    for (Extent *extent = extents; outcome == DONE && extent < extents + count; extent++)
        if (extent->length) outcome = find_value(reader, row, extent);
    return outcome;
}

static Outcome decode_row(Reader *reader, const Row *row, const Extent *extents) {
    const Table *table = reader->view->table;
    const Gather *gather = reader->gather;
    Pile *pile = gather->pile;
    uint64_t longest = pile && pile->borrows && row->is_in_place ? NEVER_BORROWED : UINT64_MAX;
    if (longest != UINT64_MAX) raise_to(&pile->lowest, ~row->lowest);
    for (size_t c = 0; c < table->count + gather->late; c++) {
        size_t count = extents_per_part(table, gather, c);
        if (!count) continue;
        const Codec *codec = &table->columns[c].codec;
        char *to = gather->targets[c] + row->position * target_width(table, gather, c);
        if (holds_arrays(codec, gather->encoded)
                ? !decode_arrays(&reader->decoder, codec, extents, count, to)
                : !copy_encoded(&reader->decoder, extents, count, (Extent *)to, pile, longest))
            return errno == EBADMSG ? DAMAGED : FAILED;
        extents += count;
    }
    return DONE;
}

/* Marks the rows whose values may have been overwritten as torn. */
Outcome fetch_values(Ring *ring, const View *view, const Gather *gather, Row *rows, size_t count,
                     Extent *extents) {
    Reader reader = {.ring = ring, .view = view, .gather = gather};
    size_t per_row = extents_wanted(view->table, gather);
    STEP("reading values");
    for (size_t r = 0; r < count; r++)
        if (!rows[r].is_torn)
            rows[r].outcome = find_values(&reader, &rows[r], extents + r * per_row, per_row);
    for (size_t r = 0; r < count; r++)
        if (!rows[r].is_torn && rows[r].outcome == DONE)
            rows[r].outcome = decode_row(&reader, &rows[r], extents + r * per_row);
    int error = errno;
    pile_free(&reader.decoder.scratch);
    errno = error;

    ArenaState now;
    atomic_thread_fence(memory_order_acquire); /* Acquire [overwrite] [reuse]. */
    read_arena_state(ring->control, view->arena, &now);
    for (Row *row = rows; row < rows + count; row++) {
        if (row->is_torn) continue;
        row->is_torn = row->lowest < now.tail || has_left_its_journal(ring->control, row);
        if (!row->is_torn && row->outcome != DONE) return row->outcome;
    }
    return DONE;
}

/* Whether the copies that the caller has made of borrowed values are right. */
bool is_intact(Ring *ring, const Pile *pile) {
    if (!pile->lowest) return true;
    ArenaState now;
    atomic_thread_fence(memory_order_acquire); /* Acquire [overwrite]. */
    read_arena_state(ring->control, atomic_load(&ring->arena), &now);
    return ~pile->lowest >= now.tail;
}

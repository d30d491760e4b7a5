/* Stages an operation's values, and copies them to the arena. In a journal they follow everything
 * else: first the rows' bases, if the operation sets them, and then the bytes that are new. */
#include <string.h>

#include "protocol/arena.h"
#include "system/copy.h"

#define DEMAND_LAPS 4

static bool sets_bases(const Request *request) { return request->kind == APPEND || request->moves; }

static size_t base_bytes(const Request *request) {
    return sets_bases(request) ? aligned(request->rows * sizeof(Word)) : 0;
}

size_t value_bytes(const Request *request) {
    return base_bytes(request) + (request->values ? request->values->bytes : 0);
}

static Word *hint_for(const Arena *arena, const Value *value) {
    return &arena->hints[value->hash & (arena->hint_count - 1)];
}

/* Whether the arena holds this very value at `position`. Bytes from the tail up to the head do not
 * change, once their copy has finished; and the commit checks them against the barrier. */
static bool is_stored_at(const View *view, const Value *value, uint64_t position) {
    const ArenaState *state = &view->arena_state;
    if (position < state->tail || position > state->head || value->length > state->head - position)
        return false;
    for (unsigned p = 0; p < view->count; p++)
        if (copies_to(&view->pending[p].change.arena, position, position + value->length))
            return false;

    for (uint64_t done = 0, length; done < value->length; done += length) {
        char *stored;
        length = value->length - done;
        if (locate(view->arena, position + done, &stored, &length) != DONE ||
            memcmp(stored, value->data + done, length) != 0)
            return false;
    }
    return true;
}

/* An edit, and a sweep below its own start, would only find the values that they replace. */
static uint64_t first_worth_sharing(const View *view, const Request *request) {
    const ArenaState *state = &view->arena_state;
    if (request->kind == APPEND) return state->tail;
    if (!request->moves || state->sweep <= view->state.floor) return state->barrier;
    return atomic_load(&view->arena->bases[view->state.floor % view->table->capacity]);
}

/* Keeping bytes behind the oldest row costs as much as storing them again. So the barrier falls
 * back by the frames that it made writers store again, and creeps forward over a few laps. */
static void adjust_demand(const View *view, uint64_t rows, uint64_t missed) {
    Word *word = &view->arena->shared->demand;
    uint64_t demand = atomic_load(word), span = view->arena_state.head - view->arena_state.tail;
    if (demand > span) demand = span;
    demand -=
        (uint64_t)((double)demand * (double)rows / (double)(DEMAND_LAPS * view->table->capacity));
    atomic_store(word, demand + missed);
}

/* Gives each value a position: that of an equal frame in the arena, or one in the journal. */
static void place_values(const View *view, const Request *request, char *staged, Change *change) {
    Values *values = request->values;
    uint64_t missed = 0, counted_from = view ? first_worth_sharing(view, request) : 0;
    for (Value *value = values->values + 1; value < values->values + values->count; value++) {
        if (view && value->flags & SHARED) {
            value->place = atomic_load_explicit(hint_for(view->arena, value), memory_order_relaxed);
            if (value->place >= counted_from && is_stored_at(view, value, value->place)) {
                if (value->place >= view->arena_state.barrier) {
                    if (value->place < change->lowest) change->lowest = value->place;
                    continue;
                }
                missed += value->length;
            }
        }
        memcpy(staged + change->arena.bytes, value->data, value->length);
        value->place = RELATIVE | change->arena.bytes;
        change->arena.bytes += value->length;
    }
    if (view) adjust_demand(view, request->rows, missed);
}

/* A row's base is at or below the values of the later rows too, so that bases never fall. */
static void stage_bases(const Request *request, char *bases, const Change *change) {
    const Values *values = request->values;
    uint64_t base = RELATIVE | change->arena.bytes;
    for (uint64_t row = request->rows; row--;) {
        for (size_t e = 0; values && e < values->per_row; e++) {
            const Value *value = &values->values[values->uses[row * values->per_row + e]];
            if (value->length && value->place < base) base = value->place;
        }
        memcpy(bases + row * sizeof base, &base, sizeof base);
    }
}

/* Only an estimate, as the rows are not validated, and others may use the same frames. */
static uint64_t replaced_bytes(const Table *table, const Request *request) {
    uint64_t total = 0;
    for (size_t c = 0; c < table->count + request->late; c++) {
        const Column *column = &table->columns[c];
        const Codec *codec = &column->codec;
        for (uint64_t row = 0; codec->extents && request->sources[c] && row < request->rows;
             row++) {
            uint64_t slot = request->tickets[row] % table->capacity;
            const Word *words = (const Word *)(column->data + slot * column->width);
            for (size_t e = 0; e < codec->extents; e += codec->flags & SHARED ? codec->stack : 1)
                total += atomic_load_explicit(&words[2 * e + 1], memory_order_relaxed);
        }
    }
    return total;
}

/* `stage` has zeroed the extents. With `shares`, frames that the arena has are not staged. */
Outcome stage_values(Ring *ring, const Request *request, bool shares, char *journal,
                     Change *change) {
    const Table *table = atomic_load(&ring->table);
    Values *values = request->values;
    size_t start = change->bytes - value_bytes(request);
    change->arena = (ArenaChange){.bases = sets_bases(request) ? start : 0,
                                  .values = start + base_bytes(request)};
    change->lowest = UINT64_MAX;
    if (request->kind == EDIT) change->replaced = replaced_bytes(table, request);

    if (values) {
        View view;
        shares &= atomic_load(&ring->arena)->hint_count > 0;
        Outcome outcome = shares ? take_view(ring, &view) : DONE;
        if (outcome != DONE) return outcome;
        place_values(shares ? &view : NULL, request, journal + change->arena.values, change);
    }
    for (size_t s = 0; values && s < values->source_count; s++) {
        size_t column = place_of(table, values->sources[s].column);
        write_extents(values, &values->sources[s],
                      (Extent *)staged_column(table, change, journal, column));
    }
    if (change->arena.bases) stage_bases(request, journal + start, change);
    return DONE;
}

/* No later row may point below the barrier, so a base that is capped by it stays at or below
 * theirs. */
uint64_t staged_base(const Change *change, const char *journal, uint64_t row) {
    const Word *bases = (const Word *)(journal + change->arena.bases);
    uint64_t base = atomic_load_explicit(&bases[row], memory_order_relaxed);
    base = resolved(&change->arena, base);
    return base < change->arena.state.barrier ? base : change->arena.state.barrier;
}

/* Returns the bytes of an extent that is RELATIVE, or NULL if it lies outside the journal. */
const char *staged_value(const Change *change, const char *journal, Extent extent) {
    uint64_t offset = extent.place & ~RELATIVE, bytes = change->arena.bytes;
    bool is_inside = offset <= bytes && extent.length <= bytes - offset;
    return is_inside ? journal + change->arena.values + offset : NULL;
}

static uint64_t slot_of_row(const Table *table, const Change *change, const char *journal,
                            uint64_t row) {
    return change->kind == APPEND ? (change->first + row) % table->capacity
                                  : edited_slot(table, change, journal, row);
}

static void copy_extents_to_ring(const Table *table, const Column *column, const Change *change,
                                 const char *journal, const Extent *staged) {
    for (uint64_t row = change->skip; row < change->rows; row++) {
        Extent *to =
            (Extent *)(column->data + slot_of_row(table, change, journal, row) * column->width);
        for (size_t e = 0; e < column->codec.extents; e++) {
            Extent extent = staged[row * column->codec.extents + e];
            extent.place = resolved(&change->arena, extent.place);
            memcpy(&to[e], &extent, sizeof extent);
        }
    }
}

/* Follows `copy_to_ring`. It depends only on the descriptor and the journal, so it too can be
 * repeated (G3). */
Outcome copy_values(Arena *arena, const Table *table, const Change *change, const char *journal) {
    for (uint64_t done = 0, length; done < change->arena.bytes; done += length) {
        char *to;
        length = change->arena.bytes - done;
        Outcome outcome = locate(arena, first_position(&change->arena) + done, &to, &length);
        if (outcome != DONE) return outcome;
        copy_past_cache(to, journal + change->arena.values + done, length);
        STEP("copying values");
    }
    for (size_t c = 0; c < table->count + change->late; c++) {
        const Column *column = &table->columns[c];
        const char *staged =
            column->codec.extents ? staged_column(table, change, journal, c) : NULL;
        if (staged) copy_extents_to_ring(table, column, change, journal, (const Extent *)staged);
    }
    for (uint64_t row = change->skip; change->arena.bases && row < change->rows; row++)
        atomic_store_explicit(&arena->bases[slot_of_row(table, change, journal, row)],
                              staged_base(change, journal, row), memory_order_relaxed);
    fence_copies(); /* Release [finished]. */
    return DONE;
}

/* A hint that is lost or wrong only makes a later writer store a frame again. */
void leave_hints(const Arena *arena, const Values *values, const Change *change) {
    for (const Value *value = values->values; value < values->values + values->count; value++)
        if (arena->hint_count && value->flags & SHARED && value->place & RELATIVE)
            atomic_store_explicit(hint_for(arena, value), resolved(&change->arena, value->place),
                                  memory_order_relaxed);
}

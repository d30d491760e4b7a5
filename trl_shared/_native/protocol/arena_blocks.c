/* Maps the arena's positions to blocks of one file.
 *
 * The file only grows, and a block whose positions have passed the tail is used again for new ones.
 * So no memory is ever taken from under a slow reader or a paused writer (G7), and a full arena
 * makes no system call. Each block is about a hundredth of the file before it, which keeps both the
 * table and the waste small at any size.
 *
 * The table needs no commit: entries are only added, and whoever finds one half added finishes it.
 */
#include <string.h>

#include "protocol/arena.h"

typedef struct {
    uint64_t oldest, newest; /* the numbers of the entries in use */
    uint64_t last_block;
} Window;

static Window window_of(uint64_t word) {
    uint64_t newest = word / MAX_BLOCKS, last_block = word % MAX_BLOCKS;
    return (Window){newest - last_block, newest, last_block};
}

/* Like a floating-point number, with the low bits of `block` as its mantissa. */
static uint64_t block_offset(uint64_t block) {
    uint64_t exponent = block / BLOCKS_PER_DOUBLING, mantissa = block % BLOCKS_PER_DOUBLING;
    return BLOCK_UNIT * (exponent ? (BLOCKS_PER_DOUBLING + mantissa) << (exponent - 1) : mantissa);
}

static uint64_t block_of(uint64_t entry) { return entry % MAX_BLOCKS; }
static uint64_t start_of(uint64_t entry) { return entry / MAX_BLOCKS * BLOCK_UNIT; }

static uint64_t end_of(uint64_t entry) {
    return start_of(entry) + block_offset(block_of(entry) + 1) - block_offset(block_of(entry));
}

static Word *entry_at(const Arena *arena, uint64_t number) {
    return &arena->shared->blocks[number % MAX_BLOCKS];
}

uint64_t adopt_arena(Arena *arena, const ArenaState *state) {
    uint64_t origin = state->tail / BLOCK_UNIT, block = 0, entry;
    do {
        entry = (origin + block_offset(block) / BLOCK_UNIT) * MAX_BLOCKS + block;
        atomic_store(entry_at(arena, block), entry);
        atomic_store(&arena->shared->window, block * MAX_BLOCKS + block);
    } while (++block < MAX_BLOCKS - 1 && end_of(entry) < state->head);

    for (unsigned j = 0; j < MAX_JOURNALS; j++)
        for (unsigned d = 0; d < 2; d++)
            memcpy((void *)arena->shared->descriptors[j][d], state, sizeof *state);
    return block_offset(block);
}

static const Pending *copying_to(const Control *control, const View *view, uint64_t entry) {
    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++)
        if (copies_to(&pending->change.arena, start_of(entry), end_of(entry)) &&
            is_pending(control, pending->word))
            return pending;
    return NULL;
}

/* G5: the file grows for all of `bytes` or not at all. */
static Outcome check_room(Arena *arena, uint64_t block, uint64_t bytes, Reply *reply) {
    uint64_t end = block;
    while (block_offset(end) < block_offset(block) + bytes)
        if (++end == MAX_BLOCKS) return DAMAGED;
    char *data;
    *reply = (Reply){.value = block_offset(end), .detail = ARENA_FILE};
    if (reply->value > atomic_load(&arena->shared->size)) return NEEDS_ROOM;
    /* After a power cut, the file may be shorter than its recorded size. */
    Outcome outcome = map_arena(arena, reply->value, &data);
    return outcome == DAMAGED ? NEEDS_ROOM : outcome;
}

/* The table changes before the commit would break the seal, so the seal is first made stale. */
static bool unseal(Control *control, uint64_t word) {
    uint64_t seal = number_of(word) + 1;
    atomic_compare_exchange_strong(&control->seal, &seal, number_of(word));
    return break_seal(control, word);
}

Outcome extend_arena(Ring *ring, const View *view, uint64_t end, const Pending **awaited,
                     Reply *reply) {
    Arena *arena = view->arena;
    for (;;) {
        uint64_t word = atomic_load(&arena->shared->window);
        Window window = window_of(word);
        uint64_t oldest = atomic_load(entry_at(arena, window.oldest));
        uint64_t start = end_of(atomic_load(entry_at(arena, window.newest)));
        uint64_t next = atomic_load(entry_at(arena, window.newest + 1));
        if (atomic_load(&arena->shared->window) != word) continue;
        if (start >= end) return DONE;
        if (start < view->arena_state.head || start_of(next) > start) return DAMAGED;

        if (start_of(next) < start) {
            /* G2: no reader trusts these bytes any more, and no writer will touch them. */
            bool reuses = end_of(oldest) <= view->arena_state.tail;
            if (reuses && (*awaited = copying_to(ring->control, view, oldest))) return BLOCKED;
            uint64_t block = reuses ? block_of(oldest) : window.last_block + 1;
            Outcome outcome = reuses ? DONE : check_room(arena, block, end - start, reply);
            if (outcome != DONE) return outcome;
            if (!unseal(ring->control, view->word)) return FAILED;

            uint64_t entry = start / BLOCK_UNIT * MAX_BLOCKS + block;
            if (!atomic_compare_exchange_strong(entry_at(arena, window.newest + 1), &next, entry))
                continue;
            next = entry;
            STEP("extending");
        }
        bool is_new = block_of(next) > window.last_block;
        atomic_compare_exchange_strong(&arena->shared->window, &word, word + MAX_BLOCKS + is_new);
    }
}

/* Returns the number of the last entry that starts at or below `position`. */
static uint64_t search(const Arena *arena, Window window, uint64_t position) {
    uint64_t number = window.oldest;
    for (uint64_t count = window.last_block + 1; count > 1; count -= count / 2)
        if (start_of(atomic_load(entry_at(arena, number + count / 2))) <= position)
            number += count / 2;
    return number;
}

/* DAMAGED may also mean that `position` has passed the tail. */
Outcome locate(Arena *arena, uint64_t position, char **address, uint64_t *length) {
    uint64_t word = atomic_load(&arena->shared->window), number, entry;
    for (;;) {
        entry = atomic_load(entry_at(arena, number = search(arena, window_of(word), position)));
        if (start_of(entry) <= position && position < end_of(entry)) break;
        uint64_t searched = word;
        if ((word = atomic_load(&arena->shared->window)) == searched) return DAMAGED;
    }
    uint64_t offset = block_offset(block_of(entry)) + position - start_of(entry);

    /* Blocks that follow each other usually do so in the file too. */
    while (end_of(entry) - position < *length) {
        uint64_t next = atomic_load(entry_at(arena, ++number));
        if (start_of(next) == end_of(entry) && block_of(next) == block_of(entry) + 1)
            entry = next;
        else
            *length = end_of(entry) - position;
    }
    Outcome outcome = map_arena(arena, block_offset(block_of(entry) + 1), address);
    if (outcome == DONE) *address += offset;
    return outcome;
}

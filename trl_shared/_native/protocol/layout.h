/* The shared memory layout, as every process maps it. docs/format.md describes the same bytes. */
#ifndef TRL_LAYOUT_H
#define TRL_LAYOUT_H

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAGIC 0x44524853204c5254ull /* "TRL SHRD" */
#define FORMAT_VERSION 3
#define MAX_JOURNALS 256
#define MAX_LATE 1024 /* columns added after the first write */
#define CACHE_LINE 64

typedef _Atomic uint64_t Word;
_Static_assert(ATOMIC_LONG_LOCK_FREE == 2 && sizeof(long) == 8, "needs 64-bit atomics");

/* The commit word is (operation number, journal, descriptor, 0). A journal's status is the
 * commit word of its operation with a phase in the low bits, or IDLE. */
enum { IDLE = 0, PROPOSED = 1, COMMITTED = 2, PHASE_BITS = 3 };

static inline uint64_t make_word(uint64_t number, unsigned journal, unsigned descriptor) {
    return number << 11 | journal << 3 | descriptor << 2;
}
static inline uint64_t number_of(uint64_t word) { return word >> 11; }
static inline unsigned journal_of(uint64_t word) { return word >> 3 & (MAX_JOURNALS - 1); }
static inline unsigned descriptor_of(uint64_t word) { return word >> 2 & 1; }
static inline uint64_t without_phase(uint64_t status) { return status & ~(uint64_t)PHASE_BITS; }

/* The ring's state after an operation. Tickets from `floor` up to `cursor` are live. Since the last
 * restart, `inserted` rows were appended and `taken` transitions claimed. */
typedef struct {
    uint64_t floor, cursor, written, edits, restarts, shut_down, inserted, taken;
} State;

typedef enum { APPEND, EDIT, RESTART, SHUTDOWN, CLAIM, EVICT } Kind;

/* The arena's state after an operation. Live rows' values lie from `tail` up to `head`. */
typedef struct {
    uint64_t head, tail;
    uint64_t barrier; /* new rows may share only the frames from here on */
    uint64_t
        displaced;  /* roughly, the bytes that edits have displaced since the last sweep began */
    uint64_t sweep; /* the next row to move, if that is above the floor */
} ArenaState;

/* That state, and what the operation copies to the arena: the last `bytes` below its head. */
typedef struct {
    ArenaState state;
    uint64_t bytes;
    uint64_t values, bases; /* journal offsets; `bases` is 0 if the operation sets none */
} ArenaChange;

/* What an operation copies: rows `skip` to `rows` of a journal of `bytes` bytes. Their tickets lie
 * in the `span` tickets from `first`; an append covers the span, an edit lists its tickets. */
typedef struct {
    uint16_t kind;
    uint16_t late;    /* how many late columns the journal's header lists */
    uint32_t receipt; /* the number of the receipt that an append updates, plus 1; or 0 */
    uint64_t first, span, skip, rows, bytes;
    uint64_t priority;   /* the rows' maximum, tagged with `restarts`; 0 if all have the default */
    uint64_t priorities; /* journal offset of the priorities, or 0 if all rows have `priority` */

    ArenaChange arena; /* this has a descriptor in the arena's file, and the rest has none */
    uint64_t lowest;   /* the lowest position that the rows share with earlier ones */
    uint64_t replaced; /* EDIT: roughly, the bytes of the rows' old values */
} Change;

#define WORDS_IN(type) (sizeof(type) / sizeof(uint64_t))
#define CHANGE_WORDS (offsetof(Change, arena) / sizeof(uint64_t))

typedef struct {
    alignas(CACHE_LINE) Word state[WORDS_IN(State)];
    alignas(CACHE_LINE) Word change[CHANGE_WORDS];
} Descriptor;

#define TOKEN_SHIFT 24 /* in an owner word. Format 2 has a pid there, which reads as free */

typedef struct {
    alignas(CACHE_LINE) Word size; /* bytes reserved in the journal's file */
    Word owner;                    /* the holder; owner.c explains this word and the mutex */
    pthread_mutex_t mutex;
    Descriptor descriptors[2]; /* the commit word may name one, so a writer fills the other */
} Journal;

typedef enum {
    STREAMS,
    SEEDS,
    SAMPLE_CALLS,
    SAMPLED_ROWS,
    SAMPLE_WAITS,
    SAMPLE_POLLS,
    PRIORITIZED,
    STALE_UPDATES,
    COUNTERS,
    SHARD_WRITERS = COUNTERS, /* the rest are in `more_counters`: `counters` fills its line */
    REMOTE_WRITERS,
    EVICTED,
    ALL_COUNTERS
} Counter;

typedef enum { INSERTED, TAKEN, GOALS } Goal;

typedef struct {
    alignas(CACHE_LINE) uint64_t magic;
    Word version;
    uint64_t size; /* of this struct */
    Word more_counters[ALL_COUNTERS - COUNTERS];
    Word seal;   /* 1 + the last operation's number, if the disk is in sync with that operation */
    Word tokens; /* how many tokens have been issued */
    alignas(CACHE_LINE) Word commit;
    Word journals_used;
    Word late; /* how many late columns there are; raised before any operation writes to one */
    alignas(CACHE_LINE) _Atomic uint32_t event; /* a futex; bit 0 is set while there is a waiter */
    _Atomic uint32_t alarm;                     /* a futex for threads waiting for a target count */
    Word goals[GOALS];                          /* lowest awaited counts, inverted; 0 for none */
    alignas(CACHE_LINE) Word counters[COUNTERS];
    alignas(CACHE_LINE) Word status[MAX_JOURNALS]; /* contiguous, as every call scans them */
    Journal journals[MAX_JOURNALS];
} Control;

/* Records a remote writer's last append, to deduplicate retries. Writer `w` uses receipt `w %
 * RECEIPTS`, until a later writer takes it over. A mark is (w / RECEIPTS, the batch's sequence
 * number), so a receipt's mark only grows. */
#define RECEIPTS 65536
#define SEQUENCE_BITS 40
typedef struct {
    Word mark, ticket;
} Receipt;

/* The explorer defines these three, for an arena of a few bytes. */
#ifndef MAX_BLOCKS
#define MAX_BLOCKS 4096
#define BLOCKS_PER_DOUBLING 128
#define BLOCK_UNIT 4096 /* the bytes of the smallest block */
#endif

/* An entry of `blocks` is (its first position in units, a block). Entry `n` is at `n % MAX_BLOCKS`.
 * `window` is (the newest entry, the highest block); each block has one entry in use. So zeros
 * describe an arena whose first block holds its first positions. */
typedef struct {
    alignas(CACHE_LINE) Word size; /* bytes reserved in the file of blocks */
    Word window;
    Word demand; /* how much further back frames are worth sharing, in bytes; only a guide */
    alignas(CACHE_LINE) Word descriptors[MAX_JOURNALS][2][WORDS_IN(ArenaChange)];
    Word blocks[MAX_BLOCKS];
} ArenaControl;

/* In a ranked ring, rows are replaced where they are and have no streams. The word of a row's
 * stream id is added to its generation instead, and each replacement raises it by this much. The
 * number is prime, so that the tags of priorities do not repeat. */
#define REPLACEMENT 2654435761u

/* A priority is the bits of a non-negative float, so priorities compare as integers. */
typedef uint32_t Priority;
#define DEFAULT_PRIORITY 0x3f800000u /* 1.0 */

/* A tagged priority is valid only for one generation, or between two restarts. With another tag the
 * default applies, so a zero word needs no initialization and a stale word no clearing. */
static inline uint64_t stored_tag(uint64_t tag) { return tag % UINT32_MAX + 1; }
static inline uint64_t tagged(uint64_t tag, Priority priority) {
    return stored_tag(tag) << 32 | priority;
}
static inline bool has_tag(uint64_t word, uint64_t tag) { return word >> 32 == stored_tag(tag); }

/* A cell is one transition's place: slot * lanes + lane. */
typedef struct {
    alignas(CACHE_LINE) Word largest; /* the running maximum, tagged with `restarts` */
    alignas(CACHE_LINE) Word logged;  /* total entries ever added to the log */
    alignas(CACHE_LINE) Word cells[]; /* each tagged with its generation; then the log */
} Priorities;

#endif

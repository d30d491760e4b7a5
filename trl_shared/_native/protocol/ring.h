/* One process's handle on a ring. Nothing here touches Python, so all of it runs without the GIL.
 *
 * Each release names its acquire by one of these labels:
 *   [descriptor]  a descriptor is written before the word or status that names it;
 *   [reuse]       a journal or descriptor is rewritten only after its status is withdrawn;
 *   [overwrite]   the ring is written only after the commit and the stamps that announce it;
 *   [finished]    an operation's rows are in the ring before its status is withdrawn;
 *   [held]        a journal's holder is done with it before the next one has it;
 *   [mapped]      a mapping is complete before another thread of this process sees it.
 * Operations with no order given are sequentially consistent.
 */
#ifndef TRL_RING_H
#define TRL_RING_H

#include <stdbool.h>
#include <stddef.h>

#include "protocol/layout.h"
#include "protocol/owner.h"
#include "system/os.h"
#include "values/values.h"

/* A hook between two steps of the protocol. Tests define it to stop a process there. */
#ifndef STEP
#define STEP(name) ((void)0)
#endif

typedef enum {
    DONE,
    BLOCKED,         /* another process is copying to these slots, or holds every journal */
    CONTENDED,       /* other writers keep committing first */
    NEEDS_ROOM,      /* the journal's file or the arena's is too small */
    UNBOUND,         /* this handle has not mapped all the columns that it needs */
    OUTGROWN,        /* the call was made for fewer columns than there are now */
    CONFLICT,        /* the operation's condition no longer holds */
    LIMITED,         /* the operation would exceed its bound */
    NOTHING,         /* there is nothing to draw, or to evict */
    REPEATED,        /* the receipt shows that this append is a duplicate */
    RECEIPT_EXPIRED, /* another writer has taken over the receipt */
    STALE,           /* a frame that the rows share has fallen behind the arena's barrier */
    FULL,            /* the values would take a queue's arena past its budget */
    DISPLACED,       /* the arena needs a sweep before rows are evicted */
    SHUT_DOWN,
    DEAD_SLOT,
    OUTDATED, /* the control file has an earlier format; it can be read, but not written */
    DAMAGED,
    FAILED, /* see errno */
} Outcome;

typedef struct {
    char *data;
    size_t width;    /* bytes per row */
    size_t integers; /* 1 + the int64 column that this float32 one widens; or 0 */
    Codec codec;
} Column;

typedef struct {
    uint64_t capacity, lanes;
    uint64_t log_length; /* a power of two */
    size_t max_journal;  /* the maximum bytes that one operation stages, but for values */
    int is_ranked;
    Word *stamps; /* per slot, the number of the last operation that edited it */
    Word *edited; /* per column, at least the number of its last change; see edited_word */
    Priorities *priorities;
    size_t count;     /* the first write's columns, and then one for stream ids */
    Word late;        /* how many late columns are mapped; they follow those */
    Column columns[]; /* with room for MAX_LATE more than `count` */
} Table;

typedef struct Region {
    char *data;
    size_t length;
    struct Region *outgrown; /* kept, as another thread may be reading it */
} Region;

/* Of a file that grows. */
typedef struct {
    _Atomic(Region *) region;
    Word checked; /* the file and the region are known to have this many bytes */
} Mapping;

typedef struct {
    uint64_t capacity;
    uint64_t budget;     /* the bytes above which rows are evicted, or NO_BOUND */
    uint64_t reach;      /* about how many rows back a frame can always be shared */
    uint64_t hint_count; /* a power of two, or 0 */
    int is_queue;
    char *folder;
    ArenaControl *shared;
    Word *bases; /* per slot */
    Word *hints; /* by a frame's hash, the position of the last such frame */
    Mapping blocks;
} Arena;

typedef struct {
    char *folder;
    Control *control;
    Token token;
    _Atomic(Table *) table;      /* NULL until the columns are mapped */
    _Atomic(Arena *) arena;      /* mapped before the first column that has extents */
    _Atomic(Receipt *) receipts; /* NULL until first use */
    Mapping journals[MAX_JOURNALS];
    _Atomic unsigned last_journal;
} Ring;

/* An operation that is committed but perhaps not yet copied to the ring. */
typedef struct {
    uint64_t word;
    Change change;
} Pending;

/* A snapshot of the ring as of one commit word. */
typedef struct {
    uint64_t word;
    State state;
    const Table *table;
    size_t late; /* so many late columns were mapped before `arena` was read */
    Arena *arena;
    ArenaState arena_state;
    unsigned count;
    Pending pending[MAX_JOURNALS];
} View;

typedef struct {
    Kind kind;
    uint64_t rows;
    size_t late;             /* how many late columns `sources` covers */
    char *const *sources;    /* per column, `rows` rows or ZEROS; NULL if an edit skips it */
    const bool *listed;      /* per column with a source, whether that has its rows' addresses */
    Values *values;          /* of the columns that have extents, or NULL if all are empty */
    uint64_t stream;         /* APPEND: the stream id of all rows, if that column has no source */
    uint64_t dropped;        /* APPEND: leading rows omitted because the batch overwrites them */
    int64_t slot;            /* APPEND: where the cursor must be, or -1 */
    const float *priorities; /* APPEND: one per transition, or NULL for the running maximum */
    uint32_t receipt;        /* APPEND: as in Change */
    uint64_t mark;           /* APPEND: the value to store in the receipt */
    uint64_t bound;          /* APPEND, CLAIM: the upper bound on `inserted` or `taken`... */
    uint64_t restarts;       /* ...valid while the restart count has this value */
    const uint64_t *tickets; /* EDIT, CLAIM: ascending */
    const uint64_t *order;   /* EDIT: for each ticket its row of the plain sources, or NULL */
    uint64_t claimed;        /* CLAIM: how many of a queue's rows it lists, if any... */
    uint32_t uses;           /* ...and how often each may be given out */
    uint64_t since;          /* EDIT: CONFLICT if a later operation edited one of the rows */
    bool replaces;           /* EDIT: its rows are new ones, in old slots or at the cursor. It takes
                              * `dropped`, `priorities` and a receipt as an append does... */
    uint64_t floor, cursor;  /* ...and gives CONFLICT unless these are the ring's */
    bool moves;              /* EDIT: it stores all values of the next rows of a sweep again */
    uint64_t ticket;         /* RESTART: the lowest ticket to continue from; 0 for the next lap */
    int64_t written;         /* RESTART: the new count of rows written, or -1 to keep it */
    uint64_t inserted;       /* RESTART: the new count */
    uint64_t taken;          /* RESTART: the new count. CLAIM: the increment */
    bool reopens;            /* SHUTDOWN: undo a shutdown instead */
} Request;

#define NO_BOUND UINT64_MAX
#define ZEROS ((char *)-1)

/* DONE: `value` is an append's first ticket, an edit's count of rows already overwritten, or an
 * eviction's count of rows.
 * BLOCKED: `value` is the operation to wait for, and `detail` the pid of its writer.
 * NEEDS_ROOM: `value` is the bytes to reserve, and `detail` the journal or ARENA_FILE. */
typedef struct {
    uint64_t value;
    uint32_t detail;
    bool is_committed; /* even if the copy to the ring then failed */
} Reply;

#define ARENA_FILE MAX_JOURNALS

typedef struct {
    uint64_t count;
    const int64_t *indices; /* slot * parts + part */
    uint64_t parts;         /* each row is read as this many equal parts */
    char *const *targets;   /* per column, space for `count` parts; NULL to skip the column */
    int64_t *generations;   /* optional */
    unsigned threads;       /* the maximum that ring_read_parallel may use */
    size_t late;            /* how many late columns `targets` covers */
    bool encoded;           /* arrays are wanted as they are stored, like text */
    Pile *pile;             /* takes the values that extents in `targets` point to */
} Gather;

/* One part of a row that is being read. */
typedef struct {
    uint64_t position; /* in the caller's indices */
    uint64_t slot, ticket;
    const Pending *pending; /* the operation whose journal holds the row, if any */
    uint64_t staged;        /* the row's position in that journal */
    uint64_t lowest;        /* of the arena's positions that were read */
    Outcome outcome;        /* of reading those; it counts only if the row is not torn */
    bool is_in_place;       /* its values lie in the arena, each in one piece */
    bool is_torn;
} Row;

/* Python's numbers for the columns leave out that of the stream ids. */
static inline size_t place_of(const Table *table, size_t column) {
    return column + (column + 1 >= table->count);
}

static inline size_t aligned(size_t bytes) { return bytes + -bytes % CACHE_LINE; }

/* The late columns share the word of the stream ids, which are never edited. */
static inline Word *edited_word(const Table *table, size_t column) {
    return &table->edited[column < table->count ? column : table->count - 1];
}

static inline uint64_t cells_of(const Table *table) { return table->capacity * table->lanes; }

/* The generation of the first row from ticket `floor` on that occupies the cell's slot. */
static inline uint64_t generation_at(const Table *table, uint64_t floor, uint64_t cell) {
    return floor / table->capacity + (cell < floor % table->capacity * table->lanes);
}

/* The head of a queue. A load sets `taken` before it appends the rows. */
static inline uint64_t first_untaken(const State *state) {
    uint64_t waiting = state->inserted > state->taken ? state->inserted - state->taken : 0;
    return waiting < state->cursor - state->floor ? state->cursor - waiting : state->floor;
}

/* The journal of a claim holds its tickets, and then their counts of uses. */
static inline uint64_t claim_bytes(uint64_t rows) { return 2 * rows * sizeof(uint64_t); }

static inline uint64_t lap_of(const Table *table, uint64_t generation) {
    return table->is_ranked ? generation % REPLACEMENT : generation;
}

static inline Word *stream_words(const Table *table) {
    return (Word *)table->columns[table->count - 1].data;
}

/* Only an edit that replaces its rows has a priority. */
static inline bool is_replacement(const Change *change) {
    return change->kind == EDIT && change->priority;
}

/* A writer of 0 stands for none. */
static inline void set_receipt(Request *request, uint64_t writer, uint64_t sequence) {
    request->receipt = writer ? writer % RECEIPTS + 1 : 0;
    request->mark = writer / RECEIPTS << SEQUENCE_BITS | sequence;
}

static inline void raise_to(Word *word, uint64_t value) {
    uint64_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {
    }
}

static inline void count_sample(Control *control, uint64_t transitions, uint64_t calls) {
    atomic_fetch_add(&control->counters[SAMPLE_CALLS], calls);
    atomic_fetch_add(&control->counters[SAMPLED_ROWS], transitions);
}

/* mapping.c */
Outcome ring_format(const char *folder);
Outcome ring_open(Ring *ring, const char *folder);
Outcome ring_bind(Ring *ring, const char *columns, const Table *sizes, const Column *widths);
Outcome ring_bind_arena(Ring *ring, const char *folder, const Arena *settings, size_t late);
Outcome ring_bind_late(Ring *ring, const char *folder, size_t first, const Column *sizes,
                       size_t count);
Outcome ring_acquire_token(Ring *ring);
void ring_recover_from_reboot(Ring *ring);
void ring_close(Ring *ring);
Outcome map_journal(Ring *ring, unsigned journal, size_t bytes, char **data);
Outcome map_arena(Arena *arena, size_t bytes, char **data);
Outcome map_receipt(Ring *ring, uint32_t number, Receipt **receipt);

/* view.c */
uint64_t generation_of(Ring *ring, const View *view, uint64_t slot, uint64_t lap);

/* uses.c */
Outcome uses_of(Ring *ring, const View *view, uint64_t ticket, uint32_t *uses);
Outcome plan_uses(Ring *ring, const View *view, const Request *request, char *journal, State *state,
                  Change *change);
Outcome store_uses(const Table *table, const Change *change, const char *journal);
uint64_t read_state(const Control *control, State *state);
void read_arena_state(const Control *control, const Arena *arena, ArenaState *state);
void load_change(const Control *control, const Arena *arena, uint64_t word, Change *change);
Outcome take_view(Ring *ring, View *view);
Outcome check_change(const Table *table, const Change *change);
bool is_pending(const Control *control, uint64_t word);

/* journal.c */
void complete_sources(const Table *table, Request *request, char **sources);
size_t journal_bytes(const Table *table, const Request *request);
void stage(const Table *table, const Request *request, char *journal, Change *change);
Outcome stage_generations(Ring *ring, const Request *request, char *journal);
const char *staged_column(const Table *table, const Change *change, const char *journal,
                          size_t column);
uint64_t staged_mark(const Table *table, const Change *change, const char *journal);
uint64_t edited_ticket(const Table *table, const Change *change, const char *journal, uint64_t row);
uint64_t edited_slot(const Table *table, const Change *change, const char *journal, uint64_t row);
int64_t staged_row(const Table *table, const Change *change, const char *journal, uint64_t ticket);
bool is_unchanged(const Table *table, const Change *change, const char *journal, size_t column);
Outcome copy_to_ring(const Table *table, uint64_t word, const Change *change, const char *journal);

/* write.c */
Outcome ring_write(Ring *ring, const Request *request, Reply *reply);
Outcome ring_settle(Ring *ring, Reply *reply);
void ring_file_grew(Ring *ring, unsigned file, uint64_t size);
bool break_seal(Control *control, uint64_t word);

/* read.c: `*done` counts the indices read so far. The caller retries until all are read. */
Outcome ring_read(Ring *ring, const Gather *gather, uint64_t *done);
bool is_outgrown(const Control *control, size_t late);
size_t target_width(const Table *table, const Gather *gather, size_t column);
size_t bytes_per_part(const Table *table, const Gather *gather);
const char *journal_with(Ring *ring, const Row *row);
const char *find_part(Ring *ring, const Table *table, const Gather *gather, const Row *row,
                      size_t column);
bool has_left_its_journal(const Control *control, const Row *row);

/* read_parallel.c: the same contract as ring_read. */
#define BYTES_WORTH_A_THREAD (4 << 20) /* less gains little on an idle core, and loses on a busy */
Outcome ring_read_parallel(Ring *ring, const Gather *gather, uint64_t *done);

/* event.c */
void announce(Control *control);
void sound_alarm(Control *control, const State *state, Kind kind);
void await_goal(Control *control, uint64_t number, Goal goal, uint64_t count, double seconds);
void await_finish(Control *control, uint64_t word, double seconds);

#endif

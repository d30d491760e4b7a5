/* What one sampler derives from a ring: a sum tree of its priorities, its episodes, both or
 * neither. The index is private, and catches up before each draw. So writers need not know how
 * anyone samples, and a killed sampler does not affect other processes (G3). */
#ifndef TRL_INDEX_H
#define TRL_INDEX_H

#include "sampling/episodes.h"
#include "sampling/priority.h"
#include "sampling/sum_tree.h"

#define MAX_ENDS 8
#define NO_COLUMN (-1)

/* The columns that tell episodes apart. Each holds at most 8 bytes per transition. */
typedef struct {
    int64_t id;
    int64_t step, next_step; /* a step's number, and the next step's if stored separately */
    int64_t start;           /* a flag that an episode begins */
    size_t end_count;
    int64_t ends[MAX_ENDS];
} EpisodeColumns;

/* The settings that a sampler may change between two draws. */
typedef struct {
    uint64_t length;      /* of a slice; 1 for an index with no episodes */
    uint64_t left, right; /* the overhang allowed at each end of an episode; below `length` */
    int strict;           /* an episode shorter than `length` gives no slice */
    double alpha, eps;
    int lowers_maximum; /* the running maximum also falls to that of the live rows */
} SamplerParams;

typedef struct {
    bool prioritized, episodic;
    EpisodeColumns fields;
    SamplerParams params;
    uint64_t floor, cursor;    /* the range of indexed tickets */
    uint64_t operation, edits; /* from the ring's state at the last catch-up */
    uint64_t logged;           /* how many log entries have been applied */
    uint64_t rescan_slot;      /* the next slot to rescan */
    Priority weighed;          /* the last priority whose weight was computed, and... */
    double weight;             /* ...its cached weight, as most new rows share it */
    Tree tree;
    uint64_t *weighed_rows; /* in a ranked ring, per cell, the generation that its weight is for */
    Episodes episodes;
    char **scratch; /* per column, a buffer for reading episode fields */
    size_t columns;
} Index;

/* A draw of `count` slices, each padded to `params.length` with its last step. */
typedef struct {
    uint64_t count, seed;
    double beta;
    double min_weight;            /* the minimum weight in other shards */
    int64_t *cells, *generations; /* per step */
    char *const *targets;
    void *weights; /* per step, if prioritized: floats, or with `doubles` doubles */
    int doubles;
    int64_t *lengths; /* per slice; NULL if none can be short */
    unsigned threads; /* as in Gather */
    size_t late;      /* as in Gather */
    int encoded;      /* as in Gather */
    Pile *pile;       /* as in Gather */
} Draw;

/* For reading its first `count` steps. */
static inline Gather gather_of(const Draw *draw, uint64_t lanes, uint64_t count) {
    return (Gather){.count = count,
                    .indices = draw->cells,
                    .parts = lanes,
                    .targets = draw->targets,
                    .generations = draw->generations,
                    .threads = draw->threads,
                    .late = draw->late,
                    .encoded = draw->encoded,
                    .pile = draw->pile};
}

typedef struct {
    int64_t cell, generation;
} Place;

/* Asks for the steps at some offsets from a step, within its episode. */
typedef struct {
    Place step;
    int64_t offsets[];
} Question;

/* The counts are -1 if the step has gone. An offset past an end gives the step at that end. */
typedef struct {
    int64_t before, after; /* how many live steps its episode has on each side */
    int64_t ordinal;       /* its number, which stays when earlier steps go */
    int64_t has_ended;
    Place steps[];
} Answer;

typedef struct {
    Place first, last;
    int64_t count;
} Listed;

/* index.c. After FAILED or DAMAGED, an index can only be freed. */
Index *index_new(const Table *table, bool prioritized, const EpisodeColumns *fields);
void index_free(Index *index);
Outcome catch_up(Ring *ring, Index *index, const SamplerParams *params);
double mass_of(const Table *table, const Index *index); /* 0 if there is nothing to draw */
double min_weight_of(const Index *index);

/* locate.c: for an index with episodes that has just caught up. */
void locate_steps(const Table *table, const Index *index, const int64_t *questions, uint64_t count,
                  uint64_t offsets, int64_t *answers);
void list_episodes(const Table *table, const Index *index, Listed *listed, uint64_t room);

/* sample.c */
Outcome ring_sample(Ring *ring, Index *index, const SamplerParams *params, Draw *draw);

/* Returns the episode fields of the transition at `position` in the copied `columns`. */
Step step_at(const Table *table, const EpisodeColumns *fields, char *const *columns,
             uint64_t position);

#endif

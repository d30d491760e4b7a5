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

/* index.c. After FAILED or DAMAGED, an index can only be freed. */
Index *index_new(const Table *table, bool prioritized, const EpisodeColumns *fields);
void index_free(Index *index);
Outcome catch_up(Ring *ring, Index *index, const SamplerParams *params);
double mass_of(const Table *table, const Index *index); /* 0 if there is nothing to draw */
double min_weight_of(const Index *index);

/* sample.c */
Outcome ring_sample(Ring *ring, Index *index, const SamplerParams *params, Draw *draw);

/* Returns the episode fields of the transition at `position` in the copied `columns`. */
Step step_at(const Table *table, const EpisodeColumns *fields, char *const *columns,
             uint64_t position);

#endif

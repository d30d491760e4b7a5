/* What one sampler derives from a ring: a sum tree of its priorities, its episodes, both or
 * neither. It is private, and catches up before each draw. So writers need not know how anyone
 * samples, and a sampler's death costs the others nothing (G3). */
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
    int64_t step, next_step; /* a step's number, and its successor's if that is not one more */
    int64_t start;           /* a flag that an episode begins */
    size_t end_count;
    int64_t ends[MAX_ENDS];
} EpisodeColumns;

/* The settings that a sampler may change between two draws. */
typedef struct {
    uint64_t length;      /* of a slice; 1 for an index with no episodes */
    uint64_t left, right; /* how far it may hang over each end of its episode; below `length` */
    int strict;           /* an episode shorter than `length` gives no slice */
    double alpha, eps;
    int lowers_maximum; /* the running maximum follows the live rows down too */
} SamplerParams;

typedef struct {
    bool prioritized, episodic;
    EpisodeColumns marks;
    SamplerParams rule;
    uint64_t floor, cursor;    /* the tickets that it holds */
    uint64_t operation, edits; /* of the state that it caught up with */
    uint64_t logged;           /* the entries of the log that it has followed */
    uint64_t rover;            /* the next slot to compare with the truth */
    Priority weighed;          /* the last priority whose weight was worked out, and... */
    double weight;             /* ...that weight, as most new rows have the same */
    Tree tree;
    Episodes episodes;
    char **scratch; /* per column, room to read marks to */
    size_t columns;
} Index;

/* A draw of `count` slices, each padded to the rule's length with its last step. */
typedef struct {
    uint64_t count, seed;
    double beta;
    double min_weight;            /* the least weight in other shards */
    int64_t *cells, *generations; /* per step */
    char *const *targets;
    void *weights; /* per step, if prioritized: floats, or with `doubles` doubles */
    int doubles;
    int64_t *lengths; /* per slice; NULL if none can be short */
    unsigned threads; /* as in Gather */
} Draw;

/* index.c. After FAILED or DAMAGED, an index can only be freed. */
Index *index_new(const Table *table, bool prioritized, const EpisodeColumns *marks);
void index_free(Index *index);
Outcome catch_up(Ring *ring, Index *index, const SamplerParams *rule);
double mass_of(const Table *table, const Index *index); /* 0 if there is nothing to draw */
double lightest_of(const Index *index);

/* sample.c */
Outcome ring_sample(Ring *ring, Index *index, const SamplerParams *rule, Draw *draw);

/* The marks of the transition at `position` of some copied columns. */
Step step_at(const Table *table, const EpisodeColumns *marks, char *const *columns,
             uint64_t position);

#endif

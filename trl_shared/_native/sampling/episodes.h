/* Which cells hold each episode's live steps, in order. It is in one process's memory, and learns
 * of rows in the order of their tickets. */
#ifndef TRL_EPISODES_H
#define TRL_EPISODES_H

#include "protocol/ring.h"

#define MAX_EPISODE_CELLS INT32_MAX

/* Steps with equal keys continue one another, until one of them ends the episode. */
typedef struct {
    uint64_t stream, lane, id;
} Key;

/* What one transition says of its place in an episode. */
typedef struct {
    uint64_t id, step, next_step;
    bool starts, ends;
} Step;

typedef struct Episode {
    Key key;
    uint64_t next_step;
    struct Episode *chained; /* the next open episode in its bucket */
    bool open;
    uint32_t rank;         /* its place in `all` */
    uint32_t first, count; /* the ordinal of its oldest live step, and how many there are */
    uint32_t room;         /* a power of two */
    uint32_t *cells;       /* by ordinal, modulo `room` */
} Episode;

typedef struct {
    Episode **owners; /* per cell */
    uint32_t *ordinals;

    Episode **buckets; /* a hash table of the open episodes */
    size_t bucket_count, open_count;

    Episode **all; /* the long ones, which have at least `least` steps, come first */
    uint32_t count, long_count;
    uint64_t least;
} Episodes;

bool episodes_init(Episodes *episodes, uint64_t cells);
void episodes_free(Episodes *episodes);

bool episodes_add(Episodes *episodes, uint64_t cell, Key key, const Step *step);
/* `cell` holds the oldest step. Returns its episode, or NULL if that was its last. */
Episode *episodes_drop(Episodes *episodes, uint64_t cell);
void episodes_require(Episodes *episodes, uint64_t least);

/* `position` counts from the oldest live step. */
static inline uint64_t cell_at(const Episode *episode, uint64_t position) {
    return episode->cells[(episode->first + position) & (episode->room - 1)];
}
static inline uint64_t position_of(const Episodes *episodes, uint64_t cell) {
    return (uint32_t)(episodes->ordinals[cell] - episodes->owners[cell]->first);
}

#endif

/* Maps each episode to the cells of its live steps, in order. The map is private to one process,
 * and rows are added in ticket order. */
#ifndef TRL_EPISODES_H
#define TRL_EPISODES_H

#include "protocol/ring.h"

#define MAX_EPISODE_CELLS INT32_MAX

/* Steps with equal keys belong to one episode, until one of them ends it. */
typedef struct {
    uint64_t stream, lane, id;
} Key;

/* The fields of one transition that locate it in an episode. */
typedef struct {
    uint64_t id, step, next_step;
    bool starts, ends;
} Step;

typedef struct Episode {
    Key key;
    uint64_t next_step;
    struct Episode *chained; /* the next open episode in its bucket */
    bool open;
    bool has_ended;        /* its last step has a flag */
    uint32_t rank;         /* its position in `all` */
    uint32_t first, count; /* the ordinal of its oldest live step, and how many there are */
    uint32_t room;         /* the capacity of `cells`; a power of two */
    uint32_t *cells;       /* by ordinal, modulo `room` */
} Episode;

typedef struct {
    Episode **owners; /* per cell */
    uint32_t *ordinals;

    Episode **buckets; /* a hash table of the open episodes */
    size_t bucket_count, open_count;

    Episode **all; /* long episodes, which have at least `least` steps, come first */
    uint32_t count, long_count, ended_count;
    uint64_t least;
} Episodes;

bool episodes_init(Episodes *episodes, uint64_t cells);
void episodes_free(Episodes *episodes);

bool episodes_add(Episodes *episodes, uint64_t cell, Key key, const Step *step);
/* Drops the oldest step, which is in `cell`. Returns its episode, or NULL if no step is left. */
Episode *episodes_drop(Episodes *episodes, uint64_t cell);
void episodes_require(Episodes *episodes, uint64_t least);

/* `position` counts from the oldest live step. */
static inline const uint32_t *entry_at(const Episode *episode, uint64_t position) {
    return &episode->cells[(episode->first + position) & (episode->room - 1)];
}
static inline uint64_t cell_at(const Episode *episode, uint64_t position) {
    return *entry_at(episode, position);
}
static inline uint64_t position_of(const Episodes *episodes, uint64_t cell) {
    return (uint32_t)(episodes->ordinals[cell] - episodes->owners[cell]->first);
}

#endif

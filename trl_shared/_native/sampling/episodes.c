#include "sampling/episodes.h"

#include <stdlib.h>

#include "sampling/random.h"
#include "system/os.h"

#define FIRST_BUCKETS 64
#define FIRST_ROOM 4

bool episodes_init(Episodes *episodes, uint64_t cells) {
    episodes->bucket_count = FIRST_BUCKETS;
    bool has_memory = (episodes->buckets = calloc(FIRST_BUCKETS, sizeof(Episode *))) &&
                      (episodes->owners = calloc(cells, sizeof(Episode *))) &&
                      (episodes->all = calloc(cells, sizeof(Episode *))) &&
                      (episodes->ordinals = calloc(cells, sizeof(uint32_t)));
    if (has_memory) { /* these two are read at random */
        os_expect_writes(episodes->owners, cells * sizeof(Episode *));
        os_expect_writes(episodes->ordinals, cells * sizeof(uint32_t));
    }
    return has_memory;
}

static void free_episode(Episode *episode) {
    free(episode->cells);
    free(episode);
}

void episodes_free(Episodes *episodes) {
    for (uint32_t rank = 0; rank < episodes->count; rank++)
        free_episode(episodes->all[rank]);
    free(episodes->buckets);
    free(episodes->owners);
    free(episodes->all);
    free(episodes->ordinals);
}

/* Swaps `episode` with the episode at `rank`. */
static void move_to(Episodes *episodes, Episode *episode, uint32_t rank) {
    Episode *other = episodes->all[rank];
    episodes->all[other->rank = episode->rank] = other;
    episodes->all[episode->rank = rank] = episode;
}

void episodes_require(Episodes *episodes, uint64_t least) {
    if (least == episodes->least) return;
    episodes->least = least;
    episodes->long_count = 0;
    for (uint32_t rank = 0; rank < episodes->count; rank++)
        if (episodes->all[rank]->count >= least)
            move_to(episodes, episodes->all[rank], episodes->long_count++);
}

/* Returns the link that points to the open episode with this key, or where to insert one. */
static Episode **link_of(const Episodes *episodes, Key key) {
    uint64_t hash = scramble(scramble(key.stream << 32 ^ key.lane) ^ key.id);
    Episode **link = &episodes->buckets[hash & (episodes->bucket_count - 1)];
    for (; *link; link = &(*link)->chained) {
        Key other = (*link)->key;
        if (other.stream == key.stream && other.lane == key.lane && other.id == key.id) break;
    }
    return link;
}

static bool double_buckets(Episodes *episodes) {
    Episode **old = episodes->buckets, **fresh = calloc(episodes->bucket_count, 2 * sizeof *old);
    if (!fresh) return false;
    episodes->buckets = fresh;
    episodes->bucket_count *= 2;
    for (size_t b = 0; b < episodes->bucket_count / 2; b++)
        for (Episode *episode; (episode = old[b]);) {
            old[b] = episode->chained;
            episode->chained = NULL;
            *link_of(episodes, episode->key) = episode;
        }
    free(old);
    return true;
}

static void close_episode(Episodes *episodes, Episode *episode) {
    *link_of(episodes, episode->key) = episode->chained;
    episode->open = false;
    episodes->open_count--;
}

static bool double_room(Episode *episode) {
    uint32_t room = episode->room ? 2 * episode->room : FIRST_ROOM;
    uint32_t *cells = malloc(room * sizeof *cells);
    if (!cells) return false;
    for (uint32_t position = 0; position < episode->count; position++)
        cells[(episode->first + position) & (room - 1)] = (uint32_t)cell_at(episode, position);
    free(episode->cells);
    episode->cells = cells;
    episode->room = room;
    return true;
}

static Episode *open_episode(Episodes *episodes, Key key) {
    if (episodes->open_count == episodes->bucket_count && !double_buckets(episodes)) return NULL;
    Episode *episode = calloc(1, sizeof *episode);
    if (!episode || !double_room(episode)) {
        free(episode);
        return NULL;
    }
    episode->key = key;
    episode->open = true;
    episodes->open_count++;
    episodes->all[episode->rank = episodes->count++] = episode;
    return *link_of(episodes, key) = episode;
}

bool episodes_add(Episodes *episodes, uint64_t cell, Key key, const Step *step) {
    Episode *episode = *link_of(episodes, key);
    if (episode && (step->starts || step->step != episode->next_step))
        close_episode(episodes, episode);
    if (!episode || !episode->open) episode = open_episode(episodes, key);
    if (!episode || (episode->count == episode->room && !double_room(episode))) return false;

    uint32_t ordinal = episode->first + episode->count++;
    episode->cells[ordinal & (episode->room - 1)] = (uint32_t)cell;
    episode->next_step = step->next_step;
    episodes->owners[cell] = episode;
    episodes->ordinals[cell] = ordinal;
    if (episode->count == episodes->least) move_to(episodes, episode, episodes->long_count++);
    if (step->ends) close_episode(episodes, episode);
    episodes->ended_count += (episode->has_ended = step->ends);
    return true;
}

Episode *episodes_drop(Episodes *episodes, uint64_t cell) {
    Episode *episode = episodes->owners[cell];
    if (episode->count == episodes->least) move_to(episodes, episode, --episodes->long_count);
    episode->first++;
    if (--episode->count) return episode;
    if (episode->open) close_episode(episodes, episode);
    episodes->ended_count -= episode->has_ended;
    move_to(episodes, episode, --episodes->count);
    free_episode(episode);
    return NULL;
}

/* Answers where steps lie in their episodes. Nothing is read here: the caller reads the cells, and
 * compares their generations with those that it was given (G2). */
#include "sampling/index.h"

static Place place_in(const Table *table, const Index *index, const Episode *episode,
                      uint64_t position) {
    uint64_t cell = cell_at(episode, position);
    return (Place){(int64_t)cell, (int64_t)generation_at(table, index->floor, cell)};
}

static bool is_indexed(const Table *table, const Index *index, Place step) {
    uint64_t cell = (uint64_t)step.cell, generation = generation_at(table, index->floor, cell);
    return cell < cells_of(table) && (uint64_t)step.generation == generation &&
           generation * table->capacity + cell / table->lanes < index->cursor;
}

static void locate_one(const Table *table, const Index *index, const Question *question,
                       uint64_t offsets, Answer *answer) {
    const Episodes *episodes = &index->episodes;
    uint64_t cell = (uint64_t)question->step.cell;
    const Episode *episode =
        is_indexed(table, index, question->step) ? episodes->owners[cell] : NULL;
    if (!episode) {
        answer->before = answer->after = answer->ordinal = -1;
        answer->has_ended = false;
        for (uint64_t o = 0; o < offsets; o++)
            answer->steps[o] = question->step;
        return;
    }
    int64_t before = (int64_t)position_of(episodes, cell), after = episode->count - 1 - before;
    *answer = (Answer){before, after, episodes->ordinals[cell], episode->has_ended};
    for (uint64_t o = 0; o < offsets; o++) {
        int64_t offset = question->offsets[o];
        offset = offset < -before ? -before : offset > after ? after : offset;
        answer->steps[o] = place_in(table, index, episode, (uint64_t)(before + offset));
    }
}

/* Each depth needs the memory of the one before, so all of a batch's misses overlap. Unless this is
 * inlined first, GCC decides that it has no effect and removes the call. */
__attribute__((always_inline)) static inline void
prefetch(const Table *table, const Index *index, const Question *question, unsigned depth) {
    const Episodes *episodes = &index->episodes;
    uint64_t cell = (uint64_t)question->step.cell;
    if (cell >= cells_of(table)) return;
    if (!depth) {
        __builtin_prefetch(&episodes->owners[cell]);
        __builtin_prefetch(&episodes->ordinals[cell]);
    } else if (depth == 1) {
        __builtin_prefetch(episodes->owners[cell]);
    } else if (is_indexed(table, index, question->step) && episodes->owners[cell]) {
        __builtin_prefetch(entry_at(episodes->owners[cell], position_of(episodes, cell)));
    }
}

void locate_steps(const Table *table, const Index *index, const int64_t *questions, uint64_t count,
                  uint64_t offsets, int64_t *answers) {
    size_t asked = WORDS_IN(Question) + offsets, answered = WORDS_IN(Answer) + 2 * offsets;
    for (unsigned depth = 0; depth < 3; depth++)
        for (uint64_t i = 0; i < count; i++)
            prefetch(table, index, (const Question *)(questions + i * asked), depth);
    for (uint64_t i = 0; i < count; i++)
        locate_one(table, index, (const Question *)(questions + i * asked), offsets,
                   (Answer *)(answers + i * answered));
}

void list_episodes(const Table *table, const Index *index, Listed *listed, uint64_t room) {
    for (uint32_t rank = 0; rank < index->episodes.count && rank < room; rank++) {
        const Episode *episode = index->episodes.all[rank];
        listed[rank] =
            (Listed){place_in(table, index, episode, 0),
                     place_in(table, index, episode, episode->count - 1), episode->count};
    }
}

/* Draws rows or slices from an index, and reads them. Any that a writer changed in between is
 * redrawn, so a weight always belongs to the row returned, and a slice is consecutive steps
 * (G2). */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "sampling/index.h"
#include "sampling/random.h"

#define CHUNK 256
#define ROUNDS 64 /* retries with no progress; then the caller checks its timeout and signals */

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void lay_out(const Index *index, Draw *draw, uint64_t slice, const Episode *episode,
                    uint64_t start, uint64_t length) {
    int64_t *cells = draw->cells + slice * index->params.length;
    for (uint64_t step = 0; step < index->params.length; step++)
        cells[step] = (int64_t)cell_at(episode, start + least(step, length - 1));
    if (draw->lengths) draw->lengths[slice] = (int64_t)length;
}

/* Chooses an episode uniformly, then a position in it uniformly. */
static void choose_uniformly(const Index *index, Draw *draw, uint64_t slice) {
    const Episodes *episodes = &index->episodes;
    const Episode *episode = episodes->all[random_below(&draw->seed, episodes->long_count)];
    uint64_t length = least(index->params.length, episode->count);
    uint64_t left = least(index->params.left, length - 1);
    uint64_t right = least(index->params.right, length - 1);
    /* `place` counts from `left` steps before the episode. */
    uint64_t place = random_below(&draw->seed, left + episode->count - length + 1 + right);
    uint64_t start = place - least(place, left);
    lay_out(index, draw, slice, episode, start,
            least(place + length - left, episode->count) - start);
}

static void set_weight(Draw *draw, uint64_t first, uint64_t steps, double ratio) {
    bool fits_float = !draw->doubles && ratio >= FLT_MIN; /* powf takes half the time */
    double weight = fits_float ? powf((float)ratio, (float)draw->beta) : pow(ratio, draw->beta);
    for (uint64_t step = first; step < first + steps; step++)
        if (draw->doubles)
            ((double *)draw->weights)[step] = weight;
        else
            ((float *)draw->weights)[step] = (float)weight;
}

static void choose_by_priority(const Index *index, Draw *draw, const uint64_t *slices,
                               size_t count) {
    double points[CHUNK], min_weight = fmin(draw->min_weight, min_weight_of(index));
    uint64_t cells[CHUNK];
    for (size_t i = 0; i < count; i++)
        points[i] = random_point(&draw->seed);
    tree_find(&index->tree, points, cells, count);

    for (size_t i = 0; i < count; i++) {
        set_weight(draw, slices[i] * index->params.length, index->params.length,
                   min_weight / tree_mass(&index->tree, cells[i]));
        if (!index->episodic) {
            draw->cells[slices[i]] = (int64_t)cells[i];
            continue;
        }
        const Episode *episode = index->episodes.owners[cells[i]];
        uint64_t start = position_of(&index->episodes, cells[i]);
        lay_out(index, draw, slices[i], episode, start,
                least(index->params.length, episode->count - start));
    }
}

static int64_t any_cell(const Table *table, const Index *index, Draw *draw) {
    uint64_t cells = (index->cursor - index->floor) * table->lanes;
    uint64_t place = index->floor * table->lanes + random_below(&draw->seed, cells);
    return (int64_t)(place % cells_of(table));
}

static void choose(const Table *table, const Index *index, Draw *draw, const uint64_t *slices,
                   uint64_t count) {
    for (uint64_t i = 0; i < count; i += index->prioritized ? CHUNK : 1)
        if (index->prioritized)
            choose_by_priority(index, draw, slices + i, least(CHUNK, count - i));
        else if (index->episodic)
            choose_uniformly(index, draw, slices[i]);
        else
            draw->cells[slices[i]] = any_cell(table, index, draw);
}

/* Steps that could not be read get a generation that no row has. */
static Outcome read_slices(Ring *ring, const Table *table, const Draw *draw, uint64_t length,
                           const uint64_t *slices, uint64_t count) {
    for (uint64_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && slices[end] == slices[end - 1] + 1;)
            end++;
        uint64_t done = slices[first] * length;
        Gather gather = gather_of(draw, table->lanes, (slices[end - 1] + 1) * length);
        Outcome outcome = ring_read_parallel(ring, &gather, &done);
        if (outcome != DONE && outcome != DEAD_SLOT) return outcome;
        while (done < gather.count)
            draw->generations[done++] = -1;
    }
    return DONE;
}

/* Needed after an edit, which changes rows but not their generations. */
static bool is_one_episode(const Table *table, const Index *index, const Draw *draw,
                           uint64_t slice) {
    uint64_t first = slice * index->params.length;
    Step before = step_at(table, &index->fields, draw->targets, first);
    uint64_t length = draw->lengths ? (uint64_t)draw->lengths[slice] : index->params.length;
    for (uint64_t i = 1; i < length; i++) {
        Step step = step_at(table, &index->fields, draw->targets, first + i);
        if (before.ends || step.starts || step.id != before.id || step.step != before.next_step)
            return false;
        before = step;
    }
    return true;
}

/* Moves the slices that must be redrawn to the front, and returns their count. */
static uint64_t select_slices_to_redraw(const Ring *ring, const Table *table, const Index *index,
                                        const Draw *draw, uint64_t *slices, uint64_t count) {
    State now;
    read_state(ring->control, &now);
    bool edited = index->episodic && now.edits != index->edits;
    uint64_t lap = index->floor / table->capacity, length = index->params.length;
    uint64_t oldest = index->floor % table->capacity * table->lanes;

    uint64_t kept = 0;
    for (uint64_t i = 0; i < count; i++) {
        bool replaced = false;
        for (uint64_t p = slices[i] * length; p < (slices[i] + 1) * length; p++) {
            uint64_t cell = (uint64_t)draw->cells[p], generation = (uint64_t)draw->generations[p];
            replaced |= (int64_t)generation < 0 ||
                        lap_of(table, generation) != lap + (cell < oldest) ||
                        (index->weighed_rows && index->weighed_rows[cell] != generation);
        }
        if (replaced || (edited && !is_one_episode(table, index, draw, slices[i])))
            slices[kept++] = slices[i];
    }
    return kept;
}

static Outcome attempt(Ring *ring, Index *index, const SamplerParams *params, Draw *draw,
                       uint64_t *slices, uint64_t *count) {
    const Table *table = atomic_load(&ring->table);
    Outcome outcome = catch_up(ring, index, params);
    if (outcome != DONE) return outcome;
    if (!(mass_of(table, index) > 0)) return NOTHING;
    choose(table, index, draw, slices, *count);
    STEP("drawn");
    outcome = read_slices(ring, table, draw, params->length, slices, *count);
    if (outcome != DONE) return outcome;
    *count = select_slices_to_redraw(ring, table, index, draw, slices, *count);
    return *count ? CONTENDED : DONE;
}

Outcome ring_sample(Ring *ring, Index *index, const SamplerParams *params, Draw *draw) {
    uint64_t count = draw->count, *slices = malloc((count + 1) * sizeof *slices);
    if (!slices) return FAILED;
    for (uint64_t i = 0; i < count; i++)
        slices[i] = i;

    Outcome outcome = CONTENDED;
    for (unsigned idle = 0; outcome == CONTENDED && idle < ROUNDS; idle++) {
        uint64_t before = count;
        outcome = attempt(ring, index, params, draw, slices, &count);
        if (count < before) idle = 0;
    }
    free(slices);
    return outcome;
}

#include "sampling/index.h"

#include <math.h>
#include <stdlib.h>

#define CHUNK_ROWS 256
#define RESCAN_CELLS 256   /* compared with the shared priorities at each draw */
#define LOG_AHEAD 16       /* entries whose cells are prefetched */
#define MAX_LOG_POLLS 4096 /* polls of an entry being written; about 1 microsecond */
#define NO_PRIORITY UINT32_MAX

static size_t chunk_rows(const Table *table) {
    return (CHUNK_ROWS + table->lanes - 1) / table->lanes;
}

static bool make_scratch(Index *index, const Table *table, int64_t column) {
    if (column == NO_COLUMN || index->scratch[column]) return true;
    return (index->scratch[column] = calloc(chunk_rows(table), table->columns[column].width));
}

static bool init_episodes(Index *index, const Table *table, const EpisodeColumns *fields) {
    index->episodic = true;
    index->fields = *fields;
    size_t columns = table->count + atomic_load(&table->late); /* Acquire [mapped]. */
    if (!(index->scratch = calloc(columns, sizeof(char *)))) return false;
    index->columns = columns;
    bool ready =
        make_scratch(index, table, (int64_t)table->count - 1) &&
        make_scratch(index, table, fields->id) && make_scratch(index, table, fields->step) &&
        make_scratch(index, table, fields->next_step) && make_scratch(index, table, fields->start);
    for (size_t e = 0; ready && e < fields->end_count; e++)
        ready = make_scratch(index, table, fields->ends[e]);
    return ready && episodes_init(&index->episodes, cells_of(table));
}

Index *index_new(const Table *table, bool prioritized, const EpisodeColumns *fields) {
    Index *index = calloc(1, sizeof *index);
    if (!index) return NULL;
    index->prioritized = prioritized;
    bool is_replaced = prioritized && table->is_ranked;
    if ((!prioritized || tree_init(&index->tree, cells_of(table))) &&
        (!is_replaced || (index->weighed_rows = calloc(cells_of(table), sizeof(uint64_t)))) &&
        (!fields || init_episodes(index, table, fields)))
        return index;
    index_free(index);
    return NULL;
}

void index_free(Index *index) {
    for (size_t c = 0; c < index->columns; c++)
        free(index->scratch[c]);
    free(index->scratch);
    free(index->weighed_rows);
    episodes_free(&index->episodes);
    tree_free(&index->tree);
    free(index);
}

double mass_of(const Table *table, const Index *index) {
    if (index->prioritized) return tree_total(&index->tree);
    if (index->episodic) return index->episodes.long_count;
    return (double)((index->cursor - index->floor) * table->lanes);
}

/* Weights */

static double weight_of(const SamplerParams *params, Priority priority) {
    return pow((double)as_float(priority) + params->eps, params->alpha);
}

double min_weight_of(const Index *index) {
    bool has_weights = index->prioritized && tree_least(&index->tree) != INT32_MAX;
    return has_weights ? weight_of(&index->params, tree_least(&index->tree)) : INFINITY;
}

static bool starts_a_slice(const Index *index, uint64_t cell) {
    if (!index->episodic) return true;
    uint64_t position = position_of(&index->episodes, cell);
    uint64_t rest = index->episodes.owners[cell]->count - position;
    return rest + index->params.right >= index->params.length ||
           (!index->params.strict && !position);
}

static void weigh(Index *index, uint64_t cell, Priority priority) {
    if (priority != index->weighed) index->weight = weight_of(&index->params, priority);
    index->weighed = priority;
    double mass = starts_a_slice(index, cell) ? index->weight : 0;
    tree_set(&index->tree, cell, priority, mass, index->weight > 0);
}

/* Call this when a cell's position in its episode has changed. */
static void weigh_again(Index *index, uint64_t cell) {
    if (index->prioritized) weigh(index, cell, tree_priority(&index->tree, cell));
}

static Outcome refresh(Ring *ring, const View *view, Index *index, uint64_t cell,
                       uint64_t generation, bool always) {
    Priority priority;
    if (index->weighed_rows)
        generation = index->weighed_rows[cell] = generation_of(ring, view, cell, generation);
    Outcome outcome = priority_of(ring, view, cell, generation, &priority);
    if (outcome == DONE && (always || tree_priority(&index->tree, cell) != priority))
        weigh(index, cell, priority);
    return outcome;
}

static Outcome refresh_rows(Ring *ring, const View *view, Index *index, uint64_t first,
                            uint64_t end, bool always) {
    const Table *table = view->table;
    uint64_t cell = first % table->capacity * table->lanes, generation = first / table->capacity;
    Outcome outcome = DONE;
    for (uint64_t left = (end - first) * table->lanes; left && outcome == DONE; left--) {
        outcome = refresh(ring, view, index, cell, generation, always);
        if (++cell == cells_of(table)) cell = 0, generation++;
    }
    return outcome;
}

static void prefetch_logged(const Table *table, const Index *index, uint64_t position) {
    int64_t cell = logged_cell(table, position);
    if (cell < 0) return;
    const Node *leaf = tree_leaf(&index->tree, (uint64_t)cell);
    __builtin_prefetch(&table->priorities->cells[cell]);
    __builtin_prefetch(leaf->mass, 1);
    __builtin_prefetch(leaf->largest, 1);
}

/* Applies the logged updates. If an entry is missing or overwritten, rescans every cell. */
static Outcome follow_log(Ring *ring, const View *view, Index *index, uint64_t logged) {
    const Table *table = view->table;
    uint64_t lap = index->floor / table->capacity;
    uint64_t oldest = index->floor % table->capacity * table->lanes;
    bool followed = logged - index->logged <= table->log_length;
    for (uint64_t position = index->logged; followed && position != logged; position++) {
        prefetch_logged(table, index, position + LOG_AHEAD);
        int64_t entry = -1;
        for (unsigned look = 0; entry < 0 && look < MAX_LOG_POLLS; look++)
            entry = logged_cell(table, position);
        if (!(followed = entry >= 0)) break;

        uint64_t cell = (uint64_t)entry;
        if (!tree_holds(&index->tree, cell)) continue;
        Outcome outcome = refresh(ring, view, index, cell, lap + (cell < oldest), false);
        if (outcome != DONE) return outcome;
    }
    return followed ? DONE : refresh_rows(ring, view, index, index->floor, index->cursor, false);
}

/* G4: a replacement is logged only as it finishes. */
static Outcome refresh_pending(Ring *ring, const View *view, Index *index) {
    Outcome outcome = DONE;
    for (const Pending *pending = view->pending; pending < view->pending + view->count; pending++) {
        const Change *change = &pending->change;
        char *journal;
        if (outcome == DONE && is_replacement(change))
            outcome = map_journal(ring, journal_of(pending->word), change->bytes, &journal);
        for (uint64_t row = 0; outcome == DONE && is_replacement(change) && row < change->rows;
             row++) {
            uint64_t ticket = edited_ticket(view->table, change, journal, row);
            if (index->floor <= ticket && ticket < index->cursor)
                outcome = refresh_rows(ring, view, index, ticket, ticket + 1, false);
        }
    }
    return outcome;
}

/* G3: eventually finds the updates of a learner that was killed before it could log them. */
static Outcome rescan_some(Ring *ring, const View *view, Index *index) {
    const Table *table = view->table;
    uint64_t generation = generation_at(table, index->floor, index->rescan_slot * table->lanes);
    uint64_t first = generation * table->capacity + index->rescan_slot;
    if (first >= index->cursor) first = index->floor;
    uint64_t rows = RESCAN_CELLS / table->lanes + 1;
    uint64_t end = index->cursor - first < rows ? index->cursor : first + rows;
    index->rescan_slot = end % table->capacity;
    return refresh_rows(ring, view, index, first, end, false);
}

/* Rows */

static void forget_below(const Table *table, Index *index, uint64_t ticket) {
    uint64_t end = ticket < index->cursor ? ticket : index->cursor;
    if (!index->prioritized && !index->episodic) end = 0;
    uint64_t cell = index->floor % table->capacity * table->lanes;
    for (uint64_t left = end > index->floor ? (end - index->floor) * table->lanes : 0; left;
         left--) {
        if (index->prioritized) tree_clear(&index->tree, cell);
        Episode *rest = index->episodic ? episodes_drop(&index->episodes, cell) : NULL;
        if (rest && !index->params.strict) weigh_again(index, cell_at(rest, 0));
        if (++cell == cells_of(table)) cell = 0;
    }
    if (index->floor < ticket) index->floor = ticket;
    if (index->cursor < ticket) index->cursor = ticket;
}

static uint64_t field_at(const Table *table, char *const *columns, int64_t column,
                         uint64_t position) {
    if (column == NO_COLUMN) return 0;
    size_t width = table->columns[column].width / table->lanes;
    const char *field = columns[column] + position * width;
    uint64_t value = 0;
    switch (width) { /* a constant width turns memcpy into one move */
    case 1: memcpy(&value, field, 1); break;
    case 8: memcpy(&value, field, 8); break;
    default: memcpy(&value, field, width);
    }
    return value;
}

Step step_at(const Table *table, const EpisodeColumns *fields, char *const *columns,
             uint64_t position) {
    Step step = {.id = field_at(table, columns, fields->id, position),
                 .step = field_at(table, columns, fields->step, position)};
    step.next_step = fields->next_step == NO_COLUMN
                         ? step.step + (fields->step != NO_COLUMN)
                         : field_at(table, columns, fields->next_step, position);
    step.starts = field_at(table, columns, fields->start, position) != 0;
    for (size_t e = 0; e < fields->end_count; e++)
        step.ends |= field_at(table, columns, fields->ends[e], position) != 0;
    return step;
}

/* Adds the row at the index's cursor, whose episode fields are row `row` of the scratch columns. */
static Outcome add_row(Ring *ring, const View *view, Index *index, uint64_t row, uint64_t slot,
                       uint64_t generation) {
    const Table *table = view->table;
    uint64_t stream = ((const uint64_t *)index->scratch[table->count - 1])[row];
    uint64_t shortest = index->params.length - index->params.right;
    for (uint64_t lane = 0; lane < table->lanes; lane++) {
        uint64_t cell = slot * table->lanes + lane;
        Step step = step_at(table, &index->fields, index->scratch, row * table->lanes + lane);
        Key key = {.stream = stream, .lane = lane, .id = step.id};
        if (!episodes_add(&index->episodes, cell, key, &step)) return FAILED;
        if (!index->prioritized) continue;

        Outcome outcome = refresh(ring, view, index, cell, generation, true);
        if (outcome != DONE) return outcome;
        const Episode *episode = index->episodes.owners[cell];
        if (episode->count >= shortest)
            weigh_again(index, cell_at(episode, episode->count - shortest));
    }
    index->cursor++;
    return DONE;
}

/* Skips a row that writers have already overwritten. All earlier rows are overwritten too, so this
 * leaves no gap in an episode. */
static Outcome add_episode_rows(Ring *ring, const View *view, Index *index) {
    const Table *table = view->table;
    int64_t slots[CHUNK_ROWS], generations[CHUNK_ROWS];
    while (index->cursor < view->state.cursor) {
        uint64_t slot = index->cursor % table->capacity, lap = index->cursor / table->capacity;
        uint64_t rows = chunk_rows(table), done = 0;
        if (rows > view->state.cursor - index->cursor) rows = view->state.cursor - index->cursor;
        if (rows > table->capacity - slot) rows = table->capacity - slot;
        for (uint64_t row = 0; row < rows; row++)
            slots[row] = (int64_t)(slot + row);

        Gather gather = {
            rows, slots, 1, index->scratch, generations, 1, .late = index->columns - table->count};
        Outcome outcome = ring_read(ring, &gather, &done);
        if (outcome == DEAD_SLOT || (outcome == DONE && !done)) return CONTENDED;
        for (uint64_t row = 0; outcome == DONE && row < done; row++)
            if ((uint64_t)generations[row] == lap)
                outcome = add_row(ring, view, index, row, slot + row, lap);
            else
                forget_below(table, index, index->cursor + 1);
        if (outcome != DONE) return outcome;
    }
    return DONE;
}

static Outcome add_new_rows(Ring *ring, const View *view, Index *index) {
    if (index->episodic) return add_episode_rows(ring, view, index);
    uint64_t first = index->cursor;
    index->cursor = view->state.cursor;
    return index->prioritized ? refresh_rows(ring, view, index, first, index->cursor, true) : DONE;
}

static bool episodes_were_edited(const View *view, const Index *index) {
    for (size_t c = 0; view->state.edits != index->edits && c < index->columns; c++)
        if (index->scratch[c] && c + 1 != view->table->count &&
            atomic_load(edited_word(view->table, c)) > index->operation)
            return true;
    return false;
}

/* Returns whether the cells' masses change. */
static bool set_params(Index *index, const SamplerParams *params) {
    SamplerParams old = index->params;
    index->params = *params;
    index->weighed = NO_PRIORITY;
    if (index->episodic) episodes_require(&index->episodes, params->strict ? params->length : 1);
    return old.alpha != params->alpha || old.eps != params->eps || old.length != params->length ||
           old.right != params->right || old.strict != params->strict;
}

/* The log's count is read before the view, so each counted update is for a row that is in the view
 * or already overwritten. */
Outcome catch_up(Ring *ring, Index *index, const SamplerParams *params) {
    Priorities *priorities = atomic_load(&ring->table)->priorities;
    uint64_t largest = atomic_load(&priorities->largest), logged = atomic_load(&priorities->logged);
    View view;
    Outcome outcome = take_view(ring, &view);
    if (outcome != DONE) return outcome;
    STEP("viewed");
    if (view.state.floor < index->floor || view.state.cursor < index->cursor) return DAMAGED;

    bool reweighs = set_params(index, params);
    if (episodes_were_edited(&view, index)) {
        forget_below(view.table, index, index->cursor);
        index->floor = index->cursor = view.state.floor;
    }
    index->operation = number_of(view.word);
    index->edits = view.state.edits;
    forget_below(view.table, index, view.state.floor);

    if (index->prioritized) {
        outcome = reweighs ? refresh_rows(ring, &view, index, index->floor, index->cursor, true)
                           : follow_log(ring, &view, index, logged);
        if (outcome == DONE) outcome = refresh_pending(ring, &view, index);
        if (outcome == DONE) outcome = rescan_some(ring, &view, index);
        index->logged = logged;
    }
    if (outcome == DONE) outcome = add_new_rows(ring, &view, index);
    if (outcome != DONE) return outcome;

    /* A row overwritten meanwhile may have been read with the default priority, so drop it. */
    State now;
    read_state(ring->control, &now);
    forget_below(view.table, index, now.floor);
    tree_settle(&index->tree);

    if (params->lowers_maximum && index->prioritized && index->cursor > index->floor)
        atomic_compare_exchange_strong(&priorities->largest, &largest,
                                       tagged(view.state.restarts, tree_largest(&index->tree)));
    /* If rows were overwritten during the catch-up, an empty index does not mean an empty ring. */
    return index->floor > view.state.floor && !(mass_of(view.table, index) > 0) ? CONTENDED : DONE;
}

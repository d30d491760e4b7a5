#include "workloads.h"

#include <math.h>

#include "calls.h"
#include "fake_files.h"
#include "history.h"
#include "schedule.h"
#include "scheduler.h"

#define OPERATIONS_PER_TASK 6
#define MIX_SIZE 4
#define DRAWN_ROWS 2

static uint64_t last_id;

/* The memory that an append's request points to. */
typedef struct {
    Rows rows;
    char *sources[COLUMNS];
    float priorities[MAX_ROWS];
    uint64_t tickets[MAX_ROWS];
} NewRows;

/* Some of the rows fill free slots, and the others replace any live rows: ranks are Python's. */
static void make_replacement(Request *request, uint64_t *tickets) {
    State state;
    request->since = checked_state(&state);
    request->kind = EDIT;
    request->replaces = true;
    request->tickets = tickets;
    request->floor = state.floor;
    request->cursor = state.cursor;

    uint64_t live = state.cursor - state.floor, free = table->capacity - live;
    uint64_t fewest = request->rows > live ? request->rows - live : 0;
    uint64_t fills = fewest + below((request->rows < free ? request->rows : free) - fewest + 1);
    uint64_t left = request->rows - fills;
    for (uint64_t ticket = state.floor; left; ticket++)
        if (below(state.cursor - ticket) < left) *tickets++ = ticket, left--;
    for (uint64_t r = 0; r < fills; r++)
        *tickets++ = state.cursor + r;
}

static Request append_of(NewRows *new, uint64_t count) {
    *new = (NewRows){.sources = COLUMNS_OF(new->rows)};
    for (uint64_t r = 0; r < count; r++) {
        set_row(&new->rows, r, ++last_id, 0);
        new->rows.notes[r] = last_id;
        new->priorities[r] = (float)last_id;
    }
    Request request = {
        .kind = APPEND, .rows = count, .sources = new->sources, .priorities = new->priorities};
    if (table->is_ranked) make_replacement(&request, new->tickets);
    return request;
}

/* A queue's writer replaces only rows that are used up. */
static Request within_room(Request request) {
    if (!is_queue) return request;
    State state;
    checked_state(&state);
    request.bound = state.taken + table->capacity;
    request.restarts = state.restarts;
    return request;
}

static void evict(void);

static void append(void) {
    NewRows new;
    write_or_wait(within_room(append_of(&new, 1 + below(one_in(3) ? table->capacity : 2))));
    if (arena && arena->budget != NO_BOUND) evict();
}

/* Tasks that do this at once are servers to which one remote writer has sent the same batch. */
static void append_with_receipt(void) {
    NewRows new;
    Request request = within_room(append_of(&new, 1));
    request.receipt = 1;
    request.mark = latest()->mark + one_in(2);
    write_or_wait(request);
}

/* A conditional edit adds one to each version. Any other sets versions that no row has had. */
static void edit_some_rows(bool is_conditional) {
    State state;
    Batch batch = {0};
    uint64_t since = checked_state(&state), tickets[MAX_ROWS];
    for (uint64_t ticket = state.floor; ticket < state.cursor; ticket++) {
        if (one_in(2)) continue;
        tickets[batch.count] = ticket;
        batch.slots[batch.count++] = (int64_t)(ticket % table->capacity);
    }
    if (!batch.count || !checked_read(&batch)) return;

    Rows *rows = &batch.rows;
    for (uint64_t r = 0; r < batch.count; r++)
        set_row(rows, r, rows->ids[r], is_conditional ? rows->versions[r] + 1 : 1000 * ++last_id);
    char *sources[] = COLUMNS_OF(*rows);
    sources[ID] = sources[NOTE] = NULL;
    write_or_wait((Request){.kind = EDIT,
                            .rows = batch.count,
                            .sources = sources,
                            .tickets = tickets,
                            .since = is_conditional ? since : UINT64_MAX});
}

/* In a ranked ring, an edit with no condition may give another row this one's payload. */
static void edit(void) { edit_some_rows(table->is_ranked); }
static void edit_conditionally(void) { edit_some_rows(true); }
static void restart(void) { write_or_wait((Request){.kind = RESTART, .written = -1}); }

/* A queue's learner takes any rows, as it does the members of a group. */
static void claim(void) {
    State state;
    uint64_t tickets[MAX_ROWS];
    Request request = {.kind = CLAIM, .taken = !is_queue, .tickets = tickets, .uses = USES};
    if (is_queue) {
        checked_state(&state);
        request.restarts = state.restarts;
        for (uint64_t ticket = first_untaken(&state); ticket < state.cursor; ticket++)
            if (one_in(2)) tickets[request.claimed++] = ticket;
    }
    write_or_wait(request);
}

/* One step of a sweep. */
static void move(void) {
    if (!arena) return;
    State state;
    Batch batch = {0};
    uint64_t since = checked_state(&state), sweep = latest()->arena.state.sweep, tickets[MAX_ROWS];
    uint64_t ticket = sweep > state.floor ? sweep : state.floor, end = ticket + 1 + below(3);
    for (; ticket < end && ticket < state.cursor; ticket++) {
        tickets[batch.count] = ticket;
        batch.slots[batch.count++] = (int64_t)(ticket % table->capacity);
    }
    if (!batch.count || !checked_read(&batch)) return;
    char *sources[COLUMNS] = {[FRAMES] = (char *)batch.rows.frames, (char *)batch.rows.texts};
    write_or_wait((Request){.kind = EDIT,
                            .rows = batch.count,
                            .sources = sources,
                            .tickets = tickets,
                            .since = since,
                            .moves = true});
}

static void evict(void) {
    if (is_queue) return;
    if (checked_write((Request){.kind = EVICT}, &(Reply){0}) == DISPLACED) move();
}

static void add_column(void) {
    size_t late = files.control.late;
    bind_late(late + (late < LATE_COLUMNS));
}

static void settle(void) {
    Outcome outcome = ring_settle(&current->process->ring, &(Reply){0});
    require(outcome == DONE || outcome == BLOCKED || outcome == UNBOUND, "settling failed");
}

static void read_some_rows(void) {
    State state;
    checked_state(&state);
    Batch batch = {.count = 1 + below(2)};
    for (uint64_t r = 0; r < batch.count; r++)
        batch.slots[r] = (int64_t)below(table->capacity);
    checked_read(&batch);
}

static bool draw_by_priority(Batch *batch) {
    float weights[DRAWN_ROWS];
    char *targets[COLUMNS];
    Draw draw = {.count = batch->count,
                 .seed = below(UINT32_MAX),
                 .beta = 1,
                 .min_weight = INFINITY,
                 .cells = batch->slots,
                 .generations = batch->generations,
                 .targets = targets,
                 .weights = weights,
                 .late = aim_at(batch, targets),
                 .pile = &pile};
    SamplerParams rule = {.length = 1, .strict = true, .alpha = 1};
    if (!current->index) current->index = index_new(table, true, NULL);

    uint64_t since = last_operation;
    Outcome outcome = ring_sample(&current->process->ring, current->index, &rule, &draw);
    require(outcome == DONE || outcome == NOTHING || outcome == CONTENDED, "a draw failed");
    if (outcome != DONE || !accept_rows(batch, draw.late, since)) return false;
    totals.draws++;
    return true;
}

static void learn(void) {
    /* In a ranked ring, drawing one row anew may weigh the successor of another. */
    Batch batch = {.count = table->is_ranked ? 1 : DRAWN_ROWS};
    if (!draw_by_priority(&batch)) return;
    require(min_weight_of(current->index) > 1, "a row counts with the default priority");

    float priorities[DRAWN_ROWS];
    for (uint64_t r = 0; r < batch.count; r++) {
        uint64_t slot = (uint64_t)batch.slots[r], id = batch.rows.ids[r];
        uint64_t ticket = lap_of(table, (uint64_t)batch.generations[r]) * table->capacity + slot;
        /* The index may have dropped this row while it drew the other anew. */
        if (ticket >= current->index->floor)
            require((uint64_t)as_float(tree_priority(&current->index->tree, slot)) == id,
                    "a priority is another row's");
        priorities[r] = (float)id + 0.5f;
    }
    Update update = {batch.count, batch.slots, batch.generations, priorities};
    require(update_priorities(&current->process->ring, &update) == DONE, "an update failed");
}

/* One that is listed twice comes twice as often. */
static void (*const operations[])(void) = {
    append,
    append,
    append,
    append_with_receipt,
    edit,
    edit_conditionally,
    edit_conditionally,
    restart,
    claim,
    evict,
    move,
    add_column,
    add_column,
    settle,
    read_some_rows,
    read_some_rows,
    learn,
};

/* A few operations meet each other more often than all would. */
static void (*mix[MIX_SIZE])(void);

void reset_workloads(void) {
    last_id = 1; /* so that no row has the default priority */
    for (unsigned i = 0; i < MIX_SIZE; i++)
        mix[i] = operations[below(sizeof operations / sizeof *operations)];
    for (unsigned i = 0; is_queue && i < MIX_SIZE; i++)
        if (i < MIX_SIZE / 2 || mix[i] == learn) mix[i] = claim;
}

void run_operations(void) {
    for (unsigned i = 0; i < OPERATIONS_PER_TASK; i++)
        mix[below(MIX_SIZE)]();
}

static void append_at_once(uint64_t count) {
    NewRows new;
    bind_late(files.control.late);
    require(checked_write(append_of(&new, count), &(Reply){0}) == DONE,
            "a dead writer blocks a live one");
}

void append_first_rows(void) { append_at_once(1 + below(table->capacity)); }
void overwrite_everything(void) { append_at_once(table->capacity); }

void read_everything(void) {
    Batch batch = {0};
    bind_late(files.control.late);
    for (uint64_t ticket = latest()->floor; ticket < latest()->cursor; ticket++)
        batch.slots[batch.count++] = (int64_t)(ticket % table->capacity);
    require(checked_read(&batch), "a paused writer blocks a reader");

    float priorities[MAX_ROWS];
    require(read_priorities(&current->process->ring, batch.slots, batch.count, priorities) == DONE,
            "priorities could not be read");
    for (uint64_t r = 0; r < batch.count; r++) {
        uint64_t uses = latest()->uses[batch.slots[r]];
        if (!uses) require((uint64_t)priorities[r] == batch.rows.ids[r], "a priority was lost");
        if (uses && latest()->floor + r >= latest()->head)
            require(priorities[r] == -(float)uses, "a use was lost");
    }
}

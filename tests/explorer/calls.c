#include "calls.h"

#include <string.h>

#include "fake_files.h"
#include "history.h"
#include "protocol/arena.h"
#include "schedule.h"
#include "scheduler.h"

Pile pile;

void reset_calls(void) { pile_free(&pile); }

uint64_t checked_state(State *state) {
    uint64_t since = last_operation;
    uint64_t operation = number_of(read_state(&files.control, state));
    check_state(state, operation, since);
    return operation;
}

size_t aim_at(Batch *batch, char **targets) {
    size_t late = bind_late(0);
    memcpy(targets, (char *[])COLUMNS_OF(batch->rows), sizeof(char *[COLUMNS]));
    if (late == LATE_COLUMNS) {
        targets[FLOAT_VERSION] = (char *)batch->rows.float_versions;
        targets[VERSION] = NULL;
    }
    return late;
}

bool accept_rows(Batch *batch, size_t late, uint64_t since) {
    if (is_outgrown(&files.control, late)) {
        bind_late(files.control.late);
        totals.outgrown++;
        return false;
    }
    for (uint64_t r = 0; late == LATE_COLUMNS && r < batch->count; r++)
        batch->rows.versions[r] = (uint64_t)batch->rows.float_versions[r];
    check_rows(batch, since);
    return true;
}

bool checked_read(Batch *batch) {
    char *targets[COLUMNS];
    Gather gather = {.count = batch->count,
                     .indices = batch->slots,
                     .parts = 1,
                     .targets = targets,
                     .generations = batch->generations,
                     .late = aim_at(batch, targets),
                     .pile = &pile};
    uint64_t since = last_operation, done = 0;
    Outcome outcome = ring_read(&current->process->ring, &gather, &done);
    require(outcome == DONE || outcome == DEAD_SLOT, "a read failed");
    if (outcome == DEAD_SLOT) check_dead_slot(batch, since);
    return done == batch->count && accept_rows(batch, gather.late, since);
}

static void encode(Values *values, ValueSource *sources, const Request *request) {
    for (size_t c = FRAMES; c <= TEXT; c++)
        sources[c - FRAMES] = (ValueSource){c, table->columns[c].codec, request->sources[c], 0};
    *values = (Values){.rows = request->rows, .source_count = 2, .sources = sources};
    require(encode_values(values, false), "values could not be encoded");
}

/* A handle may know of fewer late columns than its process has mapped. `meant` is what the history
 * records, so it loses a note that the handle cannot write. */
static Outcome write_as_a_handle(Request *meant, char **meant_sources, Reply *reply) {
    Ring *ring = &current->process->ring;
    Request request = *meant;
    char *sources[COLUMNS];
    float floats[MAX_ROWS];
    if (request.rows) {
        size_t known = below(bind_late(0) + 1);
        memcpy(meant_sources, meant->sources, sizeof sources);
        if (!known) meant_sources[NOTE] = NULL;
        meant->sources = meant_sources;
        memcpy(sources, meant_sources, sizeof sources);
        if (known == LATE_COLUMNS && sources[VERSION]) {
            for (uint64_t r = 0; r < request.rows; r++)
                floats[r] = (float)((uint64_t *)sources[VERSION])[r];
            sources[FLOAT_VERSION] = (char *)floats;
            sources[VERSION] = NULL;
        }
        complete_sources(ring->table, &request, sources);
    }
    if (!arena || !request.rows) return ring_write(ring, &request, reply);

    Values values;
    ValueSource value_sources[2];
    encode(request.values = &values, value_sources, &request);
    Outcome outcome = ring_write(ring, &request, reply);
    for (size_t v = 1; outcome == DONE && v < values.count; v++)
        totals.shared_frames += !(values.values[v].place & RELATIVE);
    pile_free(&values.pile);
    return outcome;
}

Outcome checked_write(Request request, Reply *reply) {
    char *sources[COLUMNS];
    if (!request.bound) request.bound = NO_BOUND;
    request.slot = -1;
    current->request = &request;
    current->commits = 0;
    uint64_t since = last_operation;
    Outcome outcome = write_as_a_handle(&request, sources, reply);
    current->request = NULL;

    if (outcome == UNBOUND) {
        bind_late(files.control.late);
        outcome = CONTENDED;
    }
    bool was_made_before = request.receipt && latest()->mark >= request.mark;
    totals.repeated_replacements += outcome == REPEATED;
    require(outcome == DONE || outcome == BLOCKED || outcome == CONFLICT || outcome == CONTENDED ||
                (request.replaces && was_made_before && outcome == REPEATED) ||
                (is_queue && outcome == LIMITED) ||
                (request.kind == EVICT && (outcome == NOTHING || outcome == DISPLACED)),
            "a write failed");
    if (outcome == LIMITED && request.claimed) check_refused_claim(&request);
    if (outcome == BLOCKED) check_wait(&request, number_of(reply->value), since);
    require(outcome == DONE ? current->commits == 1 || (was_made_before && !request.replaces)
                            : !current->commits,
            "a write's outcome is untrue");
    return outcome;
}

void write_or_wait(Request request) {
    Reply reply;
    Outcome outcome;
    while ((outcome = checked_write(request, &reply)) == BLOCKED || outcome == CONTENDED)
        if (outcome == BLOCKED) await_finish(&files.control, reply.value, 0);
}

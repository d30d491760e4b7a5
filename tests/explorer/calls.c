#include "calls.h"

#include "fake_files.h"
#include "history.h"
#include "schedule.h"
#include "scheduler.h"

uint64_t checked_state(State *state) {
    uint64_t since = last_operation;
    uint64_t operation = number_of(read_state(&files.control, state));
    check_state(state, operation, since);
    return operation;
}

bool checked_read(Batch *batch) {
    char *targets[] = COLUMNS_OF(batch->rows);
    Gather gather = {.count = batch->count,
                     .indices = batch->slots,
                     .parts = 1,
                     .targets = targets,
                     .generations = batch->generations};
    uint64_t since = last_operation, done = 0;
    Outcome outcome = ring_read(&current->process->ring, &gather, &done);
    require(outcome == DONE || outcome == DEAD_SLOT, "a read failed");
    if (outcome == DEAD_SLOT) check_dead_slot(batch, since);
    if (done < batch->count) return false;
    check_rows(batch, since);
    return true;
}

Outcome checked_write(Request request, Reply *reply) {
    request.bound = NO_BOUND;
    request.slot = -1;
    current->request = &request;
    current->commits = 0;
    uint64_t since = last_operation;
    Outcome outcome = ring_write(&current->process->ring, &request, reply);
    current->request = NULL;

    require(outcome == DONE || outcome == BLOCKED || outcome == CONFLICT || outcome == CONTENDED,
            "a write failed");
    if (outcome == BLOCKED) check_wait(&request, number_of(reply->value), since);
    bool was_made_before = request.receipt && latest()->mark >= request.mark;
    require(outcome == DONE ? current->commits == 1 || was_made_before : !current->commits,
            "a write's outcome is untrue");
    return outcome;
}

void write_or_wait(Request request) {
    Reply reply;
    Outcome outcome;
    while ((outcome = checked_write(request, &reply)) == BLOCKED || outcome == CONTENDED)
        if (outcome == BLOCKED) await_finish(&files.control, reply.value, 0);
}

/* Runs the extension's protocol under random schedules, with pauses and kills at any access.
 *
 *     explorer FIRST_SEED COUNT
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "calls.h"
#include "fake_files.h"
#include "fake_os.h"
#include "history.h"
#include "schedule.h"
#include "workloads.h"

#define RANKED_EVERY 5
#define QUEUE_EVERY 10

static Process *survivor; /* it is never paused or killed */

/* G4: a reader completes wherever the others have stopped. */
static void inspect(void) { run_alone(survivor, read_everything); }

static void add_tasks(void) {
    Process *process = NULL;
    for (uint64_t left = 3 + below(MAX_TASKS - 2); left; left--) {
        if (!process || !one_in(3)) process = start_process();
        add_task(process);
    }
}

static void explore(uint64_t seed) {
    begin_schedule(seed);
    reset_files(2 + below(MAX_ROWS - 1), seed % RANKED_EVERY == 0);
    is_queue = seed % QUEUE_EVERY == 1;
    reset_os();
    reset_history();
    reset_scheduler();
    reset_workloads();
    reset_calls();

    survivor = start_process();
    run_alone(survivor, append_first_rows);
    add_tasks();
    run_tasks(run_operations, inspect);
    inspect();

    /* G3: whatever the dead have left, a writer gets past it in one attempt. */
    await_exits();
    run_alone(survivor, overwrite_everything);
    inspect();
    totals.reused_blocks += files.arena.window / MAX_BLOCKS - files.arena.window % MAX_BLOCKS;
}

#define PRINT_TOTAL(name) printf(#name " %" PRIu64 "\n", totals.name)

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s FIRST_SEED COUNT\n", argv[0]);
        return EXIT_FAILURE;
    }
    uint64_t first = strtoull(argv[1], NULL, 10), count = strtoull(argv[2], NULL, 10);
    for (uint64_t seed = first; seed < first + count; seed++)
        explore(seed);

    PRINT_TOTAL(steps);
    PRINT_TOTAL(commits);
    PRINT_TOTAL(rows_read);
    PRINT_TOTAL(draws);
    PRINT_TOTAL(outgrown);
    PRINT_TOTAL(waits);
    PRINT_TOTAL(marked_deaths);
    PRINT_TOTAL(unmarked_deaths);
    PRINT_TOTAL(takeovers);
    PRINT_TOTAL(shared_frames);
    PRINT_TOTAL(reused_blocks);
    PRINT_TOTAL(sweeps);
    PRINT_TOTAL(evictions);
    PRINT_TOTAL(replaced_rows);
    PRINT_TOTAL(repeated_replacements);
    PRINT_TOTAL(used_rows);
}

/* Waits for a writer to make progress (G8). Writers make no system call unless there is a waiter.
 *
 * A writer can die between making a change and waking the waiters, so callers use short timeouts.
 */
#include "protocol/ring.h"

/* The waiter sets the bit, then reads the ring; the writer changes the ring, then reads the bit.
 * All four accesses are sequentially consistent, so at least one side sees the other. */
static uint32_t register_waiter(Control *control) {
    return atomic_fetch_or(&control->event, 1) | 1;
}

void announce(Control *control) {
    uint32_t event = atomic_load(&control->event);
    if (event & 1 && atomic_compare_exchange_strong(&control->event, &event, event + 1))
        os_wake_all(&control->event);
}

/* A thread that waits for rows or space publishes its target count, so earlier commits do not wake
 * it. Clearing the targets may drop a new one, but its waiter read the futex first and wakes
 * too. */
void sound_alarm(Control *control, const State *state, Kind kind) {
    uint64_t inserted = atomic_load(&control->goals[INSERTED]);
    uint64_t taken = atomic_load(&control->goals[TAKEN]);
    if (!inserted && !taken) return;
    if (kind != RESTART && kind != SHUTDOWN && state->inserted < ~inserted && state->taken < ~taken)
        return;
    atomic_store(&control->goals[INSERTED], 0);
    atomic_store(&control->goals[TAKEN], 0);
    atomic_fetch_add(&control->alarm, 1);
    os_wake_all(&control->alarm);
}

/* Sleeps only if operation `number` is still the latest. */
void await_goal(Control *control, uint64_t number, Goal goal, uint64_t count, double seconds) {
    uint32_t alarm = atomic_load(&control->alarm);
    raise_to(&control->goals[goal], ~count);
    if (number_of(atomic_load(&control->commit)) == number)
        os_sleep_while(&control->alarm, alarm, seconds);
}

/* A `word` of 0 waits for any operation to finish. */
void await_finish(Control *control, uint64_t word, double seconds) {
    uint32_t event = register_waiter(control);
    if (!word || is_pending(control, word)) os_sleep_while(&control->event, event, seconds);
}

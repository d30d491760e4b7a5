/* Sleeping until a writer gets further (G8). Writers make no system call unless someone sleeps.
 *
 * A writer can die between its change and its announcement, so callers sleep in short slices.
 */
#include "protocol/ring.h"

/* The sleeper sets the bit, then looks at the ring; the writer changes the ring, then looks at
 * the bit. All four are sequentially consistent, so one of the two sees the other. */
static uint32_t ask_to_be_woken(Control *control) {
    return atomic_fetch_or(&control->event, 1) | 1;
}

void announce(Control *control) {
    uint32_t event = atomic_load(&control->event);
    if (event & 1 && atomic_compare_exchange_strong(&control->event, &event, event + 1))
        os_wake_all(&control->event);
}

/* One that waits for rows or room names the count that it needs, and is spared earlier commits.
 * Clearing the goals may lose one, but its sleeper read the futex first and so wakes too. */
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

/* Sleeps unless operation `number` is no longer the last. */
void await_goal(Control *control, uint64_t number, Goal goal, uint64_t count, double seconds) {
    uint32_t alarm = atomic_load(&control->alarm);
    raise_to(&control->goals[goal], ~count);
    if (number_of(atomic_load(&control->commit)) == number)
        os_sleep_while(&control->alarm, alarm, seconds);
}

/* A `word` of 0 waits for any operation to finish. */
void await_finish(Control *control, uint64_t word, double seconds) {
    uint32_t event = ask_to_be_woken(control);
    if (!word || is_pending(control, word)) os_sleep_while(&control->event, event, seconds);
}

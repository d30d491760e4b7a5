/* Sleeping until a writer gets further (G8). Writers make no system call unless someone sleeps.
 *
 * A writer can die between its change and its announcement, so callers sleep in short slices.
 */
#include "ring.h"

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

void await_commit(Control *control, uint64_t number, double seconds) {
    uint32_t event = ask_to_be_woken(control);
    if (number_of(atomic_load(&control->commit)) == number)
        os_sleep_while(&control->event, event, seconds);
}

/* A `word` of 0 waits for any operation to finish. */
void await_finish(Control *control, uint64_t word, double seconds) {
    uint32_t event = ask_to_be_woken(control);
    if (!word || is_pending(control, word)) os_sleep_while(&control->event, event, seconds);
}

/* A journal's owner word identifies its holder by token. The holder is dead once the token's file
 * lock is released. This test works in any PID namespace, under any emulator, and for any kill.
 *
 * The kernel releases file locks only after it has freed the process's memory, which can take
 * longer than G3 allows. So the holder also locks a robust mutex, on which the kernel usually sets
 * the owner-died bit at once. Other processes only read that bit: if they tried to lock the mutex,
 * the death of one with the holder's thread id in another namespace could set it too.
 */
#include "protocol/owner.h"

#include "system/os.h"

/* The owner word is (token, acquisition count, ARMED). Token 0 means that the journal is free. */
#define ARMED 1u /* the current holder has locked the mutex, so the owner-died bit is valid */
#define HOLD_BITS ((1u << TOKEN_SHIFT) - 1)

static bool find_holder(Journal *journal, const Token *token, uint64_t owner, uint32_t *pid) {
    *pid = 0;
    if (!(owner >> TOKEN_SHIFT)) return true;
    if (owner & ARMED && os_mutex_owner_died(&journal->mutex)) return true;
    return token_find(token, owner >> TOKEN_SHIFT, pid);
}

/* G4: the compare-and-swap fails if the journal changed hands after its holder was found dead. */
Attempt journal_acquire(Journal *journal, const Token *token, uint32_t *holder) {
    uint64_t owner = atomic_load(&journal->owner), own;
    do {
        if (!find_holder(journal, token, owner, holder)) return LOOKUP_FAILED;
        if (*holder) return BUSY;
        own = atomic_load(&token->number) << TOKEN_SHIFT | (((owner | ARMED) + 1) & HOLD_BITS);
    } while (!atomic_compare_exchange_weak(&journal->owner, &owner, own)); /* Acquire [held]. */

    if (os_mutex_reset_and_lock(&journal->mutex))
        atomic_store_explicit(&journal->owner, own | ARMED, memory_order_release);
    return ACQUIRED;
}

void journal_release(Journal *journal) {
    uint64_t own = atomic_load_explicit(&journal->owner, memory_order_relaxed);
    if (own & ARMED) os_mutex_unlock(&journal->mutex);
    /* Release [held]. */
    atomic_store_explicit(&journal->owner, own & HOLD_BITS, memory_order_release);
}

/* A token's lock starts at its number times PID_LIMIT. The lock's length is the process's pid, so a
 * single query tells both whether the holder is alive and which process it is.
 */
#include <errno.h>

#include "protocol/owner.h"
#include "system/os.h"

#define PID_LIMIT (1 << 22) /* every Linux pid is below this */
#define LAST_TOKEN (UINT64_MAX >> TOKEN_SHIFT)

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static Token *tokens;

static void lock_list(void) { pthread_mutex_lock(&list_lock); }
static void unlock_list(void) { pthread_mutex_unlock(&list_lock); }

static void drop(Token **link) {
    Token *token = *link;
    *link = token->next;
    os_close(token->fd);
    atomic_store(&token->number, 0);
}

/* G3: a forked child that kept its parent's locks would hide the parent's death. */
static void drop_inherited(void) {
    while (tokens)
        drop(&tokens);
    unlock_list();
}

/* Python initializes the module once for each name that it is imported by. A second set of
 * handlers would lock the list twice, and so hang every fork. */
bool tokens_init(void) {
    static bool has_handlers;
    if (has_handlers) return true;
    errno = pthread_atfork(lock_list, unlock_list, drop_inherited);
    has_handlers = errno == 0;
    return has_handlers;
}

/* The descriptor is never mapped, because a mapping would keep its lock alive in a child. */
static bool lock_new_number(Token *token, const char *control_path, Word *issued) {
    if ((token->fd = os_open(control_path)) < 0) return false;
    token->pid = os_pid();
    uint64_t number = atomic_fetch_add(issued, 1) % LAST_TOKEN + 1;
    if (!os_lock_range(token->fd, number * PID_LIMIT, token->pid)) {
        os_close(token->fd);
        return false;
    }
    token->next = tokens;
    tokens = token;
    atomic_store(&token->number, number);
    return true;
}

bool token_acquire(Token *token, const char *control_path, Word *issued) {
    lock_list();
    bool has_one = atomic_load(&token->number) || lock_new_number(token, control_path, issued);
    unlock_list();
    return has_one;
}

void token_release(Token *token) {
    lock_list();
    Token **link = &tokens;
    while (*link && *link != token)
        link = &(*link)->next;
    if (*link) drop(link);
    unlock_list();
}

bool token_find(const Token *own, uint64_t number, uint32_t *pid) {
    /* A descriptor cannot see its own lock, which means that another thread here is the holder. */
    bool is_own = number == atomic_load(&own->number);
    int64_t length = is_own ? own->pid : os_locked_length(own->fd, number * PID_LIMIT);
    *pid = (uint32_t)length;
    return length >= 0;
}

/* Included before the extension's sources: the process stops itself at the step that STOP_AT
 * names, once. The test then kills it or lets it go on. With LEAVE_UNMARKED, the kernel will not
 * mark its mutexes when it dies. */
#define _GNU_SOURCE 1
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline void stop_if_asked(const char *step) {
    const char *wanted = getenv("STOP_AT");
    if (wanted && strcmp(wanted, step) == 0) {
        unsetenv("STOP_AT");
        if (getenv("LEAVE_UNMARKED"))
            syscall(SYS_set_robust_list, NULL, sizeof(struct robust_list_head));
        raise(SIGSTOP);
    }
}

#define STEP(name) stop_if_asked(name)

/* Included before the extension's sources: the process stops itself at the step that STOP_AT
 * names, once. The test then kills it or lets it go on. */
#define _GNU_SOURCE 1
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static inline void stop_if_asked(const char *step) {
    const char *wanted = getenv("STOP_AT");
    if (wanted && strcmp(wanted, step) == 0) {
        unsetenv("STOP_AT");
        raise(SIGSTOP);
    }
}

#define STEP(name) stop_if_asked(name)

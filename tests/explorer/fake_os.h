/* Stands in for os.c and token.c: processes, their tokens, and the kernel's marks on mutexes. */
#ifndef EXPLORER_FAKE_OS_H
#define EXPLORER_FAKE_OS_H

#include "scheduler.h"

void reset_os(void);
Process *start_process(void);
/* What the kernel does when a task has finished or died. */
void clean_up_after(const Task *task);
/* Lets time pass until the tokens of all processes that have ended are free. */
void await_exits(void);

/* The current task has written the owner word of that journal. */
void record_owner(size_t journal);

#endif

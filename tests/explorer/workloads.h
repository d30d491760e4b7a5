/* What the tasks do. To add an operation, write its function and list it in `operations`. If it
 * commits a new kind of request, also give that a case in history.c. */
#ifndef EXPLORER_WORKLOADS_H
#define EXPLORER_WORKLOADS_H

/* Chooses this schedule's mix of operations. */
void reset_workloads(void);
void run_operations(void);

/* These must complete although no other task runs. */
void append_first_rows(void);
void read_everything(void);
void overwrite_everything(void);

#endif

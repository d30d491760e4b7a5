/* The casts of the usual write, in the pass that checks them. They agree with
 * layout/values/casts.py, which decides whatever they do not take. */
#ifndef TRL_CASTS_H
#define TRL_CASTS_H

#include <stdbool.h>
#include <stddef.h>

/* As in NumPy. The kind is 'b', 'i', 'u', 'f' or 'c'; or 0 for a dtype that NumPy lacks. */
typedef struct {
    char kind;
    size_t size;
} Dtype;

/* False if a value might overflow or change, or if it has no such cast. */
bool cast_values(void *to, Dtype target, const void *from, Dtype source, size_t count);

#endif

#include <errno.h>
#include <stdalign.h>
#include <stdlib.h>

#include "values/values.h"

struct Allocation {
    struct Allocation *older;
    alignas(max_align_t) char data[];
};

void *pile_add(Pile *pile, size_t bytes) {
    errno = ENOMEM;
    struct Allocation *added = bytes < PTRDIFF_MAX / 2 ? malloc(sizeof *added + bytes) : NULL;
    if (!added) return NULL;
    added->older = atomic_exchange(&pile->newest, added);
    return added->data;
}

char *pile_add_value(Pile *pile, size_t bytes) {
    size_t offset = atomic_fetch_add(&pile->wanted, bytes);
    if (pile->most && offset + bytes > pile->most) {
        errno = EMSGSIZE;
        return NULL;
    }
    bool fits = offset < pile->room_bytes && bytes <= pile->room_bytes - offset;
    return fits ? pile->room + offset : pile_add(pile, bytes);
}

void pile_free(Pile *pile) {
    for (struct Allocation *next = atomic_exchange(&pile->newest, NULL); next;) {
        struct Allocation *older = next->older;
        free(next);
        next = older;
    }
}

/* A sum tree private to one process. It draws a cell in proportion to its mass, and tracks the
 * minimum and maximum priority. A node is always recomputed from its children, so rounding errors
 * do not accumulate, and a cell with no mass is never drawn. */
#ifndef TRL_SUM_TREE_H
#define TRL_SUM_TREE_H

#include "protocol/ring.h"

#define FANOUT 8
#define MAX_LEVELS 16
#define MAX_CHANGED 512

/* The aggregates of eight children. All zeros represents empty children. */
typedef struct {
    double mass[FANOUT];
    int32_t least[FANOUT];   /* INT32_MAX - priority */
    int32_t largest[FANOUT]; /* priority + 1 */
} Node;

typedef struct {
    size_t levels, bytes;
    Node *nodes[MAX_LEVELS]; /* level 0 has the cells as children, and the last has one child */
    size_t sizes[MAX_LEVELS];
    size_t changed_count;
    uint64_t changed[MAX_CHANGED]; /* nodes of level 0 whose ancestors are out of date */
} Tree;

bool tree_init(Tree *tree, uint64_t cells);
void tree_free(Tree *tree);

/* `counts` says whether the priority counts towards the minimum. */
void tree_set(Tree *tree, uint64_t cell, Priority priority, double mass, bool counts);
void tree_clear(Tree *tree, uint64_t cell);
/* Call this after tree_set or tree_clear, and before any of the functions below. */
void tree_settle(Tree *tree);

/* Maps points in [0, 1) to cells. */
void tree_find(const Tree *tree, double *points, uint64_t *cells, size_t count);

static inline const Node *tree_leaf(const Tree *tree, uint64_t cell) {
    return &tree->nodes[0][cell / FANOUT];
}
static inline bool tree_holds(const Tree *tree, uint64_t cell) {
    return tree_leaf(tree, cell)->largest[cell % FANOUT] != 0;
}
static inline Priority tree_priority(const Tree *tree, uint64_t cell) {
    return (Priority)(tree_leaf(tree, cell)->largest[cell % FANOUT] - 1);
}
static inline double tree_mass(const Tree *tree, uint64_t cell) {
    return tree_leaf(tree, cell)->mass[cell % FANOUT];
}
static inline double tree_total(const Tree *tree) { return tree->nodes[tree->levels - 1]->mass[0]; }
static inline Priority tree_least(const Tree *tree) {
    return (Priority)(INT32_MAX - tree->nodes[tree->levels - 1]->least[0]);
}
static inline Priority tree_largest(const Tree *tree) {
    return (Priority)(tree->nodes[tree->levels - 1]->largest[0] - 1);
}

#endif

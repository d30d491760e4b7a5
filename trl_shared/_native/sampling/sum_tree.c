#include "sampling/sum_tree.h"

bool tree_init(Tree *tree, uint64_t cells) {
    size_t total = 0;
    for (uint64_t children = cells;; children = tree->sizes[tree->levels - 1]) {
        total += tree->sizes[tree->levels++] = (children + FANOUT - 1) / FANOUT;
        if (children == 1) break;
    }
    tree->bytes = total * sizeof(Node);
    tree->nodes[0] = os_allocate(tree->bytes);
    if (!tree->nodes[0]) return false;
    for (size_t level = 1; level < tree->levels; level++)
        tree->nodes[level] = tree->nodes[level - 1] + tree->sizes[level - 1];
    return true;
}

void tree_free(Tree *tree) { os_unmap(tree->nodes[0], tree->bytes); }

static void set_child(Node *level, uint64_t child, double mass, int32_t least, int32_t largest) {
    Node *node = &level[child / FANOUT];
    node->mass[child % FANOUT] = mass;
    node->least[child % FANOUT] = least;
    node->largest[child % FANOUT] = largest;
}

static void note_change(Tree *tree, uint64_t node) {
    if (tree->changed_count && tree->changed[tree->changed_count - 1] == node) return;
    if (tree->changed_count == MAX_CHANGED) tree_settle(tree);
    tree->changed[tree->changed_count++] = node;
}

void tree_set(Tree *tree, uint64_t cell, Priority priority, double mass, bool counts) {
    int32_t least = counts ? INT32_MAX - (int32_t)priority : 0;
    set_child(tree->nodes[0], cell, mass, least, (int32_t)priority + 1);
    note_change(tree, cell / FANOUT);
}

void tree_clear(Tree *tree, uint64_t cell) {
    set_child(tree->nodes[0], cell, 0, 0, 0);
    note_change(tree, cell / FANOUT);
}

static int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

static inline int32_t largest_of(const int32_t *v) {
    return larger(larger(larger(v[0], v[1]), larger(v[2], v[3])),
                  larger(larger(v[4], v[5]), larger(v[6], v[7])));
}

static void sum_up(Tree *tree, size_t level, uint64_t number) {
    const Node *node = &tree->nodes[level][number];
    const double *m = node->mass;
    double mass = ((m[0] + m[1]) + (m[2] + m[3])) + ((m[4] + m[5]) + (m[6] + m[7]));
    set_child(tree->nodes[level + 1], number, mass, largest_of(node->least),
              largest_of(node->largest));
}

/* Updates one level at a time, so that the cache misses overlap. */
void tree_settle(Tree *tree) {
    size_t count = tree->changed_count;
    for (size_t level = 0; count && level + 1 < tree->levels; level++) {
        if (tree->sizes[level] < count) { /* many are duplicates, so update the whole level */
            count = tree->sizes[level];
            for (size_t i = 0; i < count; i++)
                tree->changed[i] = i;
        }
        size_t parents = 0;
        for (size_t i = 0; i < count; i++) {
            uint64_t node = tree->changed[i];
            sum_up(tree, level, node);
            if (!parents || tree->changed[parents - 1] != node / FANOUT)
                tree->changed[parents++] = node / FANOUT;
        }
        count = parents;
    }
    tree->changed_count = 0;
}

/* Avoids branching on the point, which would be mispredicted at every level. */
static inline unsigned pick_child(const double *mass, double *point) {
    double below[FANOUT + 1];
    unsigned child = 0;
    below[0] = 0;
#pragma GCC unroll 8
    for (unsigned i = 0; i < FANOUT; i++) {
        below[i + 1] = below[i] + mass[i];
        child += below[i + 1] <= *point;
    }
    if (child == FANOUT) /* rounding took the point past the last child that has mass */
        while (--child && !(mass[child] > 0)) {
        }
    *point -= below[child];
    return child;
}

void tree_find(const Tree *tree, double *points, uint64_t *cells, size_t count) {
    for (size_t i = 0; i < count; i++) {
        points[i] *= tree_total(tree);
        cells[i] = 0;
    }
    for (size_t level = tree->levels - 1; level-- > 0;) {
        const Node *nodes = tree->nodes[level], *next = tree->nodes[level ? level - 1 : 0];
        for (size_t i = 0; i < count; i++) {
            cells[i] = cells[i] * FANOUT + pick_child(nodes[cells[i]].mass, &points[i]);
            if (level) __builtin_prefetch(&next[cells[i]]);
        }
    }
}

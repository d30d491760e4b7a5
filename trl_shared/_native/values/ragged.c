/* Gathers arrays that differ in shape into one. */
#include <string.h>

#include "system/copy.h"
#include "values/values.h"

#define MISSING (-1)

static bool read_shape(const RaggedValue *value, size_t rank, uint64_t bytes, int64_t *shape) {
    if (!value->shape.length) {
        *shape = MISSING;
        return !value->data.length;
    }
    if (value->shape.length != rank * sizeof *shape) return false;
    memcpy(shape, (const void *)value->shape.place, rank * sizeof *shape);
    for (size_t d = 0; d < rank; d++)
        if (shape[d] < 0 || __builtin_mul_overflow(bytes, (uint64_t)shape[d], &bytes)) return false;
    return bytes == value->data.length;
}

bool measure_arrays(const Arrays *arrays, const int64_t *usual, Measures *measures) {
    const size_t rank = arrays->rank;
    int64_t *const end = arrays->shapes + arrays->count * rank;
    const int64_t *model = NULL;
    const RaggedValue *value = arrays->values;
    uint64_t differing = 0, varying = 0;
    for (int64_t *shape = arrays->shapes; shape < end; shape += rank) {
        if (!read_shape(value++, rank, arrays->itemsize, shape)) return false;
        if (*shape == MISSING) continue;
        if (!model) model = shape;
        for (size_t d = 0; d < rank; d++)
            differing |= (uint64_t)(shape[d] != model[d]) << d;
    }
    for (size_t d = 0; !differing && d < rank; d++)
        varying |= (uint64_t)(usual[d] < 0 || (model && model[d] != usual[d])) << d;
    size_t dim = differing | varying ? (size_t)__builtin_ctzll(differing | varying) : 0;

    *measures = (Measures){.differing = differing, .dim = dim};
    for (int64_t *shape = arrays->shapes; shape < end; shape += rank) {
        bool is_missing = *shape == MISSING;
        for (size_t d = 0; d < rank; d++) {
            if (is_missing) shape[d] = d == dim ? 0 : model ? model[d] : usual[d] * (usual[d] > 0);
            if (shape[d] > measures->largest[d]) measures->largest[d] = shape[d];
        }
        if (shape == arrays->shapes || shape[dim] < measures->shortest)
            measures->shortest = shape[dim];
        if (__builtin_add_overflow(measures->length, shape[dim], &measures->length)) return false;
    }
    return true;
}

typedef struct {
    const Destination *to;
    size_t itemsize, strides[MAX_RANK]; /* in bytes */
    const char *from, *next;            /* in this array, and the start of the next */
    size_t done;                        /* with padding, the bytes before this are final */
} Copier;

static void pad_up_to(Copier *copier, size_t end) {
    const Destination *to = copier->to;
    if (to->arrangement < PADDED_RIGHT || end <= copier->done) return;
    char *gap = to->data + copier->done;
    size_t bytes = end - copier->done;
    if (memcmp(to->padding, to->padding + 1, copier->itemsize - 1) == 0) {
        memset(gap, *to->padding, bytes);
        return;
    }
    memcpy(gap, to->padding, copier->itemsize);
    for (size_t filled = copier->itemsize; filled < bytes; filled *= 2)
        memcpy(gap + filled, gap, filled < bytes - filled ? filled : bytes - filled);
}

/* Copies `bytes`, which hold the dimensions from `d` on, to `offset`. Those from `runs` on are one
 * run of bytes there too. */
static void copy_from(Copier *copier, const int64_t *shape, size_t d, size_t runs, size_t bytes,
                      size_t offset) {
    if (d < runs) {
        for (size_t i = 0, size = (size_t)shape[d]; i < size; i++)
            copy_from(copier, shape, d + 1, runs, bytes / size, offset + i * copier->strides[d]);
        return;
    }
    pad_up_to(copier, offset);
    copy_before(copier->to->data + offset, copier->from, bytes,
                runs ? copier->from + bytes : copier->next);
    copier->from += bytes;
    copier->done = offset + bytes;
}

void gather_arrays(const Arrays *arrays, const Measures *measures, const Destination *to) {
    const size_t rank = arrays->rank, dim = measures->dim;
    Copier copier = {.to = to, .itemsize = arrays->itemsize};
    int64_t sizes[MAX_RANK], position = 0;
    size_t volume = arrays->itemsize;
    for (size_t d = rank; d--; volume *= (size_t)sizes[d]) {
        bool is_summed = to->arrangement == CONCATENATED && d == dim;
        sizes[d] = is_summed ? measures->length : measures->largest[d];
        copier.strides[d] = volume;
    }

    for (size_t v = 0; v < arrays->count; v++) {
        const int64_t *shape = arrays->shapes + v * rank;
        const Extent data = arrays->values[v].data;
        size_t offset = v * volume, runs = rank - 1;
        if (to->arrangement < PADDED_RIGHT) to->offsets[v] = position;
        if (to->arrangement == PACKED) {
            offset = (size_t)position * arrays->itemsize, runs = 0;
            position += (int64_t)(data.length / arrays->itemsize);
        } else if (to->arrangement == CONCATENATED) {
            offset = (size_t)position * copier.strides[dim];
            position += shape[dim];
        }
        for (size_t d = 0; to->arrangement == PADDED_LEFT && d < rank; d++)
            offset += (size_t)(sizes[d] - shape[d]) * copier.strides[d];
        while (runs && shape[runs] == sizes[runs])
            runs--;
        copier.from = (const char *)data.place;
        copier.next = (const char *)arrays->values[v + (v + 1 < arrays->count)].data.place;
        if (data.length) copy_from(&copier, shape, 0, runs, data.length, offset);
    }
    if (to->arrangement < PADDED_RIGHT) to->offsets[arrays->count] = position;
    pad_up_to(&copier, to->bytes);
}

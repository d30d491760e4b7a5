/* Gathers arrays that differ in shape into one. */
#include <string.h>

#include "values/values.h"

static bool read_shape(const RaggedValue *value, size_t rank, uint64_t bytes, int64_t *shape) {
    if (!value->shape.length) {
        memset(shape, 0xff, rank * sizeof *shape);
        return !value->data.length;
    }
    if (value->shape.length != rank * sizeof *shape) return false;
    memcpy(shape, (const void *)value->shape.place, rank * sizeof *shape);
    for (size_t d = 0; d < rank; d++)
        if (shape[d] < 0 || __builtin_mul_overflow(bytes, (uint64_t)shape[d], &bytes)) return false;
    return bytes == value->data.length;
}

bool read_shapes(const RaggedValue *values, size_t count, size_t rank, size_t itemsize,
                 int64_t *shapes) {
    for (size_t v = 0; v < count; v++)
        if (!read_shape(&values[v], rank, itemsize, shapes + v * rank)) return false;
    return true;
}

typedef struct {
    const Destination *to;
    const char *from;
    size_t done; /* with padding, the bytes before this are final */
} Copier;

static void pad_up_to(Copier *copier, size_t end) {
    const Destination *to = copier->to;
    if (!to->padding || end <= copier->done) return;
    char *gap = to->data + copier->done;
    size_t bytes = end - copier->done;
    if (memcmp(to->padding, to->padding + 1, to->itemsize - 1) == 0) {
        memset(gap, *to->padding, bytes);
        return;
    }
    memcpy(gap, to->padding, to->itemsize);
    for (size_t filled = to->itemsize; filled < bytes; filled *= 2)
        memcpy(gap + filled, gap, filled < bytes - filled ? filled : bytes - filled);
}

/* Copies `bytes`, which hold the dimensions from `d` on, to `offset`. Those from `runs` on are one
 * run of bytes there too. */
static void copy_from(Copier *copier, const int64_t *shape, size_t d, size_t runs, size_t bytes,
                      size_t offset) {
    if (d < runs) {
        size_t stride = copier->to->itemsize, size = (size_t)shape[d];
        for (size_t inner = d + 1; inner < copier->to->rank; inner++)
            stride *= (size_t)copier->to->sizes[inner];
        for (size_t i = 0; i < size; i++)
            copy_from(copier, shape, d + 1, runs, bytes / size, offset + i * stride);
        return;
    }
    pad_up_to(copier, offset);
    memcpy(copier->to->data + offset, copier->from, bytes);
    copier->from += bytes;
    copier->done = offset + bytes;
}

void gather_ragged(const RaggedValue *values, size_t count, const int64_t *shapes,
                   const int64_t *starts, const Destination *to) {
    Copier copier = {.to = to};
    for (size_t v = 0; v < count; v++) {
        if (!values[v].data.length) continue;
        const int64_t *shape = shapes + v * to->rank;
        size_t runs = to->rank ? to->rank - 1 : 0;
        while (runs && shape[runs] == to->sizes[runs])
            runs--;
        copier.from = (const char *)values[v].data.place;
        copy_from(&copier, shape, 0, runs, values[v].data.length, (size_t)starts[v] * to->itemsize);
    }
    pad_up_to(&copier, to->bytes);
}

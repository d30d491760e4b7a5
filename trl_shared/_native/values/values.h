/* Values that do not lie in their columns: text, ragged or compressed arrays, and shared frames.
 * This part converts them in a process's own memory, and is independent of the protocol.
 *
 * Such a column holds extents. Its rows are *encoded* if their address holds extents too, which
 * point to the values as they are stored. Text is always encoded, while arrays need not be.
 */
#ifndef TRL_VALUES_H
#define TRL_VALUES_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An empty extent stands for zeros, or for no text. */
typedef struct {
    uint64_t place; /* an address, or in a ring a position in the arena */
    uint64_t length;
} Extent;

enum { ARRAY = 1, COMPRESSED = 2, SHARED = 4 };

/* How a column's rows divide into values. All zeros for a plain column. */
typedef struct {
    uint64_t extents; /* per row */
    uint64_t flags;
    uint64_t stack; /* ARRAY: the frames of one transition */
    uint64_t frame; /* ARRAY: the bytes of one frame */
    uint64_t
        runs; /* ARRAY: each frame is so many runs of bytes, which alternate with the others' */
} Codec;

static inline bool holds_arrays(const Codec *codec, bool encoded) {
    return codec->flags & ARRAY && !encoded;
}

/* The bytes of one row at its address. */
static inline size_t coded_width(const Codec *codec, bool encoded) {
    return codec->extents * (holds_arrays(codec, encoded) ? codec->frame : sizeof(Extent));
}

/* Allocations that are freed together. Threads may add to one pile at once. */
typedef struct {
    struct Allocation *_Atomic newest;
    char *room; /* memory of the caller's, which copies of values fill first */
    size_t room_bytes;
    _Atomic size_t wanted;   /* of that; more than there is once it has overflowed */
    size_t most;             /* that may be wanted, or 0 for no limit */
    bool borrows;            /* long values may stay in the arena, for the caller to copy */
    _Atomic uint64_t lowest; /* of their positions there, inverted */
} Pile;

void *pile_add(Pile *pile, size_t bytes);
char *pile_add_value(Pile *pile, size_t bytes);
void pile_free(Pile *pile);

/* liblz4's functions, set before the first compressed value. */
typedef int Lz4(const char *from, char *to, int length, int room);
extern Lz4 *lz4_compress, *lz4_decompress;

typedef struct {
    const char *data;
    uint64_t length, hash;
    uint64_t flags;  /* of its codec */
    size_t last_use; /* in `uses` */
    uint64_t place;  /* where the caller has put it */
} Value;

typedef struct {
    size_t column;
    Codec codec;
    const char *rows;
    size_t first; /* of its uses in a row */
} ValueSource;

/* The values of some rows as they will be stored. Equal frames are one value. */
typedef struct {
    uint64_t rows;
    size_t source_count;
    ValueSource *sources;
    size_t per_row, *uses; /* for each extent, row by row, the number of its value */
    size_t count;
    Value *values;  /* in the order of their first use; number 0 is the empty one */
    uint64_t bytes; /* their total */
    Pile pile;
} Values;

static inline const size_t *uses_in(const Values *values, const ValueSource *source, uint64_t row) {
    return values->uses + row * values->per_row + source->first;
}

/* encode.c. `values` has its rows and sources. False with errno: ENOMEM, or EINVAL for an encoded
 * frame of an impossible length. The result points into the sources. */
bool encode_values(Values *values, bool encoded);
/* Moves extents from the `size` bytes at `from` to those at `to`, and adds their lengths to
 * `total`. False if one lies outside. */
bool rebase_extents(Extent *extents, size_t count, uintptr_t from, uintptr_t to, size_t size,
                    size_t *total);
/* Copies the values end to end, and makes their offsets their places. */
void join_values(Values *values, char *to);
/* Writes one source's extents, from the places of the values. */
void write_extents(const Values *values, const ValueSource *source, Extent *to);

/* Remembers recent values, so that one that is used again is decoded or copied only once. */
#define RECENT_VALUES 256
typedef struct {
    struct {
        Extent stored;
        uint64_t frame;
        const char *copy;
    } recent[RECENT_VALUES];
    char *stack; /* room to put the frames of one transition side by side */
    size_t stack_bytes;
    Pile scratch;
} Decoder;

/* decode.c. False with errno: ENOMEM, or EBADMSG for a damaged value. */
bool decode_arrays(Decoder *decoder, const Codec *codec, const Extent *from, size_t count,
                   char *to);
/* Values longer than `longest` stay where they are. */
bool copy_encoded(Decoder *decoder, const Extent *from, size_t count, Extent *to, Pile *pile,
                  uint64_t longest);

/* An array of any shape is two values. If both are empty, the row has none. */
typedef struct {
    Extent shape, data;
} RaggedValue;

#define MAX_RANK 64

/* The arrays of one column. */
typedef struct {
    const RaggedValue *values;
    size_t count, rank, itemsize;
    int64_t *shapes; /* of each */
} Arrays;

typedef struct {
    uint64_t differing; /* a bit for each dimension in which these arrays differ */
    size_t dim;         /* the first of them, or else the first that is known to vary */
    int64_t largest[MAX_RANK], shortest, length; /* the last two along `dim`; `length` is a sum */
} Measures;

typedef enum { PACKED, CONCATENATED, PADDED_RIGHT, PADDED_LEFT } Arrangement;

typedef struct {
    char *data;
    size_t bytes;
    Arrangement arrangement;
    const char *padding; /* PADDED: one element, for all that no array covers */
    int64_t *offsets;    /* PACKED, CONCATENATED: where each array starts, and then all end */
} Destination;

/* ragged.c. Fills in the shapes; false if one does not fit its data. A missing array is empty along
 * `dim`, and is otherwise like the others, or like `usual`, whose varying sizes are negative. */
bool measure_arrays(const Arrays *arrays, const int64_t *usual, Measures *measures);
void gather_arrays(const Arrays *arrays, const Measures *measures, const Destination *to);

/* frames.c: between a transition's array, and its frames side by side. */
void split_frames(const Codec *codec, const char *array, char *frames);
void join_frames(const Codec *codec, const char *frames, char *array);

#endif

/* Finds the distinct values of a batch, and compresses them.
 *
 * Two frames are one value only if memcmp says so. Guesses and hashes merely choose what to
 * compare, so a wrong one costs memory and never changes a row.
 */
#include <errno.h>
#include <string.h>

#include "values/values.h"

#define STEP_BYTES 512   /* compared at a time */
#define AHEAD_BYTES 4096 /* prefetched, as the processor's own prefetching stops at each page */

Lz4 *lz4_compress, *lz4_decompress;

typedef struct {
    Values *values;
    bool encoded;
    size_t used;       /* how many of `uses` are filled */
    size_t *distances; /* per extent of a row: how far back its value was last found */
    size_t *by_hash, mask;
    char *stack;
} Encoder;

static uint64_t mix(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Four independent chains keep the multiplier busy. The constants are digits of pi and e. */
static uint64_t hash_of(const char *data, size_t length) {
    const uint64_t salt = 0xb7e151628aed2a6b;
    uint64_t chains[] = {0x243f6a8885a308d3, 0x13198a2e03707344, 0xa4093822299f31d0,
                         0x082efa98ec4e6c89};
    uint64_t words[8], hash = length;
    for (; length >= sizeof words; data += sizeof words, length -= sizeof words) {
        __builtin_prefetch(data + AHEAD_BYTES, 0, 2);
        memcpy(words, data, sizeof words);
        chains[0] = mix(chains[0] ^ words[0], salt ^ words[1]);
        chains[1] = mix(chains[1] ^ words[2], salt ^ words[3]);
        chains[2] = mix(chains[2] ^ words[4], salt ^ words[5]);
        chains[3] = mix(chains[3] ^ words[6], salt ^ words[7]);
    }
    memset(words, 0, sizeof words);
    memcpy(words, data, length);
    for (size_t i = 0; i < 4; i++)
        hash = mix(hash ^ mix(chains[i] ^ words[2 * i], salt ^ words[2 * i + 1]), salt);
    return hash;
}

/* `fresh` is not in the cache yet, and its column goes on after it. */
static bool is_equal(const Value *known, const Value *fresh) {
    if (known->length != fresh->length || known->flags != fresh->flags) return false;
    for (size_t done = 0; known->data != fresh->data && done < fresh->length; done += STEP_BYTES) {
        for (size_t line = 0; line < STEP_BYTES; line += 64)
            __builtin_prefetch(fresh->data + done + AHEAD_BYTES + line, 0, 2);
        size_t bytes = fresh->length - done < STEP_BYTES ? fresh->length - done : STEP_BYTES;
        if (memcmp(known->data + done, fresh->data + done, bytes) != 0) return false;
    }
    return true;
}

/* Returns the number of an equal value, or 0 after making `value` findable as the next number. A
 * frame usually lies as far behind as it did in the last row, which saves hashing it. */
static size_t find_equal(Encoder *encoder, Value *value, size_t *distance) {
    const Values *values = encoder->values;
    size_t guess = *distance ? values->uses[encoder->used - *distance] : 0;
    if (is_equal(&values->values[guess], value)) return guess;

    value->hash = hash_of(value->data, value->length);
    size_t *entry = &encoder->by_hash[value->hash & encoder->mask];
    for (size_t probe = value->hash; *entry; entry = &encoder->by_hash[++probe & encoder->mask]) {
        const Value *other = &values->values[*entry];
        if (other->hash != value->hash) continue;
        if (!is_equal(other, value)) break; /* so that colliding hashes cannot make this slow */
        *distance = encoder->used - other->last_use;
        return *entry;
    }
    *entry = values->count;
    return 0;
}

static bool keep_copy(Values *values, Value *value) {
    char *copy = pile_add(&values->pile, value->length);
    if (copy) value->data = memcpy(copy, value->data, value->length);
    return copy;
}

static bool add_use(Encoder *encoder, Value value, size_t position, bool is_temporary) {
    Values *values = encoder->values;
    size_t number = 0;
    if (value.length && value.flags & SHARED)
        number = find_equal(encoder, &value, &encoder->distances[position]);
    if (value.length && !number) {
        if (is_temporary && !keep_copy(values, &value)) return false;
        values->values[number = values->count++] = value;
    }
    values->values[number].last_use = encoder->used;
    values->uses[encoder->used++] = number;
    return true;
}

static size_t compressed_bound(size_t length) { return length + length / 255 + 16; }

static bool is_possible_length(const Codec *codec, uint64_t length) {
    if (!length || !(codec->flags & ARRAY)) return true;
    return codec->flags & COMPRESSED ? length <= compressed_bound(codec->frame)
                                     : length == codec->frame;
}

static bool add_encoded(Encoder *encoder, const ValueSource *source, const Extent *extents) {
    for (size_t e = 0; e < source->codec.extents; e++) {
        Value value = {(const char *)extents[e].place, extents[e].length,
                       .flags = source->codec.flags};
        if (!is_possible_length(&source->codec, value.length)) return errno = EINVAL, false;
        add_use(encoder, value, source->first + e, false);
    }
    return true;
}

static bool add_arrays(Encoder *encoder, const ValueSource *source, const char *row) {
    const Codec *codec = &source->codec;
    bool is_split = codec->runs > 1;
    for (size_t e = 0; e < codec->extents; e += codec->stack) {
        const char *frames = row + e * codec->frame;
        if (is_split) split_frames(codec, frames, encoder->stack), frames = encoder->stack;
        for (size_t f = 0; f < codec->stack; f++) {
            Value value = {frames + f * codec->frame, codec->frame, .flags = codec->flags};
            if (!add_use(encoder, value, source->first + e + f, is_split)) return false;
        }
    }
    return true;
}

/* The hash becomes that of the stored bytes, as it is for a frame that arrives encoded. */
static bool compress(Values *values, Value *value, char *scratch) {
    int length = (int)value->length, room = (int)compressed_bound(value->length);
    value->length = (uint64_t)lz4_compress(value->data, scratch, length, room);
    value->data = scratch;
    if (value->flags & SHARED) value->hash = hash_of(scratch, value->length);
    return keep_copy(values, value);
}

static void *add_zeroed(Pile *pile, size_t count) {
    size_t *added = pile_add(pile, count * sizeof *added);
    return added ? memset(added, 0, count * sizeof *added) : NULL;
}

static bool allocate(Encoder *encoder, Pile *scratch) {
    Values *values = encoder->values;
    size_t shared = 0, largest = 0;
    for (ValueSource *source = values->sources; source < values->sources + values->source_count;
         source++) {
        const Codec *codec = &source->codec;
        source->first = values->per_row;
        values->per_row += codec->extents;
        if (codec->flags & SHARED) shared += codec->extents * values->rows;
        bool needs_room = !encoder->encoded && (codec->runs > 1 || codec->flags & COMPRESSED);
        if (needs_room && largest < codec->stack * codec->frame)
            largest = codec->stack * codec->frame;
    }
    while (encoder->mask < 2 * shared)
        encoder->mask = 2 * encoder->mask + 1;

    size_t uses = values->per_row * values->rows;
    return (values->uses = pile_add(&values->pile, uses * sizeof *values->uses)) &&
           (values->values = pile_add(&values->pile, (uses + 1) * sizeof(Value))) &&
           (encoder->distances = add_zeroed(scratch, values->per_row)) &&
           (encoder->by_hash = add_zeroed(scratch, encoder->mask + 1)) &&
           (encoder->stack = pile_add(scratch, compressed_bound(largest)));
}

static bool encode_all(Encoder *encoder) {
    Values *values = encoder->values;
    values->values[values->count++] = (Value){0};
    for (uint64_t r = 0; r < values->rows; r++)
        for (size_t s = 0; s < values->source_count; s++) {
            const ValueSource *source = &values->sources[s];
            const char *row = source->rows + r * coded_width(&source->codec, encoder->encoded);
            if (holds_arrays(&source->codec, encoder->encoded)
                    ? !add_arrays(encoder, source, row)
                    : !add_encoded(encoder, source, (const Extent *)row))
                return false;
        }
    for (Value *value = values->values; value < values->values + values->count; value++) {
        bool compresses = value->flags & COMPRESSED && !encoder->encoded;
        if (compresses && !compress(values, value, encoder->stack)) return false;
        values->bytes += value->length;
    }
    return true;
}

bool encode_values(Values *values, bool encoded) {
    Pile scratch = {0};
    Encoder encoder = {.values = values, .encoded = encoded};
    bool is_done = allocate(&encoder, &scratch) && encode_all(&encoder);
    int error = errno;
    pile_free(&scratch);
    errno = error;
    return is_done;
}

bool rebase_extents(Extent *extents, size_t count, uintptr_t from, uintptr_t to, size_t size,
                    size_t *total) {
    for (Extent *extent = extents; count--; extent++) {
        uint64_t offset = extent->length ? extent->place - from : 0;
        if (offset > size || extent->length > size - offset) return false;
        extent->place = to + offset;
        *total += extent->length;
    }
    return true;
}

static uint64_t put(Value *value, char *to, uint64_t offset) {
    if (value->length) memcpy(to + (value->place = offset), value->data, value->length);
    return offset + value->length;
}

/* The largest power of two, up to a word, that divides the bytes of one extent of all rows. */
static uint64_t alignment_of(const Values *values, const ValueSource *source, size_t extent) {
    uint64_t bytes = 0;
    for (uint64_t row = 0; row < values->rows; row++)
        bytes += values->values[uses_in(values, source, row)[extent]].length;
    bytes |= sizeof(uint64_t);
    return bytes & -bytes;
}

/* A column's arrays lie end to end and aligned, so that a jagged tensor needs no other copy. */
void join_values(Values *values, char *to) {
    uint64_t offset = 0;
    for (uint64_t alignment = sizeof(uint64_t); alignment; alignment /= 2)
        for (ValueSource *s = values->sources; s < values->sources + values->source_count; s++)
            for (size_t e = 0; !(s->codec.flags & ARRAY) && e < s->codec.extents; e++) {
                if (alignment_of(values, s, e) != alignment) continue;
                for (uint64_t row = 0; row < values->rows; row++)
                    offset = put(&values->values[uses_in(values, s, row)[e]], to, offset);
            }
    for (Value *value = values->values; value < values->values + values->count; value++)
        if (value->flags & ARRAY) offset = put(value, to, offset);
}

void write_extents(const Values *values, const ValueSource *source, Extent *to) {
    for (uint64_t row = 0; row < values->rows; row++)
        for (size_t e = 0; e < source->codec.extents; e++) {
            const Value *value = &values->values[uses_in(values, source, row)[e]];
            Extent extent = {value->place, value->length};
            memcpy(to++, &extent, sizeof extent);
        }
}

/* Turns stored values back into arrays, or copies them as they are. A writer may be overwriting the
 * bytes meanwhile, so no result is trusted to be well formed. */
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "values/values.h"

static size_t slot_of(Extent stored) { return (stored.place * 0x9e3779b97f4a7c15) >> 56; }
_Static_assert(RECENT_VALUES == 1 << 8, "slot_of gives 8 bits");

/* `frame` is the size that the value was decoded to, or 0 if it was only copied. */
static const char *recall(const Decoder *decoder, Extent stored, uint64_t frame) {
    size_t slot = slot_of(stored);
    Extent known = decoder->recent[slot].stored;
    bool is_known = known.place == stored.place && known.length == stored.length &&
                    decoder->recent[slot].frame == frame;
    return is_known ? decoder->recent[slot].copy : NULL;
}

static void remember(Decoder *decoder, Extent stored, uint64_t frame, const char *copy) {
    size_t slot = slot_of(stored);
    decoder->recent[slot].stored = stored;
    decoder->recent[slot].frame = frame;
    decoder->recent[slot].copy = copy;
}

static bool decode_frame(Decoder *decoder, const Codec *codec, Extent stored, char *to) {
    const char *from = (const char *)stored.place;
    if (!stored.length) return memset(to, 0, codec->frame);
    if (!(codec->flags & COMPRESSED))
        return stored.length == codec->frame && memcpy(to, from, codec->frame);

    const char *copy = recall(decoder, stored, codec->frame);
    if (copy) return memcpy(to, copy, codec->frame);
    int frame = (int)codec->frame;
    if (stored.length > INT_MAX || lz4_decompress(from, to, (int)stored.length, frame) != frame)
        return false;
    if (codec->runs == 1) remember(decoder, stored, codec->frame, to); /* or `to` is reused */
    return true;
}

bool decode_arrays(Decoder *decoder, const Codec *codec, const Extent *from, size_t count,
                   char *to) {
    size_t bytes = codec->stack * codec->frame;
    if (codec->runs > 1 && decoder->stack_bytes < bytes) {
        if (!(decoder->stack = pile_add(&decoder->scratch, bytes))) return false;
        decoder->stack_bytes = bytes;
    }
    for (const Extent *end = from + count; bytes && from < end; to += bytes) {
        char *frames = codec->runs > 1 ? decoder->stack : to;
        for (size_t f = 0; f < codec->stack; f++)
            if (!decode_frame(decoder, codec, *from++, frames + f * codec->frame))
                return errno = EBADMSG, false;
        if (codec->runs > 1) join_frames(codec, frames, to);
    }
    return true;
}

bool copy_encoded(Decoder *decoder, const Extent *from, size_t count, Extent *to, Pile *pile,
                  uint64_t longest) {
    for (const Extent *stored = from; stored < from + count; stored++) {
        const char *known =
            stored->length > longest ? (const char *)stored->place : recall(decoder, *stored, 0);
        if (stored->length && !known) {
            char *copy = pile_add_value(pile, stored->length);
            if (!copy) return false;
            known = memcpy(copy, (const char *)stored->place, stored->length);
            remember(decoder, *stored, 0, known);
        }
        *to++ = (Extent){(uint64_t)known, stored->length};
    }
    return true;
}

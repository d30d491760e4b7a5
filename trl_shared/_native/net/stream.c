#include "net/stream.h"

#include <errno.h>

#include "system/os.h"

enum { MORE = 1, LONG = 2 }; /* the flags of a part */

struct iovec part_prefix(unsigned char *room, uint64_t size, bool has_more) {
    size_t digits = size > UINT8_MAX ? sizeof size : 1;
    room[0] = (unsigned char)((has_more ? MORE : 0) | (digits > 1 ? LONG : 0));
    for (size_t d = 0; d < digits; d++)
        room[digits - d] = (unsigned char)(size >> 8 * d);
    return (struct iovec){room, 1 + digits};
}

static bool transfer(Stream *stream, struct iovec *runs, size_t count,
                     int64_t (*move)(int, struct iovec *, size_t)) {
    size_t moved = 0;
    for (bool is_first = true;; is_first = false) {
        for (; count && moved >= runs->iov_len; runs++, count--)
            moved -= runs->iov_len;
        if (!count) return true;
        *runs = (struct iovec){(char *)runs->iov_base + moved, runs->iov_len - moved};
        if (!is_first && !stream->may_go_on(stream)) return false;

        int64_t result = move(stream->fd, runs, count);
        if (!result || (result < 0 && errno != EAGAIN && errno != EINTR)) return false;
        moved = result < 0 ? 0 : (size_t)result;
    }
}

bool stream_send(Stream *stream, struct iovec *runs, size_t count) {
    return transfer(stream, runs, count, os_send);
}

bool stream_receive(Stream *stream, struct iovec *runs, size_t count) {
    return transfer(stream, runs, count, os_receive);
}

bool next_part_has_more(Stream *stream) {
    unsigned char flags;
    return transfer(stream, &(struct iovec){&flags, 1}, 1, os_peek) && flags & MORE;
}

bool receive_part_prefix(Stream *stream, uint64_t *size, bool *has_more) {
    unsigned char bytes[MAX_PART_PREFIX];
    if (!stream_receive(stream, &(struct iovec){bytes, 2}, 1) || bytes[0] & ~(MORE | LONG))
        return false;
    size_t digits = bytes[0] & LONG ? sizeof *size : 1;
    if (!stream_receive(stream, &(struct iovec){bytes + 2, digits - 1}, 1)) return false;
    *size = 0;
    for (size_t d = 1; d <= digits; d++)
        *size = *size << 8 | bytes[d];
    *has_more = bytes[0] & MORE;
    return true;
}

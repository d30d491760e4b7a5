/* A client's messages in ZeroMQ's protocol (RFC 23), on a socket of its own. So rows go between
 * the caller's memory and the kernel with no copy, and through no other thread. */
#ifndef TRL_STREAM_H
#define TRL_STREAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* The socket blocks, but only for moments at a time. */
typedef struct Stream Stream;
struct Stream {
    int fd;
    bool (*may_go_on)(Stream *stream); /* asked whenever a system call was cut short */
};

#define MAX_PART_PREFIX 9

/* Writes what comes before a part of `size` bytes, and returns it. */
struct iovec part_prefix(unsigned char *room, uint64_t size, bool has_more);

/* These return false if the stream has ended or failed, or may not go on. They use up `runs`. */
bool stream_send(Stream *stream, struct iovec *runs, size_t count);
bool stream_receive(Stream *stream, struct iovec *runs, size_t count);
/* Waits for the next part, and reads none of it. */
bool next_part_has_more(Stream *stream);
bool receive_part_prefix(Stream *stream, uint64_t *size, bool *has_more);

#endif

/* Answers the two requests that a server gets most, with no Python. net/frames.py has their
 * headers. Whatever is unusual about one, it is declined with nothing changed, and Python's
 * service then carries it out or refuses it. */
#ifndef TRL_ANSWER_H
#define TRL_ANSWER_H

#include "protocol/ring.h"

#define FRAME_VERSION 2
#define MAX_PAYLOAD (1 << 30)
#define KEY_BYTES 16
#define MAX_REPLY_HEADER 128

typedef enum { NAMED_REQUEST, APPEND_REQUEST, UNIFORM_REQUEST } RequestKind;

/* A ring with no limit, or a queue. */
typedef struct {
    char key[KEY_BYTES];
    Ring *ring;
    uint64_t columns;   /* of its schema */
    uint64_t most_rows; /* in one append; 0 if appends are left to Python */
    uint32_t uses;      /* how often a queue gives out each row; or 0 */
} Served;

typedef struct {
    const char *data;
    size_t size;
} Span;

typedef struct Response Response;
struct Response {
    /* Returns memory for the payload, aligned to 8 bytes; or NULL. It is called at most once. */
    char *(*new_payload)(Response *response, size_t size);
    char header[MAX_REPLY_HEADER];
    size_t header_size;
};

/* `payload` is aligned to 8 bytes. Returns false if it declines. */
bool answer(const Served *rings, size_t count, Span header, Span payload, Response *response);

#endif

/* A server's loop on ZeroMQ. The extension links no libzmq: it is given pyzmq's functions. */
#ifndef TRL_LISTEN_H
#define TRL_LISTEN_H

#include "net/answer.h"

#define PEER_BYTES 5 /* of the ids that a ROUTER socket gives to its connections, in sequence */
#define REMEMBERED_PEERS 65536

typedef struct {
    alignas(void *) unsigned char opaque[64];
} Part;

typedef struct {
    int (*msg_init)(Part *part);
    int (*msg_init_size)(Part *part, size_t size);
    int (*msg_init_data)(Part *part, void *data, size_t size, void (*release)(void *, void *),
                         void *hint);
    int (*msg_close)(Part *part);
    int (*msg_move)(Part *to, Part *from);
    void *(*msg_data)(Part *part);
    size_t (*msg_size)(const Part *part);
    int (*msg_more)(const Part *part);
    int (*msg_recv)(Part *part, void *socket, int flags);
    int (*msg_send)(Part *part, void *socket, int flags);
    int (*send)(void *socket, const void *data, size_t size, int flags);
    int (*getsockopt)(void *socket, int option, void *value, size_t *size);
} ZeroMQ;

extern ZeroMQ zeromq;

typedef struct {
    Part peer, start, payload;
} Message;

typedef struct {
    void *socket;
    Span inner;                /* the id of the server's own connection to itself */
    char (*peers)[PEER_BYTES]; /* remembers who has sent a request */
    const Served *rings;
    size_t count;
} Listener;

typedef enum { DECLINED, FROM_INSIDE, BROKEN /* see errno */ } Interruption;

/* Answers requests until one is left to the caller, in `message`. Of one from inside, it has
 * received only the id. */
Interruption keep_answering(const Listener *listener, Message *message);

/* The header in a message's first part, which starts with its length. */
Span header_in(Part *start);

#endif

#include "net/listen.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define SEND_MORE 2
#define EVENTS_OPTION 15
#define SPARES 4
#define MAX_SPARE_BYTES (64 << 20)

ZeroMQ zeromq;

/* Replies' memory is used again, as fresh pages would take longer than the draw. */
typedef struct {
    size_t size;
    char data[];
} Buffer;

static _Atomic(Buffer *) spares[SPARES];

/* ZeroMQ's own thread calls this, once the payload is sent. */
static void keep_spare(void *data, void *buffer) {
    (void)data;
    for (size_t s = 0; s < SPARES && ((Buffer *)buffer)->size <= MAX_SPARE_BYTES; s++)
        if (atomic_compare_exchange_strong(&spares[s], &(Buffer *){NULL}, buffer)) return;
    free(buffer);
}

static Buffer *new_buffer(size_t size) {
    for (size_t s = 0; s < SPARES; s++) {
        Buffer *spare = atomic_exchange(&spares[s], NULL);
        if (spare && spare->size >= size) return spare;
        free(spare);
    }
    Buffer *buffer = malloc(sizeof *buffer + size);
    if (buffer) buffer->size = size;
    return buffer;
}

typedef struct {
    Response response;
    Part payload;
} Outgoing;

static char *new_payload(Response *response, size_t size) {
    Part *payload = &((Outgoing *)response)->payload;
    Buffer *buffer = new_buffer(size);
    if (buffer && zeromq.msg_init_data(payload, buffer->data, size, keep_spare, buffer) == 0)
        return buffer->data;
    free(buffer);
    zeromq.msg_init(payload);
    return NULL;
}

static Span span_of(Part *part) { return (Span){zeromq.msg_data(part), zeromq.msg_size(part)}; }

Span header_in(Part *start) {
    Span all = span_of(start);
    uint32_t size;
    if (all.size < sizeof size) return (Span){all.data, 0};
    memcpy(&size, all.data, sizeof size);
    all = (Span){all.data + sizeof size, all.size - sizeof size};
    return size < all.size ? (Span){all.data, size} : all;
}

static bool receive(void *socket, Part *part) {
    while (zeromq.msg_recv(part, socket, 0) < 0)
        if (errno != EINTR) return false;
    return true;
}

/* ZeroMQ leaves a short part wherever it lay among the bytes that it read. */
static bool align(Part *part) {
    Span given = span_of(part);
    Part copy;
    if ((uintptr_t)given.data % sizeof(uint64_t) == 0) return true;
    if (zeromq.msg_init_size(&copy, given.size) < 0) return false;
    memcpy(zeromq.msg_data(&copy), given.data, given.size);
    return zeromq.msg_move(part, &copy) == 0;
}

/* Of more than one payload, the last counts. */
static bool receive_frame(void *socket, Message *message) {
    zeromq.msg_close(&message->payload);
    zeromq.msg_init(&message->payload);
    if (!receive(socket, &message->start)) return false;
    for (Part *last = &message->start; zeromq.msg_more(last); last = &message->payload)
        if (!receive(socket, &message->payload)) return false;
    return align(&message->payload);
}

static void remember(const Listener *listener, Span peer) {
    const unsigned char *id = (const unsigned char *)peer.data;
    if (peer.size == PEER_BYTES) memcpy(listener->peers[id[3] << 8 | id[4]], id, PEER_BYTES);
}

static void send_part(void *socket, Span part, int flags) {
    while (zeromq.send(socket, part.data, part.size, flags) < 0 && errno == EINTR) {
    }
}

/* ZeroMQ drops the reply if that peer has gone, or does not read. */
static void send_reply(void *socket, Span peer, Outgoing *reply) {
    char start[sizeof(uint32_t) + MAX_REPLY_HEADER];
    uint32_t size = (uint32_t)reply->response.header_size;
    memcpy(start, &size, sizeof size);
    memcpy(start + sizeof size, reply->response.header, size);
    bool has_payload = zeromq.msg_size(&reply->payload) > 0;

    /* Only this makes it notice which earlier replies have left, and so that there is room. */
    zeromq.getsockopt(socket, EVENTS_OPTION, &(int){0}, &(size_t){sizeof(int)});
    send_part(socket, peer, SEND_MORE);
    send_part(socket, (Span){start, sizeof size + size}, has_payload ? SEND_MORE : 0);
    while (has_payload && zeromq.msg_send(&reply->payload, socket, 0) < 0 && errno == EINTR) {
    }
}

Interruption keep_answering(const Listener *listener, Message *message) {
    for (;;) {
        if (!receive(listener->socket, &message->peer)) return BROKEN;
        Span peer = span_of(&message->peer), inner = listener->inner;
        if (peer.size == inner.size && !memcmp(peer.data, inner.data, inner.size))
            return FROM_INSIDE;
        if (!receive_frame(listener->socket, message)) return BROKEN;
        remember(listener, peer);

        Outgoing reply = {.response.new_payload = new_payload};
        zeromq.msg_init(&reply.payload);
        bool is_answered = answer(listener->rings, listener->count, header_in(&message->start),
                                  span_of(&message->payload), &reply.response);
        if (is_answered) send_reply(listener->socket, peer, &reply);
        zeromq.msg_close(&reply.payload);
        if (!is_answered) return DECLINED;
    }
}

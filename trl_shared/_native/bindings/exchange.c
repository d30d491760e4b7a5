/* A client's round trip, which gives up the GIL once. core.pyi has the details. */
#include "bindings/task.h" /* first, as it includes Python.h */

#include "net/answer.h"
#include "net/stream.h"

#define PREFIX_RUNS 3

typedef enum { UNSENT, UNANSWERED, LATE, ANSWERED } Progress;

typedef struct {
    Stream stream;
    PyThreadState *thread; /* while the GIL is released */
    double end;
    bool has_stopped; /* its time is up, or a signal handler has raised */
} Call;

/* The pieces of a payload, each followed by its padding. */
typedef struct {
    struct iovec *runs;
    size_t count, bytes;
    char padding[CACHE_LINE];
} Pieces;

static void lock(Call *call) { PyEval_RestoreThread(call->thread); }
static void unlock(Call *call) { call->thread = PyEval_SaveThread(); }

/* G8: signal handlers run, and the timeout holds. */
static bool may_go_on(Stream *stream) {
    Call *call = (Call *)stream;
    lock(call);
    call->has_stopped = PyErr_CheckSignals() < 0 || os_seconds() > call->end;
    unlock(call);
    return !call->has_stopped;
}

static void add_run(Pieces *pieces, const void *data, size_t size) {
    if (size) pieces->runs[pieces->count++] = (struct iovec){(void *)data, size};
    pieces->bytes += size;
}

static size_t runs_for(PyObject *payload) {
    PyObject *sizes = PyTuple_Check(payload) ? PyTuple_GetItem(payload, 1) : NULL;
    return sizes && PyList_Check(sizes) ? 2 * (size_t)PyList_Size(sizes) : 1;
}

/* Adds `runs_for(object)` runs at most. Returns false with a Python error set. */
static bool parse_pieces(PyObject *object, Pieces *pieces) {
    PyObject *address_list = NULL, *size_list = NULL;
    const char *data = NULL;
    Py_ssize_t size = 0;
    if (!pieces->runs) return PyErr_NoMemory();
    if (object != Py_None &&
        !(PyTuple_Check(object) ? PyArg_ParseTuple(object, "O!O!", &PyList_Type, &address_list,
                                                   &PyList_Type, &size_list)
                                : PyArg_Parse(object, "y#", &data, &size)))
        return false;
    size_t count = size_list ? (size_t)PyList_Size(size_list) : 0;
    add_run(pieces, data, (size_t)size);
    for (size_t p = 0; p < count; p++) {
        uint64_t address, bytes;
        if (!word_at(address_list, p, &address) || !word_at(size_list, p, &bytes)) return false;
        add_run(pieces, (void *)address, bytes);
        add_run(pieces, pieces->padding, aligned(bytes) - bytes);
    }
    return true;
}

static bool send_frame(Stream *stream, Span start, Pieces *payload) {
    unsigned char prefixes[2][MAX_PART_PREFIX];
    payload->runs[0] = part_prefix(prefixes[0], start.size, payload->bytes);
    payload->runs[1] = (struct iovec){(void *)start.data, start.size};
    payload->runs[2] = part_prefix(prefixes[1], payload->bytes, false);
    return stream_send(stream, payload->runs, payload->count - !payload->bytes);
}

/* Receives a part into a new array, which `new_bytes` makes. */
static bool receive_array(Call *call, PyObject *new_bytes, uint64_t size, PyObject **array) {
    lock(call);
    const char *data;
    Py_ssize_t length;
    *array = PyObject_CallFunction(new_bytes, "k", size);
    bool is_made = *array && PyArg_Parse(*array, "y#", &data, &length);
    unlock(call);
    return is_made &&
           stream_receive(&call->stream, &(struct iovec){(void *)data, (size_t)length}, 1);
}

typedef struct {
    char start[2 * MAX_REPLY_HEADER]; /* the usual first part */
    uint64_t start_size;
    PyObject *long_start, *payload;
    bool is_in_place; /* the payload went to the pieces */
} Received;

static bool receive_frame(Call *call, Pieces *into, PyObject *new_bytes, Received *frame) {
    uint64_t size;
    bool has_more;
    if (!receive_part_prefix(&call->stream, &size, &has_more) || size > MAX_PAYLOAD) return false;
    frame->start_size = size;
    if (!(size > sizeof frame->start
              ? receive_array(call, new_bytes, size, &frame->long_start)
              : stream_receive(&call->stream, &(struct iovec){frame->start, size}, 1)))
        return false;
    if (!has_more) return true;
    if (!receive_part_prefix(&call->stream, &size, &has_more) || has_more || size > MAX_PAYLOAD)
        return false;
    frame->is_in_place = size == into->bytes;
    return frame->is_in_place ? stream_receive(&call->stream, into->runs, into->count)
                              : receive_array(call, new_bytes, size, &frame->payload);
}

static Progress round_trip(Call *call, Span start, Pieces *payload, Pieces *into,
                           PyObject *new_bytes, Received *reply) {
    /* A server that has spoken first is closing. One that hangs up may have said so before. */
    bool is_sent = !os_is_readable(call->stream.fd) && send_frame(&call->stream, start, payload);
    bool may_reply = is_sent || (!call->has_stopped && os_is_readable(call->stream.fd));
    if (may_reply && receive_frame(call, into, new_bytes, reply)) return ANSWERED;
    return call->has_stopped ? LATE : is_sent ? UNANSWERED : UNSENT;
}

PyObject *exchange(PyObject *Py_UNUSED(module), PyObject *args) {
    Call call = {.stream.may_go_on = may_go_on};
    PyObject *sent, *wanted, *new_bytes, *result = NULL;
    const char *start;
    Py_ssize_t start_size;
    if (!PyArg_ParseTuple(args, "iy#OOOd", &call.stream.fd, &start, &start_size, &sent, &wanted,
                          &new_bytes, &call.end))
        return NULL;

    size_t run = sizeof(struct iovec);
    Pieces payload = {.runs = PyMem_Malloc((PREFIX_RUNS + runs_for(sent)) * run), PREFIX_RUNS};
    Pieces into = {.runs = PyMem_Malloc(runs_for(wanted) * run)};
    Received reply = {0};
    if (parse_pieces(sent, &payload) && parse_pieces(wanted, &into)) {
        unlock(&call);
        Progress progress = round_trip(&call, (Span){start, (size_t)start_size}, &payload, &into,
                                       new_bytes, &reply);
        lock(&call);
        if (!PyErr_Occurred())
            result = Py_BuildValue(
                "iNO", progress,
                reply.long_start
                    ? PyObject_Bytes(reply.long_start)
                    : PyBytes_FromStringAndSize(reply.start, (Py_ssize_t)reply.start_size),
                reply.is_in_place ? wanted
                : reply.payload   ? reply.payload
                                  : Py_None);
    }
    Py_XDECREF(reply.long_start);
    Py_XDECREF(reply.payload);
    PyMem_Free(payload.runs);
    PyMem_Free(into.runs);
    return result;
}

/* A request with no payload, whose reply is of known sizes. A refusal is left unread. */
typedef struct {
    Stream stream;
    Task *task;
    Span start;
    struct iovec reply;
    Pieces into;
    struct iovec runs[];
} Errand;

static bool is_wanted(Stream *stream) {
    return !atomic_load(&((Errand *)stream)->task->is_dropped);
}

static bool receive_exactly(Stream *stream, struct iovec *runs, size_t count, size_t bytes,
                            bool is_last) {
    uint64_t size;
    bool has_more;
    return receive_part_prefix(stream, &size, &has_more) && size == bytes && has_more != is_last &&
           stream_receive(stream, runs, count);
}

static Outcome run_errand(Task *task) {
    Errand *errand = task->memory;
    Stream *stream = &errand->stream;
    Pieces *into = &errand->into, nothing = {.runs = (struct iovec[PREFIX_RUNS]){{0}}, PREFIX_RUNS};
    errand->task = task;
    if (!send_frame(stream, errand->start, &nothing) || !next_part_has_more(stream)) return NOTHING;
    bool is_answered = receive_exactly(stream, &errand->reply, 1, errand->reply.iov_len, false) &&
                       receive_exactly(stream, into->runs, into->count, into->bytes, true);
    return is_answered ? DONE : FAILED;
}

PyObject *begin_exchange(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    const char *start;
    char *reply;
    Py_ssize_t start_size, reply_size;
    PyObject *wanted, *owner;
    if (!PyArg_ParseTuple(args, "iy#y#O!O", &fd, &start, &start_size, &reply, &reply_size,
                          &PyTuple_Type, &wanted, &owner))
        return NULL;
    Errand *errand = PyMem_Calloc(1, sizeof *errand + runs_for(wanted) * sizeof *errand->runs);
    if (!errand) return PyErr_NoMemory();
    errand->stream = (Stream){fd, is_wanted};
    errand->start = (Span){start, (size_t)start_size};
    errand->reply = (struct iovec){reply, (size_t)reply_size};
    errand->into.runs = errand->runs;
    if (parse_pieces(wanted, &errand->into))
        return start_task(&(Task){.work = run_errand, .memory = errand}, Py_NewRef(args));
    PyMem_Free(errand);
    return NULL;
}

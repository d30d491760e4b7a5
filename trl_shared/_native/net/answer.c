/* G9: every size is worked out from the ring's own table and checked against the payload, so a
 * request reaches no memory but that. */
#include "net/answer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "protocol/arena.h"
#include "sampling/index.h"
#include "sampling/queue.h"

/* Of the columns beside a sample's values. Past this, Python's single copy is quicker. */
#define MAX_COPIED_TWICE (1 << 20)

typedef struct {
    char magic[4];
    uint16_t version, kind; /* a reply has its status for a kind, and 0 means done */
} Prefix;

typedef struct {
    Prefix prefix;
    char key[KEY_BYTES];
    double wait;
    union {
        struct {
            uint64_t columns, rows, stream;
            int64_t slot;
            uint64_t has_priorities, writer, sequence;
        } append;
        struct {
            uint64_t columns, count, seed;
        } uniform;
    };
} Header;

static const Prefix DONE_PREFIX = {{'T', 'R', 'L', 'S'}, FRAME_VERSION, 0};

/* Returns the next piece of a payload, as ring/packed.py lays them out. */
static char *next_piece(char **rest, size_t size) {
    char *piece = *rest;
    *rest += aligned(size);
    return piece;
}

static void write_header(Response *response, Ring *ring, const char *format, uint64_t result) {
    State state;
    uint64_t word = read_state(ring->control, &state);
    uint64_t words[] = {number_of(word), state.floor,     state.cursor,   state.written,
                        state.restarts,  state.shut_down, state.inserted, state.taken};
    size_t size = sizeof DONE_PREFIX + sizeof words;
    memcpy(response->header, &DONE_PREFIX, sizeof DONE_PREFIX);
    memcpy(response->header + sizeof DONE_PREFIX, words, sizeof words);
    size += (size_t)snprintf(response->header + size, MAX_REPLY_HEADER - size, format, result);
    response->header_size = size;
}

static bool is_enrolled(const Control *control, uint64_t writer, uint64_t sequence) {
    return writer <= atomic_load(&control->more_counters[REMOTE_WRITERS - COUNTERS]) && sequence &&
           !(sequence >> SEQUENCE_BITS);
}

/* Extents arrive as offsets in `tail`. They are copied, as Python may get the payload next. */
static bool find_values(const Served *served, char **sources, Span tail, Values *values) {
    const Table *table = atomic_load(&served->ring->table);
    size_t shared = 0, unshared = 0;
    if (!(values->sources = pile_add(&values->pile, served->columns * sizeof(ValueSource))))
        return false;
    for (size_t c = 0; c < served->columns; c++) {
        const Codec *codec = &table->columns[place_of(table, c)].codec;
        size_t count = values->rows * codec->extents;
        if (!count) continue;
        Extent *extents = pile_add(&values->pile, count * sizeof *extents);
        if (!extents) return false;
        memcpy(extents, sources[place_of(table, c)], count * sizeof *extents);
        if (!rebase_extents(extents, count, 0, (uintptr_t)tail.data, tail.size,
                            codec->flags & SHARED ? &shared : &unshared))
            return false;
        values->sources[values->source_count++] =
            (ValueSource){.column = c, .codec = *codec, .rows = (const char *)extents};
    }
    return unshared <= tail.size && encode_values(values, true);
}

static bool append(const Served *served, const Header *header, Span payload, char **sources,
                   Values *values, Response *response) {
    const Table *table = atomic_load(&served->ring->table);
    uint64_t rows = header->append.rows, writer = header->append.writer;
    if (!rows || rows > served->most_rows || !header->append.stream || header->append.slot < -1 ||
        (writer && !is_enrolled(served->ring->control, writer, header->append.sequence)))
        return false;

    size_t cells = header->append.has_priorities ? rows * table->lanes : 0;
    size_t size = aligned(cells * sizeof(float));
    for (size_t c = 0; c < served->columns; c++)
        size += aligned(rows * table->columns[place_of(table, c)].width);
    bool has_arena = atomic_load(&served->ring->arena);
    if (!size || (has_arena ? size > payload.size : size != payload.size)) return false;

    char *rest = (char *)payload.data;
    for (size_t c = 0; c < served->columns; c++)
        sources[place_of(table, c)] =
            next_piece(&rest, rows * table->columns[place_of(table, c)].width);
    Request request = {.kind = APPEND,
                       .rows = rows,
                       .stream = header->append.stream,
                       .slot = header->append.slot,
                       .values = has_arena ? values : NULL,
                       .priorities = cells ? (const float *)rest : NULL,
                       .bound = NO_BOUND};
    set_receipt(&request, writer, header->append.sequence);
    complete_sources(table, &request, sources);
    if (table->count - 1 + request.late != served->columns ||
        journal_bytes(table, &request) > table->max_journal ||
        first_bad_priority(request.priorities, cells) >= 0)
        return false;
    Span tail = {payload.data + size, payload.size - size};
    values->rows = rows;
    if (has_arena && !find_values(served, sources, tail, values)) return false;

    /* G1: rows that are committed are in, even if another process has to finish copying them. */
    Reply reply;
    if (ring_write(served->ring, &request, &reply) != DONE && !reply.is_committed) return false;
    write_header(response, served->ring, "[%lu]", reply.value);
    return true;
}

/* The padding is zeroed, so that nothing else of this process's memory is sent. */
static char *blank_piece(char **rest, size_t size) {
    memset(*rest + size, 0, aligned(size) - size);
    return next_piece(rest, size);
}

/* The columns of a sample, and then its cells and generations. */
static size_t sample_bytes(const Served *served, uint64_t count) {
    const Table *table = atomic_load(&served->ring->table);
    size_t size = 2 * aligned(count * sizeof(int64_t));
    for (size_t c = 0; c < served->columns && size <= MAX_PAYLOAD; c++) {
        size_t width = table->columns[place_of(table, c)].width / table->lanes;
        size += width > MAX_PAYLOAD ? width : aligned(count * width);
    }
    return size;
}

static void lay_out(const Served *served, char *rest, char **targets, Draw *draw) {
    const Table *table = atomic_load(&served->ring->table);
    for (size_t c = 0; c < served->columns; c++) {
        size_t width = table->columns[place_of(table, c)].width / table->lanes;
        targets[place_of(table, c)] = blank_piece(&rest, draw->count * width);
    }
    draw->targets = targets;
    draw->late = served->columns + 1 - table->count;
    draw->cells = (int64_t *)blank_piece(&rest, draw->count * sizeof(int64_t));
    draw->generations = (int64_t *)blank_piece(&rest, draw->count * sizeof(int64_t));
}

static bool read_uniform(Ring *ring, Draw *draw) {
    Index index = {0}; /* with no priorities and no episodes, it holds no memory */
    return ring_sample(ring, &index, &(SamplerParams){.length = 1, .strict = true}, draw) == DONE;
}

static bool read_oldest(Ring *ring, const Oldest *oldest, const Draw *draw) {
    list_oldest(ring, oldest, draw->cells);
    Gather gather = gather_of(draw, 1, draw->count);
    uint64_t done = 0;
    return ring_read(ring, &gather, &done) == DONE && done == draw->count;
}

/* The size of the payload is known only once `rows` have been read, with their values borrowed. */
static bool send_with_values(const Served *served, Span rows, const Draw *draw, Values *values,
                             Response *response) {
    const Table *table = atomic_load(&served->ring->table);
    values->rows = draw->count;
    if (!(values->sources = pile_add(&values->pile, served->columns * sizeof(ValueSource))))
        return false;
    for (size_t c = 0; c < served->columns; c++) {
        ValueSource source = {c, table->columns[place_of(table, c)].codec,
                              .rows = draw->targets[place_of(table, c)]};
        if (source.codec.extents /= table->lanes) values->sources[values->source_count++] = source;
    }
    bool fits = encode_values(values, true) && values->bytes <= MAX_PAYLOAD - rows.size;
    char *payload = fits ? response->new_payload(response, rows.size + values->bytes) : NULL;
    if (!payload) return false;
    memcpy(payload, rows.data, rows.size);
    join_values(values, payload + rows.size);
    for (const ValueSource *s = values->sources; s < values->sources + values->source_count; s++)
        write_extents(values, s, (Extent *)(payload + (s->rows - rows.data)));
    return is_intact(served->ring, &values->pile);
}

static bool sample(const Served *served, const Header *header, char **targets, Values *values,
                   Response *response) {
    Ring *ring = served->ring;
    uint64_t count = header->uniform.count;
    Oldest oldest;
    if (!count || count > MAX_PAYLOAD || (served->uses && !find_oldest(ring, count, &oldest)))
        return false;
    bool has_arena = atomic_load(&ring->arena);
    size_t size = sample_bytes(served, count);
    if (size > (has_arena ? MAX_COPIED_TWICE : MAX_PAYLOAD)) return false;
    char *rows = has_arena ? pile_add(&values->pile, size) : response->new_payload(response, size);
    if (!rows) return false;

    values->pile.borrows = true;
    values->pile.most = MAX_PAYLOAD;
    Draw draw = {.count = count,
                 .seed = header->uniform.seed,
                 .min_weight = INFINITY,
                 .threads = 1,
                 .encoded = true,
                 .pile = &values->pile};
    lay_out(served, rows, targets, &draw);
    if (!(served->uses ? read_oldest(ring, &oldest, &draw) : read_uniform(ring, &draw)) ||
        is_outgrown(ring->control, draw.late) ||
        (has_arena && !send_with_values(served, (Span){rows, size}, &draw, values, response)) ||
        (served->uses && !claim_oldest(ring, &oldest, served->uses)))
        return false;
    count_sample(ring->control, count, 1);
    write_header(response, ring, "%lu", count);
    return true;
}

static bool parse(Span bytes, Header *header) {
    if (bytes.size > sizeof *header || bytes.size < offsetof(Header, append)) return false;
    memcpy(header, bytes.data, bytes.size);
    size_t body = bytes.size - offsetof(Header, append);
    return !memcmp(header, &DONE_PREFIX, offsetof(Prefix, kind)) &&
           ((header->prefix.kind == APPEND_REQUEST && body == sizeof header->append) ||
            (header->prefix.kind == UNIFORM_REQUEST && body == sizeof header->uniform));
}

bool answer(const Served *rings, size_t count, Span bytes, Span payload, Response *response) {
    Header header;
    if (!parse(bytes, &header)) return false;
    const Served *served = rings;
    while (served < rings + count && memcmp(served->key, header.key, KEY_BYTES))
        served++;
    if (served == rings + count || header.append.columns != served->columns) return false;

    /* There is room for the late columns that another thread may map meanwhile. */
    char *addresses[served->columns + 1 + MAX_LATE];
    memset(addresses, 0, sizeof addresses);
    Values values = {0};
    bool is_answered = header.prefix.kind == UNIFORM_REQUEST
                           ? sample(served, &header, addresses, &values, response)
                           : append(served, &header, payload, addresses, &values, response);
    pile_free(&values.pile);
    return is_answered;
}

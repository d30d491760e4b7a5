"""The extension answers a request just as Python's service does, or leaves it alone."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ring.draws import make_ring, stored_priorities, stored_rows, write
from trl_shared._native import core
from trl_shared.net import frames, payloads
from trl_shared.net.server.router import Router
from trl_shared.ring import packed
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.limits import Limit
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import FRAMES, TEXT, Column, Schema, Settings

ODD = st.sampled_from([0, 1, 2, 3, 4, 9, 17, 2**30 + 1, 2**40, 2**61, 2**63, 2**64 - 1])


@contextlib.contextmanager
def served(lanes=(), readonly=False, limit=None):
    ring, router = make_ring(8, lanes, limit=limit), Router()
    write(ring, np.ones((8, *lanes)), given=1)  # so that its journal has room for any batch
    ring.new_writer()
    own = LocalRing(ring.segment, readonly)
    own.refresh()
    with router.serving(own, {}):
        yield ring, router


def frame_of(ring, name, arguments, size=0, fill=0):
    header = frames.request_header(name, frames.key_of(ring.id), 0, arguments)
    return header, np.full(size, fill, np.uint8)


def natively(router, frame):
    return core.answer_one(router.natives(), *frame, packed.reused)


def in_python(router, frame):
    replies = []
    router.answer_later(frame, replies.append)
    return replies[0]


def outcome(ring, reply):
    status, state, result = frames.parse_reply(reply[0])
    samples = ring.count(core.SAMPLE_CALLS), ring.count(core.SAMPLED_ROWS)
    rows = (stored_rows(ring), stored_priorities(ring)) if not ring.schema.lanes else None
    return status, state, result, packed.given(reply[1]).tobytes(), samples, rows


@st.composite
def requests(draw):
    if draw(st.booleans()):
        name, arguments, size = "uniform", [3, draw(st.integers(1, 70)), draw(ODD)], 0
    else:
        has_priorities, receipt = draw(st.booleans()), draw(st.sampled_from([0, 1, 1]))
        rows, sequence = draw(st.integers(1, 4)), draw(st.integers(1, 9))
        name, arguments = "append_one", [3, rows, 5, -1, has_priorities, receipt, sequence]
        size = 64 * (3 + has_priorities + draw(st.sampled_from([0, 0, 0, 0, -1, 1])))
    if not draw(st.integers(0, 2)):
        arguments[place := draw(st.integers(0, len(arguments) - 1))] = draw(ODD)
        arguments[place] %= 2**63 if place == 3 else 2**64
    return name, arguments, size, draw(st.sampled_from([0, 1, 1, 255]))


@pytest.mark.parametrize("lanes", [(), (2,)])
def test_both_give_the_same_replies_and_rows(lanes):
    answered = set()
    with served(lanes) as (first, native), served(lanes) as (second, python):

        @settings(max_examples=400)
        @given(requests())
        def compare(request):
            before = first.state()
            if reply := natively(native, frame_of(first, *request)):
                answered.add(request[0])
                expected = outcome(second, in_python(python, frame_of(second, *request)))
                assert outcome(first, reply) == expected
            else:
                assert first.state() == before

        compare()
    assert answered == {"append_one", "uniform"}


@contextlib.contextmanager
def served_with_values(**options):
    """Also gives a request that appends frames and text."""
    options = Settings.checked(8, dedup=[(["frames"], 0)], **options)
    columns = Column("uint8", 1, (2, 40), FRAMES, stack_dim=0), Column(TEXT, 0, (), TEXT)
    ring, router, blobs = LocalRing.open(options), Router(), Blobs()
    schema = ring.define(Schema.fitted(options, (), columns, None))
    stacks = np.array([1, 2, 2, 3], np.uint8).repeat(40)
    texts = blobs.put([b"sa", b"sbc"])
    sources = [stacks.ctypes.data, texts.ctypes.data]
    ring.append(sources, 2, blobs=blobs)
    arguments = [2, 2, 5, -1, False, 0, 0]
    sizes = payloads.of_append(schema, payloads.Batch(*arguments[:-1]))
    payload, _ = payloads.with_values(schema, [*sources, 0, 0], sizes, 2)
    with router.serving(ring, {}):
        yield ring, router, (frame_of(ring, "append_one", arguments)[0], payload)


def stored_values(ring):
    slots, blobs = np.arange(ring.size()), Blobs()
    stacks, texts = np.empty((slots.size, 80), np.uint8), np.empty((slots.size, 2), np.int64)
    ring.read(slots.ctypes.data, slots.size, [stacks.ctypes.data, texts.ctypes.data], blobs=blobs)
    return stacks.tolist(), blobs.values_of(texts)


def test_both_store_the_same_frames_and_text_whatever_the_extents_say():
    answered = set()
    words = st.sampled_from([0, 1, 39, 40, 41, 125, 128, 129, 2**31, 2**63, 2**64 - 1])
    with served_with_values() as (first, native, ours), served_with_values() as other:
        second, python, theirs = other

        @settings(max_examples=500)
        @given(
            st.dictionaries(st.integers(0, ours[1].size // 8 - 1), words, max_size=2),
            st.sampled_from([None, None, -8, -64, -128, -192]),
        )
        def compare(changes, end):
            payload, before = ours[1].copy(), first.state()
            for place, word in changes.items():
                payload.view(np.uint64)[place] = word
            sent = (payload := payload[:end].copy()).tobytes()
            if reply := natively(native, (ours[0], payload)):
                expected = in_python(python, (theirs[0], payload))
                assert frames.parse_reply(reply[0]) == frames.parse_reply(expected[0])
                assert stored_values(first) == stored_values(second)
            else:
                assert first.state() == before
            assert payload.tobytes() == sent
            answered.add((bool(reply), bool(changes)))

        compare()
    assert len(answered) == 4


def test_append_of_values_with_a_budget_is_left_to_python():
    with served_with_values(heap_size=1 << 20) as (_, router, frame):
        assert natively(router, frame) is None
    with served_with_values() as (ring, router, frame):
        assert natively(router, frame)
        assert stored_values(ring)[1] == [b"sa", b"sbc"] * 2


def values_in(ring, reply):
    count, blobs = frames.parse_reply(reply[0])[2], Blobs()
    parts = [np.empty((count, words), np.int64) for words in (10, 2, 1, 1)]
    sizes = [count * width for width in (*ring.schema.encoded.widths, 8, 8)]
    payloads.unpack(reply[1], ring.schema, [part.ctypes.data for part in parts], sizes, blobs)
    stacks, texts, *labels = parts
    return stacks.tolist(), blobs.values_of(texts), np.concatenate(labels).tolist()


@pytest.mark.parametrize("options", [{}, {"heap_size": 1 << 20}, {"compress": [["frames"]]}])
def test_both_sample_the_same_frames_and_text(options):
    with served_with_values(**options) as (ring, router, _):
        for count, seed in itertools.product([1, 2, 50], range(4)):
            frame = frame_of(ring, "uniform", [2, count, seed])
            ours, theirs = natively(router, frame), in_python(router, frame)
            assert values_in(ring, ours) == values_in(ring, theirs)


def test_sample_sends_each_frame_once():
    with served_with_values() as (ring, router, _):
        payload = natively(router, frame_of(ring, "uniform", [2, 50, 0]))[1].tobytes()
    assert [payload.count(bytes([value]) * 40) for value in (1, 2, 3)] == [1, 1, 1]


def interrupted(router, frame, meanwhile):
    """The extension asks for the reply's memory between its read and its checks."""

    def new_bytes(size):
        meanwhile()
        return packed.reused(size)

    return core.answer_one(router.natives(), *frame, new_bytes)


def test_values_overwritten_before_they_are_copied_are_not_sent():
    ring, router, blobs = LocalRing.open(Settings(2)), Router(), Blobs()
    ring.define(Schema.fitted(ring.settings, (), (Column(TEXT, 0, (), TEXT),), None))

    def write_texts():
        for number in range(200):
            texts = blobs.put([bytes([number]) * 1000])
            ring.append([texts.ctypes.data], 1, blobs=blobs)

    write_texts()
    with router.serving(ring, {}):
        frame = frame_of(ring, "uniform", [1, 1, 0])
        assert natively(router, frame)
        assert interrupted(router, frame, write_texts) is None


@pytest.mark.parametrize("uses", [1, 3])
def test_both_take_the_same_rows_from_a_queue(uses):
    limit, answered = Limit(queue_size=8, uses=uses), set()
    with served(limit=limit) as (first, native), served(limit=limit) as (second, python):
        for step, count in enumerate(np.random.default_rng(0).integers(1, 10, 200).tolist()):
            frame, before = frame_of(first, "uniform", [3, count, 0]), first.state()
            if not (reply := natively(native, frame)):
                assert first.state() == before
            answered.add((bool(reply), count <= before.inserted - before.taken))
            expected = in_python(python, frame_of(second, "uniform", [3, count, 0]))
            assert outcome(first, reply or in_python(native, frame)) == outcome(second, expected)
            room = 8 - (state := first.state()).inserted + state.taken
            for ring in (first, second) * (step % 2):
                write(ring, range(8 * step, 8 * step + room))
    assert answered == {(True, True), (False, False)}


def test_rows_that_another_reader_has_taken_meanwhile_are_not_sent():
    with served(limit=Limit(queue_size=8)) as (ring, router):
        frame = frame_of(ring, "uniform", [3, 2, 0])
        assert interrupted(router, frame, lambda: ring.use(np.array([1]), 0)) is None
        assert ring.count(core.SAMPLE_CALLS) == 0


def test_queue_that_is_read_only_or_gives_groups_is_left_to_python():
    with served(readonly=True, limit=Limit(queue_size=8)) as (ring, router):
        assert natively(router, frame_of(ring, "uniform", [3, 1, 0])) is None
    with served(limit=Limit(queue_size=8)) as (ring, router):
        ring.count(core.PRIORITIZED, 1)
        assert natively(router, frame_of(ring, "uniform", [3, 1, 0])) is None


@pytest.mark.parametrize(
    "options", [{"readonly": True}, {"limit": Limit(queue_size=8)}], ids=["read-only", "full queue"]
)
def test_append_that_the_ring_forbids_is_left_to_python(options):
    with served(**options) as (ring, router):
        frame = frame_of(ring, "append_one", [3, 1, 5, -1, False, 0, 0], 192)
        assert natively(router, frame) is None
        assert frames.parse_reply(router.answer(frame)[0])[0] != frames.OK
        assert ring.state().written == 8


def test_reused_memory_is_never_that_of_a_live_array():
    held = []
    for number, size in enumerate(itertools.islice(itertools.cycle([200_000, 230_000]), 40)):
        (data := packed.reused(size))[:] = number
        held = [*held, (number, data[5:].data)][-1 - number % 5 :]
        assert all(set(view[::1000]) == {mark} for mark, view in held)
    del held, data
    addresses = {packed.reused(200_000).ctypes.data for _ in range(20)}
    assert addresses <= {spare.ctypes.data for spare in packed._spares}

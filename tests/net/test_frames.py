"""Whatever a request holds, the service answers it, and does not crash."""

import contextlib
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ring.draws import make_ring, write
from trl_shared.net import frames, payloads
from trl_shared.net.server.router import Router
from trl_shared.net.server.service import Service
from trl_shared.ring.blobs import Blobs
from trl_shared.ring.limits import Limit
from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import LZ4_FRAMES, TEXT, Column, Schema, Settings

RULE, TERMS = [2, 0, 0, True, 1, 1, 0, False], [True, True, 1, 9]
KIND = [True, [1, -1, -1, -1, [2]]]
REQUESTS = [  # with the size of its payload
    (["append", [[3, 2, 5, -1, True, 0]], []], 256),
    (["enrol"], 0),
    (["append", [[3, 2, 5, -1, True, 0]], [], 1, 1], 256),
    (["append_one", 3, 2, 5, -1, True, 1, 2], 256),
    (["uniform", 3, 2, 7], 0),
    (["edit", 3, [0], 1, None], 128),
    (["read", 3, [0, 3], 2, 1], 64),
    (["survey", "me", KIND, RULE, 2], 0),
    (["draw", "me", [KIND, RULE, TERMS, 2, [3, 4, True]], 7], 0),
    (["locate", "me", KIND, RULE, 2, 4], 64),
    (["episodes", "me", KIND, RULE, 3], 0),
    (["update", 2, True], 192),
    (["priorities", 2], 64),
    (["wait", 1, None], 0),
    (["memory"], 0),
    (["reserve", 64], 0),
    (["maximum", 2], 0),
    (["changes", [0, 2]], 0),
]
QUEUE_REQUESTS = [(["use", 1, 0], 64), *REQUESTS[:1], *REQUESTS[-1:]]
ODD = st.sampled_from([None, True, -1, 0, 1, 3, 9, 2**31, 2**63, 2**64 + 1, 0.5, "x", [], [1], {}])


def altered(value, draw):
    if isinstance(value, list) and value and draw(st.integers(0, 5)):
        place = draw(st.integers(0, len(value) - 1))
        return [*value[:place], altered(value[place], draw), *value[place + 1 :]]
    return draw(ODD)


def header_of(name, key, arguments):
    if name == "draw" and len(arguments) == 3:
        arguments = [arguments[0], json.dumps(arguments[1]), arguments[2]]
    return frames.request_header(name, key, 0, arguments)


@pytest.fixture
def undo():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("limit", "requests"), [(None, REQUESTS), (Limit(queue_size=8, uses=999), QUEUE_REQUESTS)]
)
def test_altered_requests_get_an_answer(limit, requests, undo):
    ring, router = make_ring(8, limit=limit), Router()
    write(ring, range(1, 7))
    key = frames.key_of(ring.id)

    def status(name, arguments, size):
        try:
            header = header_of(name, key, arguments if type(arguments) is list else [])
        except struct.error:  # its arguments are binary
            return frames.ERROR
        return frames.parse_reply(router.answer((header, np.zeros(size, np.uint8)))[0])[0]

    undo.enter_context(router.serving(LocalRing(ring.segment), {}))
    assert [status(name, rest, size) for (name, *rest), size in requests] == [0] * len(requests)

    @settings(max_examples=100 * len(requests))
    @given(st.sampled_from(requests), st.sampled_from([0, 0, 0, -64, 1]), st.data())
    def answer(request, extra, data):
        (name, *arguments), size = request
        assert status(name, altered(arguments, data.draw), max(0, size + extra)) in range(3)

    answer()
    start = frames.request_header("", key, 0, [])[:32]
    for header in (b"", start[:9], start + b"[", start + b"[" * 100_000, b"\x80\x04."):
        assert frames.parse_reply(router.answer((header, None))[0])[0] == frames.ERROR


def test_altered_extents_and_values_are_refused_or_stored():
    """A client's compressed value cannot be checked without decompressing it, so reads do that."""
    settings_ = Settings.checked(8, dedup=[(["frames"], 0)])
    columns = Column("uint8", 1, (2, 40), LZ4_FRAMES, stack_dim=0), Column(TEXT, 0, (), TEXT)
    ring = LocalRing.open(settings_)
    schema = ring.define(Schema.fitted(settings_, (), columns, None))
    service, blobs = Service(ring, {}), Blobs()
    frames_, texts = np.arange(160, dtype=np.uint8) // 30, blobs.put([b"sa", b"sbc"])
    sources, batch = (
        [frames_.ctypes.data, texts.ctypes.data, 0, 0],
        payloads.Batch(2, 2, 1, -1, False),
    )
    whole, size = payloads.with_values(schema, sources, payloads.of_append(schema, batch), 2)
    batch = batch._replace(blob_bytes=size)
    words = st.sampled_from([0, 1, 39, 41, size, 2**31, 2**63, 2**64 - 1]) | st.integers(0, 255)

    def written_and_read(payload):
        (ticket,), _ = service.run("append", [[batch], []], payload)
        slots, found = np.arange(ticket, ticket + 2) % 8, np.empty_like(frames_)
        ring.read(slots.ctypes.data, 2, [found.ctypes.data, 0])
        return found.tolist()

    @settings(max_examples=500)
    @given(st.dictionaries(st.integers(0, whole.size // 8 - 1), words, max_size=3))
    def attempt(changes):
        payload = whole.copy()
        for place, word in changes.items():
            payload.view(np.uint64)[place] = word
        with contextlib.suppress(ValueError, OSError):
            written_and_read(payload)
        assert written_and_read(whole) == frames_.tolist()

    attempt()
    service.pending.close()

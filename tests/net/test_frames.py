"""Whatever a request holds, the service answers it, and does not crash."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ring.draws import make_ring, write
from trl_shared.net import frames
from trl_shared.net.server.router import Router
from trl_shared.net.server.service import Service
from trl_shared.ring.local.ring import LocalRing

RULE, TERMS = [2, 0, 0, True, 1, 1, 0, False], [True, True, 1, 9]
KIND = [True, [1, -1, -1, -1, [2]]]
REQUESTS = [  # with the size of its payload
    (["append", [[3, 2, 5, -1, True, 0]], []], 256),
    (["enrol"], 0),
    (["append", [[3, 2, 5, -1, True, 0]], [], 1, 1], 256),
    (["edit", 3, [0], 1, None], 128),
    (["read", 3, [0, 3], 2, 1], 64),
    (["survey", "me", KIND, RULE, 2], 0),
    (["draw", "me", [KIND, RULE, TERMS, 2, [3, 4, True]], 7], 0),
    (["update", 2, True], 192),
    (["priorities", 2], 64),
    (["wait", 1, None], 0),
    (["memory"], 0),
    (["reserve", 64], 0),
    (["maximum", 2], 0),
]
ODD = st.sampled_from([None, True, -1, 0, 1, 3, 9, 2**31, 2**63, 2**64 + 1, 0.5, "x", [], [1], {}])


def altered(value, draw):
    if isinstance(value, list) and value and draw(st.integers(0, 5)):
        place = draw(st.integers(0, len(value) - 1))
        return [*value[:place], altered(value[place], draw), *value[place + 1 :]]
    return draw(ODD)


def test_altered_requests_get_an_answer():
    ring, router = make_ring(8), Router()
    write(ring, range(1, 7))
    router.add(service := Service(LocalRing(ring.segment), {}))

    def status(name, arguments, size):
        if name == "draw" and type(arguments) is list and len(arguments) == 3:
            arguments = [arguments[0], json.dumps(arguments[1]), arguments[2]]
        header = frames.encode([name, ring.id, 0, *arguments] if type(arguments) is list else [])
        return frames.decode(router.answer((header, np.zeros(size, np.uint8)))[0])[0]

    assert [status(name, rest, size) for (name, *rest), size in REQUESTS] == [0] * len(REQUESTS)

    @settings(max_examples=1500)
    @given(st.sampled_from(REQUESTS), st.sampled_from([0, 0, 0, -64, 1]), st.data())
    def answer(request, extra, data):
        (name, *arguments), size = request
        assert status(name, altered(arguments, data.draw), max(0, size + extra)) in range(3)

    answer()
    for header in (b"", b"TRLS\x02\x00[", b"TRLS\x02\x00" + b"[" * 100_000, b"\x80\x04."):
        assert frames.decode(router.answer((header, None))[0])[0] == frames.ERROR
    service.pending.close()

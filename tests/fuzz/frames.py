"""Any header and payload get a reply, and no crash. Arguments go to libFuzzer."""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

from tests.net.test_frames import REQUESTS, header_of
from tests.ring.draws import make_ring, write
from trl_shared.net import frames
from trl_shared.net.server import router, service
from trl_shared.ring.local.ring import LocalRing


def seeds(key):
    for (name, *arguments), size in REQUESTS:
        yield bytes([size // 64]) + header_of(name, key, arguments)


def main():
    ring, served = make_ring(8), router.Router()
    write(ring, range(1, 7))
    for home in (frames, router.Router, service, service.Service):
        for function in vars(home).values():
            if hasattr(function, "__code__"):
                atheris.instrument_func(function)

    def answer(data):
        payload = np.resize(np.frombuffer(data[-16:], np.uint8), 64 * (data[0] % 8) if data else 0)
        assert frames.parse_reply(served.answer((data[1:], payload))[0])[0] in range(3)

    with (
        tempfile.TemporaryDirectory() as corpus,
        served.serving(LocalRing(ring.segment), {}) as own,
    ):
        for number, seed in enumerate(seeds(own.key)):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], answer)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

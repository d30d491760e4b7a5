"""`trl-shared serve --metrics`. The figures come from the rings, so they cover every process."""

import logging
import threading
import time
from collections.abc import Iterable

from trl_shared.cli import inspection
from trl_shared.cli.writers import Writers
from trl_shared.net.zeromq import addresses
from trl_shared.ring.description import printable
from trl_shared.ring.local.ring import LocalRing

try:
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError:
    raise ImportError('--metrics needs an extra; pip install "trl-shared[metrics]"') from None

# By their keys in `trl-shared info`.
_FIGURES: dict[str, tuple[type[Counter | Gauge], str, str]] = {
    "size": (Gauge, "size", "Transitions held; in a queue, those that wait."),
    "capacity": (Gauge, "capacity", "Transitions that fit."),
    "bytes": (Gauge, "memory_bytes", "What the buffer's files take."),
    "shut_down": (Gauge, "shut_down", "1 once the buffer has been shut down."),
    "write_count": (Counter, "written_rows", "Rows written."),
    "sample_calls": (Counter, "sample_calls", "Batches sampled."),
    "samples_returned": (Counter, "sampled_rows", "Transitions sampled."),
    "evicted_rows": (Counter, "evicted_rows", "Rows dropped to stay within heap_size."),
}
_PREFIX = "trl_shared_"
_OF_WRITER = "buffer", "writer", "pid", "remote"

_log = logging.getLogger(__name__)


class Metrics(Collector):
    """Listens at once, so that a bad address is refused before any buffer is made."""

    def __init__(self, address: str) -> None:
        self._lock = threading.Lock()
        self._rings: dict[str, LocalRing] = {}
        self._writers: dict[str, Writers] = {}
        (registry := CollectorRegistry()).register(self)
        place = addresses.Address.of(addresses.resolve(addresses.parse(address))[1])
        try:
            self._server = start_http_server(place.port, place.host, registry)[0]
        except OSError as error:
            advice = "give --metrics a free port, on an address of this machine"
            raise OSError(f"cannot listen on {place}: {error.strerror}; {advice}") from None
        self.address = place._replace(port=self._server.server_port)

    def add(self, target: str, ring: LocalRing) -> None:
        with self._lock:
            self._rings[name := printable(target)], self._writers[name] = ring, Writers(ring)

    def follow_writers(self) -> None:
        """Between two scrapes too, as a writer's rows may be gone by the next."""
        with self._lock:
            for name, writers in list(self._writers.items()):
                try:
                    writers.update()
                except OSError as error:  # the clients may still be served
                    _log.warning("The writers of %r are no longer followed: %s", name, error)
                    del self._writers[name]

    def collect(self) -> Iterable[Metric]:
        self.follow_writers()
        with self._lock:
            return [*self._of_buffers(), *self._of_writers()]

    def _of_buffers(self) -> Iterable[Metric]:
        found = {name: inspection.summary_of(ring) for name, ring in self._rings.items()}
        for key, (kind, metric, about) in _FIGURES.items():
            family = kind(_PREFIX + metric, about, labels=["buffer"])
            for name, figures in found.items():
                family.add_metric([name], figures[key])
            yield family

    def _of_writers(self) -> Iterable[Metric]:
        about = "Rows that a writer has written since the server started."
        rows = Counter(f"{_PREFIX}writer_rows", about, labels=_OF_WRITER)
        about = "Since a writer's last write, or else since the server started."
        silence = Gauge(f"{_PREFIX}writer_silent_seconds", about, labels=_OF_WRITER)
        for name, writers in self._writers.items():
            for writer in writers.all():
                pid, is_remote = writer.origin
                labels = [name, str(writer.number), str(pid), str(is_remote).lower()]
                rows.add_metric(labels, round(writer.rows))
                silence.add_metric(labels, time.monotonic() - (writer.time or writers.start))
        return rows, silence

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

"""How far writers and samplers may run ahead of one another. All counts are of transitions.

With `inserted` written and `taken` sampled, the *surplus* is `inserted * ratio - taken`. Writers
keep it from rising above a band, and samplers from falling below it. A queue is the ratio 1 with
the band from 0 to its capacity, read in order.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from trl_shared.ring.schema import MAX_SIZE, Name, Settings, name_of_key
from trl_shared.runtime.arguments import real_number, whole_number

UNBOUNDED = 1 << 62
MAX_USES = 1 << 24  # counts are read as float32
_TURNS = 10_000
_ENOUGH = "half of (rows per write * samples_per_insert + rows per sample)"


class Ranking(NamedTuple):
    """A ring that has one keeps the rows of the highest rank, rather than the newest."""

    key: Name
    reduction: str

    @classmethod
    def checked(cls, settings: Settings, key: Any, reduction: Any) -> "Ranking":
        if reduction not in ("sum", "mean", "max", "min", "median"):
            raise ValueError(f"reduction must be sum, mean, max, min or median, not {reduction!r}")
        if settings.ndim > 1:
            raise ValueError(
                "TensorDictMaxValueWriter is not compatible with storages with more than one "
                "dimension; store each trajectory as one row"
            )
        if settings.dedup or settings.compress:
            raise ValueError(
                "a buffer with a TensorDictMaxValueWriter takes no dedup= or compress=, as the "
                "memory of such values is freed oldest first; leave them out"
            )
        return cls(name_of_key(key), reduction)

    @property
    def name(self) -> str:
        return repr(self.key[0] if len(self.key) == 1 else self.key)

    def __str__(self) -> str:
        return f"a TensorDictMaxValueWriter on the {self.reduction} of {self.name}"


@dataclass(frozen=True)
class Limit:
    samples_per_insert: float | None = None
    min_size: int = 0
    tolerance: float | None = None
    queue_size: int = 0
    uses: int = 1  # how often a queue gives out each row
    # It is fixed together with the rest, but holds nobody back.
    ranking: Ranking | None = field(default=None, compare=False)

    @classmethod
    def checked(
        cls,
        settings: Settings,
        samples_per_insert: Any = None,
        min_size: Any = None,
        tolerance: Any = None,
        queue_size: Any = 0,
        uses: Any = 1,
        ranking: Any = None,
    ) -> "Limit":
        """Refuses settings under which both sides would wait for ever."""
        ratio = samples_per_insert
        if ratio is not None:
            ratio = real_number("samples_per_insert", ratio, 1 / MAX_SIZE, MAX_SIZE)
        size = whole_number("min_size", 0 if min_size is None else min_size, 0, MAX_SIZE)
        if size > settings.max_size:
            raise ValueError(
                f"min_size is {size:,}, but the buffer can never hold more than max_size, "
                f"{settings.max_size:,}; lower the one or raise the other"
            )
        if tolerance is not None:
            tolerance = real_number("tolerance", tolerance, 0, UNBOUNDED)
            if ratio is None:
                raise ValueError("a tolerance needs a ratio to keep; pass samples_per_insert too")
            if 2 * tolerance < ratio + 1:
                raise ValueError(
                    f"with a tolerance of {tolerance:g}, writers and samplers would wait for each "
                    f"other; make it at least {_ENOUGH}: {(ratio + 1) / 2:g} for single rows"
                )
        if queue_size and (ratio is not None or size):
            raise ValueError("a queue sets its own pace; leave samples_per_insert and min_size out")
        if queue_size and settings.ndim != 1:
            raise ValueError("a queue needs ndim=1; flatten each batch, or store rollouts as rows")
        if ranking and (queue_size or tolerance is not None):
            raise ValueError(
                "a TensorDictMaxValueWriter never waits for samplers; leave tolerance and "
                "consume_after_n_samples out"
            )
        ranking = Ranking.checked(settings, *ranking) if ranking else None
        uses = whole_number("consume_after_n_samples", uses, 1, MAX_USES)
        return cls(ratio, size, tolerance, settings.max_size if queue_size else 0, uses, ranking)

    def __str__(self) -> str:
        if self.queue_size:
            return f"consume_after_n_samples={self.uses}"
        names = "samples_per_insert", "min_size", "tolerance"
        given = [f"{name}={value}" for name in names if (value := getattr(self, name))]
        return ", ".join(given) or "no rate limit or queue"

    @cached_property
    def _band(self) -> tuple[float, float, float]:
        """The ratio, and the least and the most surplus."""
        ratio = self.samples_per_insert
        if self.queue_size:
            return 1, 0, self.queue_size
        if ratio is None:
            return UNBOUNDED, 0, math.inf
        if self.tolerance is None:
            return ratio, 0, math.inf
        return ratio, self.min_size * ratio - self.tolerance, self.min_size * ratio + self.tolerance

    def most_taken(self, inserted: int) -> int:
        ratio, low, _ = self._band
        return _count(inserted * ratio - low) if inserted >= self.min_size else 0

    def most_inserted(self, taken: int) -> int:
        ratio, _, high = self._band
        return _count((high + taken) / ratio)

    def inserted_for(self, taken: int) -> int:
        """About the least that lets so many be taken."""
        ratio, low, _ = self._band
        return max(self.min_size, _count((taken + low) / ratio))

    def taken_for(self, inserted: int) -> int:
        """About the least that lets so many be inserted."""
        ratio, _, high = self._band
        return _count(inserted * ratio - high)

    @property
    def _width(self) -> float:
        return self.queue_size or 2 * (self.tolerance or math.inf)

    def fits_write(self, count: int) -> bool:
        return count * self._band[0] <= self._width

    def check_sample(self, count: int) -> None:
        if count > self._width:
            raise self.misfit(f"a batch of {count:,}")

    def check_usual_sample(self, count: int) -> None:
        """For the only size of batch there is. Single rows are the writes that suit it best."""
        self.check_sample(count)
        ratio, tolerance, excess = self._band[0], self.tolerance or math.inf, 0.0
        # Unless both fit at once, the two sides take turns, and the surplus goes round a circle.
        for _ in range(_TURNS if ratio + count > 2 * tolerance else 0):
            writes = (tolerance - excess) // ratio
            samples = (excess + writes * ratio + tolerance) // count
            if not samples:
                raise self.misfit(f"a batch of {count:,}, beside the smallest write,")
            excess += writes * ratio - samples * count

    def misfit(self, what: str) -> ValueError:
        return ValueError(
            f"{what} can never fit {self._room}; use smaller batches, or {self.remedy}"
        )

    @property
    def _room(self) -> str:
        return f"a queue of {self.queue_size:,} rows" if self.queue_size else f"within {self}"

    @property
    def remedy(self) -> str:
        if self.queue_size:
            return "a max_size of at least (rows per write + rows per sample)"
        return f"a tolerance of at least {_ENOUGH}"


NO_LIMIT = Limit()


def _count(value: float) -> int:
    return int(min(max(value, 0), UNBOUNDED))

"""For draws that choose rows first and read them later, when writers may have replaced some."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trl_shared.replay.samplers.base import Sample, as_sample
from trl_shared.ring import admission
from trl_shared.ring.errors import Limited
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.dense import as_bits
from trl_shared.rows.output import Drawn
from trl_shared.rows.rows import Rows


@dataclass
class Offer:
    """Single transitions or groups of them, in the order in which a batch should take them."""

    cells: Integers  # a row for each group
    generations: Integers  # or laps, which a ranked ring's generations add to
    tags: dict[Any, Any] = field(default_factory=dict)  # arrays with an item for each group

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: Any) -> "Offer":
        tags = {name: values[index] for name, values in self.tags.items()}
        return Offer(self.cells[index], self.generations[index], tags)

    def __add__(self, other: "Offer") -> "Offer":
        tags = {name: np.concatenate([tag, other.tags[name]]) for name, tag in self.tags.items()}
        cells = np.concatenate([self.cells, other.cells])
        return Offer(cells, np.concatenate([self.generations, other.generations]), tags)


@dataclass
class Taken:
    """An offer that has been read."""

    offer: Offer
    tensors: list[Any]  # the columns, and then the generations

    def __getitem__(self, groups: Any) -> "Taken":
        rows = torch.from_numpy(
            np.arange(self.offer.cells.size).reshape(len(self.offer), -1)[groups]
        )
        tensors = [as_bits(part)[rows.view(-1)].view(part.dtype) for part in self.tensors]
        return Taken(self.offer[groups], tensors)


class Chooser:
    """One draw's source of offers."""

    is_distinct = True  # no batch has a group twice, unless there are too few
    is_random = True  # or else it offers what was not taken again

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def offer(self, count: int, fills: bool) -> Offer:
        """Fewer only if there are no more, and it need not fill a batch. Raises `NoRows`."""
        raise NotImplementedError

    def are_new(self, offer: Offer, held: Offer) -> Any:
        return ~np.isin(offer.cells[:, 0], held.cells[:, 0])

    def still_fit(self, offer: Offer, tensors: list[Any]) -> Any:
        """Whether each group's values are as they were when it was chosen."""
        return True

    def info(self, offer: Offer) -> dict[Any, Any]:
        return {}

    def claim(self, offer: Offer) -> None:
        """Raises `Limited` if another reader of a queue was quicker."""

    def read(self, offer: Offer) -> tuple[Taken, Any]:
        """And which of its groups are intact."""
        rows, laps = self.rows, self.rows.store.laps
        tensors, found = rows.read(torch.from_numpy(offer.cells.flatten()), None, True, rows.pool)
        generations = found.numpy().reshape(offer.cells.shape)
        is_intact = (laps(generations) == laps(offer.generations)).all(1)
        return Taken(offer, [*tensors, found]), is_intact & self.still_fit(offer, tensors)

    def as_sample(self, taken: Taken) -> Sample:
        *tensors, generations = taken.tensors
        cells = torch.from_numpy(taken.offer.cells.flatten())
        drawn = Drawn(tensors, cells, generations, None, None)
        return as_sample(self.rows, drawn, self.info(taken.offer))

    def counted(self, count: int, draw: Any) -> Sample:
        """Runs `draw`, which gives a `Taken`, and claims that under any limit."""

        def attempt() -> tuple[tuple[Sample, Offer], int]:
            taken = draw()  # a batch that cannot be built must not be claimed
            return (self.as_sample(taken), taken.offer), taken.offer.cells.size

        if not (store := self.rows.store).is_queue:
            return admission.take(store, count, attempt)[0]
        store.check_writable()
        (sample, offer), size = attempt()
        try:
            self.claim(offer)
        except Limited:
            raise admission.not_yet(store, count) from None
        store.count_sample(size)
        return sample

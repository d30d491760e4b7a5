"""Draws as many rows, or whole groups, as fit in a number of tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl.data import RandomSampler, SamplerWithoutReplacement, SliceSampler

from trl_shared.layout.values.text import Texts
from trl_shared.replay.engine.choosers import TOKENS, BySampler, EpochRows, QueuedRows, Uniform
from trl_shared.replay.engine.engine import Budget
from trl_shared.replay.samplers.base import IndexedSampler, Sample
from trl_shared.replay.samplers.epochs import Epochs
from trl_shared.replay.samplers.keyed import KeyedSampler
from trl_shared.replay.samplers.offers import Chooser, Offer, Taken
from trl_shared.ring.errors import DeadSlot, NoRows
from trl_shared.ring.sampler_index import Integers
from trl_shared.rows.ragged import lengths_of
from trl_shared.rows.rows import Rows


def group_size(buffer: Any) -> int:
    sampler = buffer._sampler
    if not getattr(sampler, "num_groups", None):
        return int(getattr(sampler, "samples_per_group", None) or 1)
    if buffer._batch_size is None:
        raise ValueError("max_tokens needs the size of a group; give the sampler samples_per_group")
    return int(sampler._shape(buffer._batch_size)[1])


def draw(
    buffer: Any, budget: Budget, generator: Any, from_sampler: Callable[[int], Sample]
) -> Sample:
    engine, rows = buffer._trl_shared, buffer._storage._rows
    chooser = _chooser(buffer, generator, from_sampler)
    with rows.sampler_lock:
        size, restarts = group_size(buffer), rows.store.counts().restarts
        source = rows.store.id, restarts, id(buffer._sampler), size, budget.key
        # Dropping the one that did not fit the last batch would favour short rows.
        if engine.carried and engine.carried[0] != source:
            engine.carried = None
        rest: list[Offer] = []

        def take() -> Taken:
            carried = engine.carried[1] if engine.carried else None
            try:
                offer = _enough(chooser, budget, carried, engine.usual_count)
                return _cut(chooser, budget, offer, rest)
            except DeadSlot:  # evicted or emptied, perhaps before this attempt began
                engine.carried = None
                raise _all_gone() from None
            except (NoRows, ValueError):
                engine.carried = None
                raise

        sample = chooser.counted(1, lambda: rows.retry_if_emptied(take))
        engine.carried = (source, rest[0]) if rest and chooser.is_random else None
        engine.usual_count = len(sample[1]["index_generation"]) // size
        if isinstance(chooser, EpochRows):
            chooser.advance()
        return sample


def _chooser(buffer: Any, generator: Any, from_sampler: Callable[[int], Sample]) -> Chooser:
    engine, sampler, rows = buffer._trl_shared, buffer._sampler, buffer._storage._rows
    if isinstance(sampler, SliceSampler) or engine.expansion or engine.goals:
        raise TypeError(
            "max_tokens counts single rows or groups, not slices, sample units or hindsight; pass "
            "a batch_size instead"
        )
    if isinstance(sampler, KeyedSampler):
        return sampler._chooser(rows, group_size(buffer), generator, engine.thread.waits)
    if rows.store.is_queue:
        return QueuedRows(rows)
    if type(sampler).sample is SamplerWithoutReplacement.sample:
        engine.epochs = engine.epochs or Epochs(buffer._storage._world)
        return EpochRows(rows, engine.epochs, sampler, generator)
    return (
        Uniform(rows, generator)
        if type(sampler) is RandomSampler
        else BySampler(rows, sampler, from_sampler)
    )


def _enough(chooser: Chooser, budget: Budget, offer: Offer | None, usual: int) -> Offer:
    """Extends `offer` to more than fit, or to all that there are."""
    ranks = _ranks(chooser)
    count = (usual + usual // 4 + 8) * ranks
    if isinstance(chooser, BySampler) and not isinstance(chooser.sampler, IndexedSampler):
        count = 0  # a user's sampler may remember what it gave, so none of that is dropped
    # Empty rows take no tokens, so their number has a bound of its own.
    while offer is None or (
        offer.tags[TOKENS].sum() <= budget.tokens * ranks and len(offer) <= budget.tokens * ranks
    ):
        more = chooser.offer(count or 1, False)
        is_all, count = len(more) < count, 2 * count
        if offer is not None and chooser.is_distinct:
            more = more[chooser.are_new(more, offer)]
        cells = torch.from_numpy(more.cells.flatten())
        (values,), _ = chooser.rows.read(cells, [_column(chooser.rows, budget.key)], True)
        more.tags[TOKENS] = _tokens(values, more)
        offer = more if offer is None else offer + more
        if is_all:
            break
    # Ranks ask for different counts, but must divide the same rows.
    return offer[: budget.tokens * ranks + 1]


def _column(rows: Rows, key: Any) -> int:
    if (column := rows.layout.column_of(key)) is None:
        column = rows.refresh().column_of(key)
    if column is None:
        raise KeyError(
            f"the rows have no tensor under length_key={key!r}; pass the key of the tokens, which "
            "in TorchRL's Tokens is ('tokens', 'full')"
        )
    return column


def _tokens(values: Any, offer: Offer) -> Integers:
    if isinstance(values, Texts):
        raise TypeError("length_key names text; pass the key of the tokens")
    groups, size = offer.cells.shape
    lengths = lengths_of(values)
    tokens: Integers = lengths.reshape(groups, lengths.size // max(1, groups) or size).sum(1)
    return tokens


def _cut(chooser: Chooser, budget: Budget, offer: Offer, rest: list[Offer]) -> Taken:
    """Reads this rank's share, and adds to `rest` the first that is left."""
    lengths = offer.tags[TOKENS]
    if isinstance(chooser, EpochRows):
        share, count = chooser.share(lengths, budget.tokens)
    else:
        count = int(lengths.cumsum().searchsorted(budget.tokens, "right"))
        share = np.arange(count)
    # What comes in order stays where it is, so the rows before it are given out first.
    if count < len(offer) and lengths[count] > budget.tokens and (chooser.is_random or not count):
        raise ValueError(
            f"{'a group' if offer.cells.shape[1] > 1 else 'a row'} has {lengths[count]:,} tokens, "
            f"but max_tokens is {budget.tokens:,}; raise it"
        )
    rest[:] = [offer[count : count + 1]] if count < len(offer) else []

    taken, is_intact = chooser.read(offer[share])
    column = _column(chooser.rows, budget.key)
    is_intact &= _tokens(taken.tensors[column], taken.offer) <= lengths[share]  # or it was edited
    if is_intact.all():
        return taken
    # One of several ranks must keep to the division that the others have made.
    if not is_intact.any() and _ranks(chooser) == 1:
        raise _all_gone()
    return taken[is_intact]


def _ranks(chooser: Chooser) -> int:
    return chooser.epochs.world.size if isinstance(chooser, EpochRows) else 1


def _all_gone() -> NoRows:
    return NoRows("Writers replaced the rows that were chosen; use a larger buffer.")

"""Finds the episodes among the newest rows. As for a slice sampler, an episode's steps have one
writer, lane and id, and it ends at a done flag or before an "is_init"."""

import math
from typing import Any, NamedTuple

import numpy as np

from trl_shared.cli.contents.numbers import as_numbers
from trl_shared.cli.contents.source import Rows, Source, Span
from trl_shared.layout.keys import Key
from trl_shared.ring.growth import columns_by_key
from trl_shared.ring.sampler_index import Integers
from trl_shared.ring.schema import VARYING, Schema
from trl_shared.ring.streams import number_of

MOST_STEPS = 1 << 18

_IDS = ("collector", "traj_ids"), ("traj_ids",), ("episode",)
_FLAGS = "done", "terminated", "truncated"
# With n-step returns, "reward" is a sum of several steps' rewards.
_REWARDS = ("next", "original_reward"), ("next", "reward"), ("reward",)
_MOST_REWARDS = 64  # in one step, as of several agents


class EpisodeKeys(NamedTuple):
    """The numbers of the columns that the rows have. Each list but `ends` has one at most."""

    ids: list[int]
    starts: list[int]
    ends: list[int]
    rewards: list[int]

    @classmethod
    def of(cls, schema: Schema) -> "EpisodeKeys":
        numbers = columns_by_key(schema)

        def present(*keys: Key, most: int = 1) -> list[int]:
            return [n for key in keys if (n := numbers.get(key, -1)) >= 0 and fits(n, most)]

        def fits(number: int, most: int) -> bool:
            column = schema.columns[number]
            is_known = as_numbers(np.empty(0, np.uint8), column.dtype) is not None
            size = math.prod(column.shape[len(schema.lanes) :])
            return is_known and column.codec not in VARYING and 0 < size <= most

        ends = present(*(("next", flag) for flag in _FLAGS)) or present(*((f,) for f in _FLAGS))
        rewards = present(*_REWARDS, most=_MOST_REWARDS)
        return cls(present(*_IDS)[:1], present(("is_init",)), ends, rewards[:1])

    @property
    def tell_episodes_apart(self) -> bool:
        return bool(self.ids or self.starts or self.ends)


class Episodes(NamedTuple):
    """`tickets` and `lanes` list the steps, episode after episode. The rest have one entry each."""

    tickets: Integers
    lanes: Integers
    firsts: Integers  # where in those lists it begins
    lengths: Integers
    returns: Any
    is_whole: Any  # both its first and its last step are there

    def steps_of_newest(self) -> tuple[Integers, int]:
        """The tickets and the lane of the newest whole episode, or else of the longest part."""
        newness = self.tickets[self.firsts + self.lengths - 1]
        chosen = np.argmax(
            np.where(self.is_whole, newness, -1) if self.is_whole.any() else self.lengths
        )
        first = self.firsts[chosen]
        return self.tickets[first : first + self.lengths[chosen]], int(self.lanes[first])


def find_episodes(source: Source, span: Span) -> Episodes:
    """With none of the keys, each writer's lane is one unfinished episode."""
    assert source.schema
    schema, keys = source.schema, EpisodeKeys.of(source.schema)
    window = span.tickets[-max(1, MOST_STEPS // schema.lane_count) :]
    wanted = [column for columns in keys for column in columns]
    rows = _longest_run(source.read(np.arange(window.start, window.stop), wanted))
    count, lane_count = rows.tickets.size * schema.lane_count, schema.lane_count

    def values(column: int) -> Any:
        found = as_numbers(rows.columns[column], schema.columns[column].dtype)
        return found.reshape(count, math.prod(schema.columns[column].shape) // lane_count)

    def flags(columns: list[int]) -> Any:
        return np.any([np.zeros(count), *(values(column)[order, 0] for column in columns)], 0)

    streams, lanes = rows.streams.repeat(lane_count), np.arange(count) % lane_count
    if source.limit.ranking:  # which keeps no stream ids
        streams = np.zeros_like(streams)
    owners = [*(values(column)[:, 0] for column in keys.ids), lanes, streams]
    order = np.lexsort(owners)
    goes_on = np.all([key[order][1:] == key[order][:-1] for key in owners], 0)
    has_owner_before, has_owner_after = np.r_[False, goes_on][:count], np.r_[goes_on, False][:count]
    starts, ends = flags(keys.starts), flags(keys.ends)
    firsts = np.flatnonzero(~has_owner_before | starts | np.roll(ends, 1))
    lengths = np.diff(firsts, append=count)
    lasts = firsts + lengths - 1

    is_early, is_late = _near_the_edges(rows.streams, order // lane_count, firsts)
    is_all = span.is_whole and rows.tickets[:1].tolist() == [span.tickets.start]
    has_start = (has_owner_before | starts | ~is_early)[firsts] | is_all
    has_end = (ends | has_owner_after | (~is_late & (not keys.ends)))[lasts]
    rewards = sum((values(column).sum(1, float) for column in keys.rewards), np.zeros(count))
    returns = np.add.reduceat(rewards[order], firsts)
    is_whole = has_start & has_end & keys.tell_episodes_apart
    tickets = rows.tickets[order // lane_count]
    return Episodes(tickets, lanes[order], firsts, lengths, returns, is_whole)


def _longest_run(rows: Rows) -> Rows:
    """Of consecutive tickets. Writers may have replaced some of the rows that were asked for."""
    order = np.argsort(rows.tickets)
    runs = np.split(order, np.flatnonzero(np.diff(rows.tickets[order]) != 1) + 1)
    return rows.take(max(runs, key=len))


def _near_the_edges(streams: Integers, steps: Integers, firsts: Integers) -> tuple[Any, Any]:
    """Whether each step's predecessor, and its successor, may lie outside the rows that were read.

    A process that steps several environments leaves gaps between an episode's steps. So a step is
    near an edge if it is closer to it than the widest such gap, counted in that process's rows.

    Args:
        streams: of each row.
        steps: the rows of the steps, episode after episode; `firsts` says where each begins.
    """
    _, process, totals = np.unique(
        streams - number_of(streams), return_inverse=True, return_counts=True
    )
    places = np.argsort(np.argsort(process, kind="stable")) - (totals.cumsum() - totals)[process]
    process, places = process[steps], places[steps]
    gaps, widest = np.diff(places, prepend=0), np.ones_like(totals)
    gaps[firsts] = 0
    np.maximum.at(widest, process, gaps)
    return places < widest[process], places >= (totals - widest)[process]

"""Self-checking rows, with no torch. A row holds an id that is never 0, a version that edits
raise, and a payload in which every word depends on both."""

import numpy as np

from trl_shared.ring.local.ring import LocalRing
from trl_shared.ring.schema import Column, Schema, Settings
from trl_shared.shm.segment import Segment

PER_WRITER = 1 << 32


def make_ring(capacity, words=8, name=None):
    ring = LocalRing.open(Settings(capacity), name)
    columns = Column("int64", 8, ()), Column("int64", 8, (words,)), Column("int64", 8, ())
    ring.define(Schema.fitted(ring.settings, (), columns, None))
    return ring


def reopen(name):
    return LocalRing(Segment.find(name))


def _payload(ring, ids, versions):
    return (ids * 1009 + versions)[:, None] + np.arange(*ring.schema.columns[1].shape)


def _addresses(*arrays):
    return [array.ctypes.data for array in arrays]


def append(ring, ids, timeout=None, **options):
    ids = np.array(ids, np.int64)
    versions, slots = np.zeros_like(ids), np.empty_like(ids)
    payload = _payload(ring, ids, versions)
    ring.append(_addresses(ids, payload, versions), len(ids), slots.ctypes.data, timeout, **options)
    return slots


def edit(ring, tickets, ids, versions, since=None, timeout=None):
    """Leaves the id column alone."""
    tickets, ids = np.array(tickets, np.int64), np.array(ids, np.int64)
    versions = np.zeros_like(ids) + versions
    payload = _payload(ring, ids, versions)
    sources = [0, *_addresses(payload, versions)]
    return ring.edit(sources, len(ids), tickets.ctypes.data, since, timeout)


def read(ring, slots):
    """Returns tickets, ids and versions, having checked that every row is whole (G2)."""
    slots = np.array(slots, np.int64)
    ids, versions, generations = (np.empty_like(slots) for _ in range(3))
    payload = np.empty((len(slots), *ring.schema.columns[1].shape), np.int64)
    targets = _addresses(ids, payload, versions)
    ring.read(slots.ctypes.data, len(slots), targets, generations.ctypes.data)
    assert ids.all(), "a row was never written"
    assert (payload == _payload(ring, ids, versions)).all(), "a row is torn"
    return generations * ring.schema.capacity + slots, ids, versions


def contents(ring):
    """The ids and versions of the live rows, oldest first."""
    tickets, ids, versions = read(ring, range(ring.size()))
    order, state = np.argsort(tickets), ring.state()
    assert tickets[order].tolist() == list(range(state.floor, state.cursor)), "the ring has holes"
    return ids[order].tolist(), versions[order].tolist()

"""A buffer's life in one process: its parts, its copies in other processes, and its end."""

import collections
import contextlib
import copy
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torchrl.data import RandomSampler, ReplayBuffer, SamplerWithoutReplacement
from torchrl.data.replay_buffers import ConsumingSampler

from trl_shared.replay import support, torch_save
from trl_shared.replay.checkpoints import handles
from trl_shared.replay.checkpoints.methods import Checkpointed
from trl_shared.replay.checkpoints.source import Source
from trl_shared.replay.rows import Rows
from trl_shared.replay.samplers.indexed import IndexedSampler
from trl_shared.replay.samplers.prioritized import SharedPrioritizedSampler
from trl_shared.replay.samplers.stock import SHARED, make_shared
from trl_shared.replay.tails import Tails
from trl_shared.replay.writer import SharedWriter
from trl_shared.ring.base import AnyRing
from trl_shared.ring.deadline import Deadline
from trl_shared.ring.errors import ShutDown
from trl_shared.ring.limits import NO_LIMIT, Limit
from trl_shared.ring.schema import Settings
from trl_shared.shm.forks import renew_after_fork

if TYPE_CHECKING:
    from trl_shared.replay.storage import SharedStorage

_Self = TypeVar("_Self", bound="Handle")

_OWN_SAMPLERS = RandomSampler, *SHARED.values()

# Threads, locks and unfinished work: these never cross to another process.
_LOCAL = (
    "_replay_lock",
    "_futures_lock",
    "_write_lock",
    "_readiness_condition",
    "_prefetch_queue",
    "_prefetch_executor",
    "_pending_update_futures",
    "_update_executor",
    "_sample_dependency",
    "_iterator",
    "_tails",
)


class Handle(Checkpointed, ReplayBuffer):
    """The part of `SharedBuffer` that moves no rows."""

    _storage: "SharedStorage"
    _rng: torch.Generator | None
    _sampler: Any
    # Of this handle's generator, if it has one, and of the handle's that it is a copy of.
    _own_seed = _parents_seed = ""
    _is_prioritized = _has_warned_of_uniform = False
    _has_own_sampler = False  # one whose code is all ours

    @property
    def _rows(self) -> Rows:  # type: ignore[override]
        return self._storage._rows

    @property
    def transport(self) -> str:
        """How this handle reaches the rows: "shm", or "network" if any are elsewhere."""
        return self._rows.ring.transport

    def flush(self, timeout: float | None = None) -> None:
        """Returns once every write so far is in the buffer. Only pipelined writes can lag.

        With `path=`, they are then on the disk too.
        """
        deadline = Deadline(timeout)
        self._rows.ring.flush(timeout)
        self._rows.ring.persist(deadline.left())

    # Its parts

    def _take_over(self) -> None:
        """Called on a stock buffer that has just been given this class."""
        self._renew()  # drops the locks of shared=True

    def _maybe_make_sampler(self, sampler: Any) -> Any:
        sampler = super()._maybe_make_sampler(sampler)
        make_shared(sampler)
        if type(sampler) is not ConsumingSampler or hasattr(self, "_writer"):
            support.check_sampler(sampler)
        return sampler

    def _maybe_make_consuming_sampler(self) -> None:
        super()._maybe_make_consuming_sampler()
        if isinstance(self._sampler, ConsumingSampler):
            self._sampler = RandomSampler()  # the ring's limit makes the queue

    def _wants_queue(self) -> bool:
        if self._consume_after_n_samples not in (None, 1):
            raise ValueError(
                f"consume_after_n_samples is {self._consume_after_n_samples}, but a shared queue "
                "gives each row out once; pass 1, or use samples_per_insert"
            )
        return self._consume_after_n_samples is not None

    def _wanted_limit(self, settings: Settings) -> Limit | None:
        """None to go by whichever limit the storage has."""
        return Limit.checked(settings, queue_size=1) if self._wants_queue() else None

    def _initialize_prioritized_sampler(self) -> None:
        # The constructor's last step. TorchRL's would reset every process's priorities.
        self._join(self._rows.ring, self._sampler)
        self._resume()

    def _resume(self) -> None:
        """The state that a run changes comes from the checkpoint, and settings from the script."""
        state, self._storage._resumed = self._storage._resumed, None
        if state:
            kept = "exponents", "batch_size" * (self._batch_size is not None)
            handles.apply(self, {key: value for key, value in state.items() if key not in kept})

    def _join(self, ring: AnyRing, sampler: Any) -> None:
        """Checks this handle's settings, then tells the ring those that bind all (G5)."""
        wanted = self._wanted_limit(ring.settings)
        limit = wanted or ring.limit or NO_LIMIT
        if limit != NO_LIMIT and (limit.queue_size or not ring.readonly):
            if self._prefetch:
                raise ValueError(f"prefetch would take batches ahead of {limit}; leave it out")
            if limit.queue_size:
                support.check_queue_sampler(sampler)
            if len(ring.shards) > 1 and type(sampler) not in _OWN_SAMPLERS:
                raise ValueError(
                    f"shards with {limit} cannot count what a {type(sampler).__name__} reads; use "
                    "RandomSampler or one of the shared samplers"
                )
            limit.check_usual_sample(self._batch_size or 1)
        if wanted:
            ring.require_limit(wanted)
        if isinstance(sampler, SharedPrioritizedSampler):
            ring.declare_priorities()

    def _maybe_make_writer(self, writer: Any) -> Any:
        writer = super()._maybe_make_writer(writer)
        if support.is_round_robin(writer):
            return SharedWriter()
        if not isinstance(writer, SharedWriter):
            support.check_foreign_writer(writer)
        return writer

    def set_sampler(self, sampler: Any) -> Any:
        sampler = self._maybe_make_sampler(sampler)
        self._join(self._rows.ring, sampler)
        previous = super().set_sampler(sampler)
        self.set_rng(self._rng)
        return previous

    def set_writer(self, writer: Any) -> Any:
        return super().set_writer(self._maybe_make_writer(writer))

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        if not isinstance(getattr(storage, "_rows", None), Rows):
            raise TypeError(
                f"a shared buffer cannot move to a {type(storage).__name__}; pass another "
                "SharedStorage, or build a new buffer"
            )
        storage.attach(self)
        self._join(storage._rows.ring, self._sampler)
        previous = super().set_storage(storage, collate_fn)
        self._writer.register_storage(storage)
        self.set_rng(self._rng)
        self._resume()
        return previous

    def set_rng(self, generator: torch.Generator | None) -> None:
        self._rng = generator
        # Processes often have the same global seed, so only the buffer's maker draws from it.
        if generator is None and not self._rows.ring.is_creator:
            generator = self._own_generator(torch.initial_seed())
        self._storage._generator = self._sampler._rng = self._writer._rng = generator
        self._own_seed = "" if generator is None else str(generator.initial_seed())
        # Whatever gives the buffer a sampler or a storage comes through here.
        self._is_prioritized = isinstance(self._sampler, SharedPrioritizedSampler)
        self._has_own_sampler = type(self._sampler) in _OWN_SAMPLERS
        if isinstance(self._sampler, IndexedSampler):
            self._sampler._bind(self._rows)

    def _own_generator(self, seed: int) -> torch.Generator:
        """G6: a stream that no other handle has."""
        return _generator_from(f"{seed} {self._rows.ring.new_seed()}")

    # Its copies

    def share(self: _Self, shared: bool = True) -> _Self:
        """The rows are shared already. Unlike TorchRL's, this adds no lock (G3)."""
        self.shared = shared
        if shared and self._initialized:
            self._share_replay_buffer_transform()
        if not hasattr(self, "_replay_lock"):  # called by the constructor
            self._renew()
        return self

    def _renew(self) -> None:
        self._replay_lock = threading.RLock()
        self._futures_lock = threading.RLock()
        self._write_lock = contextlib.nullcontext()
        self._readiness_condition = threading.Condition()
        self._prefetch_queue: collections.deque[Any] = collections.deque()
        self._pending_update_futures: collections.deque[Any] = collections.deque()
        self._prefetch_executor = ThreadPoolExecutor(self._prefetch_cap) if self._prefetch else None
        self._update_executor: ThreadPoolExecutor | None = None
        self._sample_dependency = self._iterator = None
        self._tails = Tails()
        self._parents_seed = self._parents_seed  # so that a copy has the same attributes
        self._sample_call_count_value = self._sampled_item_count_value = 0  # the ring counts
        renew_after_fork(self)

    def _become_worker(self, seed: int) -> None:
        """A DataLoader's seed makes a run repeatable, but two ranks often give theirs the same."""
        self._prefetch = False  # the loader prefetches
        self.set_rng(_generator_from(f"{self._parents_seed} worker {seed}"))

    def _become_copy(self, seed: int | None) -> None:
        self._renew()
        self._parents_seed = self._own_seed
        self.set_rng(None if seed is None else self._own_generator(seed))
        if self._rows.ring.is_creator:  # a deep copy, with rows of its own
            return
        if isinstance(self._sampler, SamplerWithoutReplacement):
            self._sampler._empty()  # or both would go through the same permutation

    def _seed(self) -> int | None:
        # Not its state: reading that takes a lock, which a fork may have left held.
        return None if self._rng is None else self._rng.initial_seed()

    def _after_fork(self) -> None:
        if hasattr(self, "_rng") and not self._rows.ring.closed:
            self._become_copy(self._seed())

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in self.__dict__.items() if name not in _LOCAL}
        is_saved = self._rng is not None and torch_save.is_in_torch_save()
        if is_saved and torch_save.holds_rows(self._rows.ring):
            return state | {"_rng": self._rng}  # the copy goes on where this one is
        return state | {"_rng": self._seed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._storage._buffers.add(self)
        if isinstance(rng := state["_rng"], torch.Generator):
            self._become_copy(None)
            self.set_rng(rng)
        else:
            self._become_copy(rng)

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        self.synchronize()
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        clone.set_rng(None if self._rng is None else self._rng.clone_state())
        clone._tails.held = self._tails.held
        return clone

    def _defaults(self) -> dict[str, Any]:
        """How it reads a batch, for a client or a loaded buffer to do the same."""
        return {"dim_extend": self.dim_extend, "is_plain": not self._is_tensordict}

    def _own_state(self) -> tuple[bytes, dict[str, Any]]:
        self.synchronize()
        return handles.state_of(self), self._defaults()

    def state_dict(self) -> dict[str, Any]:
        """What `dumps` would write, as tensors of bytes; and "_batch_size", as TorchRL's has."""
        return super().state_dict() | {"_batch_size": self._batch_size}

    def _restore(self, source: Source) -> None:
        self.synchronize()
        super()._restore(source)
        self._tails = Tails()
        handles.apply(self, source.handle)

    # Its end

    @property
    def is_alive(self) -> bool:
        ring = self._rows.ring
        try:
            return not ring.closed and not ring.state().shut_down
        except ShutDown:  # and its server has closed since
            return False

    def start(self: _Self) -> _Self:
        if self._rows.ring.state().shut_down:
            raise ShutDown()
        return self

    def shutdown(self, timeout: float | None = None) -> None:
        """Ends the run for every process: waiters wake with an error, and writes are refused.

        The rows stay readable. To leave without disturbing the others, use `close`.
        """
        if self._update_executor is not None:
            self._update_executor.submit(int).result(timeout)  # updates submitted before go first
        self._rows.ring.shutdown()

    def close(self) -> None:
        """Detaches this handle. Other processes go on."""
        self._prefetch = False  # so that samples in other threads get the "closed" error
        for executor in (self._update_executor, self._prefetch_executor):
            if executor is not None:
                executor.shutdown()
        self._update_executor = self._prefetch_executor = None
        self._prefetch_queue.clear()
        if isinstance(self._sampler, IndexedSampler):
            self._sampler._index = None  # which may be large
        self._storage.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _generator_from(text: str) -> torch.Generator:
    digest = hashlib.sha256(text.encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))

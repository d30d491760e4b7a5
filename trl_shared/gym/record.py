"""`Record`, for one environment and for a vector of them."""

import copy
import operator
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from trl_shared.gym.transitions import changed, check_space, copy_of, mapped, new_ids, transitions
from trl_shared.runtime.arguments import whole_number
from trl_shared.runtime.hooks import renew_after_fork

_LONGEST_HOLD = 1.0  # seconds, so that a slow environment's learner need not wait for a batch


class Record:
    """Wraps a Gymnasium environment or vector environment, and writes each of its transitions.

    A step that only resets an environment is left out, and an episode's last row has its final
    observation. `flush()` and `close()` write the rows that are still held.

    A row has "observation" and "action", in their spaces' dtypes; under "next", "observation", and
    with the shape `[1]`, "reward", "terminated", "truncated" and "done"; and in `("collector",
    "traj_ids")` a random id for each episode. A Tuple's parts go under "0", "1" and so on. Graph,
    Sequence and OneOf spaces are refused, and the buffer's `ndim` must be 1. A copy of the wrapper
    writes its own steps to the same buffer.

    Args:
        rb: a buffer of either kind, with or without torch. `close()` leaves it open.
        batch_size: how many rows to hold for one write. A step writes those that are a second old.

    Example:
        >>> import gymnasium
        >>> import trl_shared
        >>> rb = trl_shared.numpy.ReplayBuffer(1000)
        >>> with trl_shared.gym.Record(gymnasium.make("CartPole-v1"), rb) as env:
        ...     _ = env.reset(), env.step(0), env.step(1)
        >>> rb.sample(8)["next"]["observation"].shape, len(rb)
        ((8, 4), 2)
    """

    env: Any

    def __new__(cls, env: Any = None, *_: Any, **__: Any) -> Any:
        if issubclass(cls, VectorEnv | gymnasium.Env):
            return super().__new__(cls)
        if cls is not Record:
            raise TypeError(
                f"{cls.__name__} is no wrapper yet; after Record, give it the base "
                "gymnasium.Wrapper or gymnasium.vector.VectorWrapper"
            )
        if not isinstance(env, VectorEnv | gymnasium.Env):
            raise TypeError(
                f"Record takes a Gymnasium environment or vector environment, not a "
                f"{type(env).__name__}; wrap those that are inside it"
            )
        return super().__new__(_OfVector if isinstance(env, VectorEnv) else _OfOne)

    def __init__(self, env: Any, rb: Any, *, batch_size: int = 64) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._rb, self._batch_size = rb, whole_number("batch_size", batch_size, 1, 1 << 31)
        is_vector = isinstance(env, VectorEnv)
        self._count = env.num_envs if is_vector else 1
        self._states = env.single_observation_space if is_vector else env.observation_space
        self._actions = env.single_action_space if is_vector else env.action_space
        check_space(self._states)
        check_space(self._actions)
        if not hasattr(rb, "flush"):
            raise TypeError(
                f"Record writes to a shared buffer, not to a {type(rb).__name__}; pass a "
                "SharedReplayBuffer, or what attach() or connect() returns"
            )
        self._resets_at_once = is_vector and _mode_of(env) == AutoresetMode.SAME_STEP
        self._last: Any = None  # the observations that the next actions are for
        self._is_running = np.zeros(self._count, bool)  # or else a step is no transition
        self._start_anew()

    def _start_anew(self) -> None:
        """A copy or a fork leaves the rows that are held to the original, and its episodes too."""
        self._ids = new_ids(self._count)
        self._held: list[Any] = []
        self._held_rows, self._due = 0, 0.0
        renew_after_fork(self, Record._start_anew)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_anew()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """It writes to the same buffer, as nobody would read a copy of that."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self) | {"_rb": None}, memo) | {"_rb": self._rb})
        return twin

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # A vector environment takes the mask out of the options.
        mask = (options or {}).get("reset_mask", True) if isinstance(self, VectorEnv) else True
        # If the reset fails, nobody knows what state it has left.
        was_running, self._is_running = self._is_running, np.zeros(self._count, bool)
        observation, info = self.env.reset(seed=seed, options=options)
        before, self._last = self._last, copy_of(self._states, observation, self._count)
        self._is_running = was_running | mask
        if mask is not True and before is not None:  # some vectors ignore it, and reset all
            mask = mask | changed(before, self._last)
        self._ids = np.where(mask, new_ids(self._count), self._ids)
        return observation, info

    def step(self, action: Any) -> Any:
        count, actions = self._count, copy_of(self._actions, action, self._count)
        # If the step fails, nobody knows what state it has left.
        was_running, self._is_running = self._is_running, np.zeros(count, bool)
        before, ids, self._ids = self._last, self._ids, new_ids(count)
        observation, reward, *flags, info = result = self.env.step(action)

        self._last = following = copy_of(self._states, observation, count)
        ended = np.asarray(np.logical_or(*flags), bool).reshape(count)  # they may be tensors
        if self._resets_at_once and ended.any():
            following = self._with_final(following, ended, info)
        self._is_running = ~ended | self._resets_at_once
        self._ids = np.where(was_running & ~ended, ids, self._ids)
        if rows := int(np.count_nonzero(was_running)):
            found = transitions(before, actions, following, reward, (flags[0], flags[1]), ids)
            self._hold(found if rows == count else mapped(lambda a: a[was_running], found), rows)
        return result

    def _with_final(self, observations: Any, ended: Any, info: dict[str, Any]) -> Any:
        if "final_obs" not in info:
            raise KeyError(
                "the environment resets in the step that ends an episode, but its info has no "
                '"final_obs"; put Record inside the wrapper that has changed the info'
            )
        observations = mapped(np.copy, observations)
        for number in np.flatnonzero(ended):
            final, place = copy_of(self._states, info["final_obs"][number], 1), [number]
            mapped(lambda a, b, at=place: operator.setitem(a, at, b), observations, final)
        return observations

    def _hold(self, found: Any, rows: int) -> None:
        now = time.monotonic()
        if not self._held:
            self._due = now + _LONGEST_HOLD
        self._held.append(found)
        self._held_rows += rows
        if self._held_rows >= self._batch_size or now >= self._due:
            self._write()

    def _write(self) -> None:
        held, self._held, self._held_rows = self._held, [], 0
        # If the write fails, no episode must go on across the rows that are lost.
        ids, self._ids = self._ids, new_ids(self._count)
        if held:
            self._rb.extend(mapped(lambda *arrays: np.concatenate(arrays), *held))
        self._ids = ids

    def flush(self) -> None:
        """Returns once every transition so far is in the buffer."""
        self._write()
        self._rb.flush()

    def close(self, **options: Any) -> None:
        try:
            if self._last is not None:
                self._last, self._is_running = None, np.zeros(self._count, bool)
                self.flush()
        finally:
            self.env.close(**options)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> Any:
        self.close()


class _OfOne(Record, gymnasium.Wrapper[Any, Any, Any, Any]):
    @property
    def spec(self) -> Any:  # type: ignore[override]
        """A spec cannot hold a buffer, so it makes the environment that is inside."""
        return self.env.spec


class _OfVector(Record, VectorWrapper):
    pass


def _mode_of(envs: Any) -> AutoresetMode:
    """Vectors of one class of environment may share their metadata, so that comes last."""
    stated = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    own = getattr(envs.unwrapped, "autoreset_mode", None)
    return own if isinstance(own, AutoresetMode) else AutoresetMode(stated)

"""`ReplayBuffer`: Stable-Baselines3's interface, on rows as `Record` writes them."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from torch import Tensor

from trl_shared.gym.transitions import check_shape, mapped
from trl_shared.layout.keys import Key, describe
from trl_shared.layout.values.casts import Shape
from trl_shared.replay.engine import drawing
from trl_shared.replay.shared_buffer import SharedReplayBuffer
from trl_shared.replay.units.n_step import NStep, Returns
from trl_shared.rows.usual_draws import try_draw
from trl_shared.runtime.arguments import whole_number
from trl_shared.sb3.steps import StepWriter, scale_of
from trl_shared.tensors.torch_private import CPU

_PLACES = "name", "path"
_WITH_MORE_WORK = {"sampler", "sample_unit", "transform", "collate_fn", "writer", "heap_size"}
_LIMITS = "samples_per_insert", "min_size", "tolerance", "consume_after_n_samples"
_NOW, _NEXT = ("observation",), ("next", "observation")
_ACTION, _REWARD = ("action",), ("next", "reward")
_BYTES_WORTH_SHARING = 128  # a row needs 16 to say where a frame is, and a hint more


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3. Its pickle holds the rows.

    It takes Dict observations, timeouts, `VecNormalize` and several environments, also with n-step
    returns and `optimize_memory_usage`. A subclass overrides `sample`, and not `_get_samples`.

    `load_replay_buffer` puts the saved rows back under the buffer's name. If that has rows already,
    it warns, and loads them into a buffer of the model's own.

    Args:
        optimize_memory_usage: stores each observation, or each frame of a stack, once.
        n_steps, gamma: for n-step returns. An algorithm does not pass its own on.
        settings: those of `SharedReplayBuffer`, but for limits. With a `name`, other processes can
            feed the buffer through `trl_shared.gym.Record`.

    Example:
        >>> import trl_shared
        >>> from stable_baselines3 import DQN
        >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=trl_shared.sb3.ReplayBuffer)
        >>> model.learn(120).replay_buffer.size()
        120
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        **settings: Any,
    ) -> None:
        if limits := [name for name in _LIMITS if settings.get(name) is not None]:
            raise ValueError(
                f"an algorithm writes and samples in turn, so under {limits[0]} it would wait for "
                "itself; leave that out, and set its learning_starts and gradient_steps"
            )
        if type(self)._get_samples is not buffers.ReplayBuffer._get_samples:
            raise TypeError("this buffer never calls _get_samples(); override sample() instead")
        # The constructors of the bases would allocate arrays.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = (
            buffers.get_obs_shape(observation_space),  # type: ignore[assignment,attr-defined]
            buffers.get_action_dim(action_space),  # type: ignore[attr-defined]
        )
        self.device, self.n_envs = get_device(device), n_envs
        self.buffer_size = max(whole_number("buffer_size", buffer_size, 1, 1 << 62) // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        if optimize_memory_usage:
            settings.setdefault("dedup", _worth_sharing(observation_space, _NOW))
        self._settings = settings
        self._open(settings)

    def _open(self, settings: dict[str, Any]) -> None:
        # With no flags of its own kept, a step gets those of the last one in its return.
        self._returns = _Returns(NStep(self.n_steps, self.gamma, done_keys=()))
        self._rb = SharedReplayBuffer(self.buffer_size * self.n_envs, **settings)
        self._is_plain = not settings.keys() & _WITH_MORE_WORK
        self._scale = scale_of(self.action_space)
        self._names = list(getattr(self.observation_space, "spaces", ()))
        parts = [(name,) for name in self._names] or [()]
        self._end_key = "next", "terminated" if self.handle_timeout_termination else "done"
        observations = ((*key, *part) for key in (_NOW, _NEXT) for part in parts)
        self._keys = _ACTION, _REWARD, self._end_key, *observations
        self._views: list[tuple[Key, Shape]] | None = None
        self._writer = StepWriter(
            self._rb, self.observation_space, self.action_space, self.n_envs, self._is_plain
        )

    # Writing

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """One step of each environment."""
        self._writer.write(obs, next_obs, action, reward, done, infos)

    def reset(self) -> None:
        """Drops every row, for all processes."""
        self._rb.empty()

    # Reading

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`env` is a `VecNormalize` to apply."""
        rows = self._draw(batch_size, env)
        if self._views is None:
            self._views = self._views_for(rows)
        for key, shape in self._views:
            rows[key] = rows[key].view(batch_size, *shape)
        actions = rows[_ACTION]
        if self._scale or actions.dtype is torch.float64:
            middle, half = (part.ravel() for part in self._scale) if self._scale else (0, 1)
            actions = torch.from_numpy(((actions.numpy() - middle) / half).astype(np.float32))
        parts: list[Any] = [
            self._observations(rows, _NOW, env),
            actions,
            self._observations(rows, _NEXT, env),
            rows[self._end_key].float(),
            rows[_REWARD].float(),
            rows.get("gamma"),
        ]
        if self.device != CPU:
            move = partial(mapped, lambda part: part if part is None else part.to(self.device))
            parts = list(map(move, parts))
        return (DictReplayBufferSamples if type(parts[0]) is dict else ReplayBufferSamples)(*parts)

    def _draw(self, count: int, env: Any) -> dict[Any, Any]:
        """A flat dict, whose rewards are normalized."""
        rb, keys = self._rb, self._keys
        if self.n_steps > 1:
            self._returns.env = env
            data = drawing.draw_rows(rb, count, [self._returns])[0]
            return {key: data.get(key) for key in keys} | {"gamma": data["gamma"].view(-1, 1)}
        is_usual = self._is_plain and type(count) is int and count > 0
        rows = is_usual and try_draw(rb._storage._rows, count, rb._sampler._rng, keys)
        rows = rows or dict(zip(keys, map(rb.sample(count).get, keys), strict=True))
        if env is not None:
            rows[_REWARD] = _normalized_rewards(rows[_REWARD], env)
        return rows

    def _views_for(self, rows: dict[Any, Any]) -> list[tuple[Key, Shape]]:
        """The stock class's shapes, where the columns have others. Their first writer chose those,
        and a reward with no dimension would be broadcast in the loss."""
        states: Any = self.obs_shape
        parts = [states[name] for name in self._names] or [states]
        shapes = (self.action_dim,), (1,), (1,), *parts, *parts
        views = []
        for key, shape in zip(self._keys, shapes, strict=True):
            if (found := rows[key].shape[1:]) != shape:
                needed: Any = self.action_space.shape if key == _ACTION else shape
                check_shape(found, needed, f"the buffer's {describe(key)}")
                views.append((key, shape))
        return views

    def _observations(self, rows: dict[Any, Any], key: Key, env: Any) -> Any:
        found = {name: rows[(*key, name)] for name in self._names} if self._names else rows[key]
        if env is None:
            return found
        return mapped(torch.as_tensor, env.normalize_obs(mapped(Tensor.numpy, found)))

    def size(self) -> int:
        """In steps of all environments, as for the stock class."""
        return -(-len(self._rb) // self.n_envs)

    @property
    def pos(self) -> int:  # type: ignore[override]
        return int(self._rb.write_count // self.n_envs % self.buffer_size)

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() == self.buffer_size

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """A copy. An algorithm marks the end of its last run here, which `add` notices anyway."""
        dones = np.zeros((self.buffer_size, self.n_envs), np.float32)
        if len(self._rb):
            stored = self._rb["next", "done"].numpy().ravel()
            dones.flat[: len(stored)] = stored
        return dones

    # Pickling

    def __getstate__(self) -> dict[str, Any]:
        reopened = dict.fromkeys(("_rb", "_writer", "_returns"))
        return vars(self) | reopened | {"rows": self._rb.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        rows, settings = vars(self).pop("rows"), self._settings | {"exclusive": False}
        self._open(settings | {"resume_from": None})
        if len(self._rb):
            warnings.warn(
                "the saved buffer's name or path has rows of its own, which stay there; the saved "
                "ones go to a new buffer, which no actor feeds. To replace them, call reset() on "
                "the model's buffer before loading",
                stacklevel=2,
            )
            self._rb.close()
            self._open(settings | dict.fromkeys((*_PLACES, "resume_from")))
        self._rb.load_state_dict(rows)


class _Returns(Returns):
    """As in the stock class, the newest steps have shorter returns."""

    needs_successors = False
    env: Any = None

    def _discounted(self, rewards: Tensor, later: Any) -> tuple[Tensor, Tensor]:
        own, sums = super()._discounted(_normalized_rewards(rewards, self.env), later)
        return own, sums


def _normalized_rewards(rewards: Tensor, env: Any) -> Tensor:
    if env is None:
        return rewards
    return torch.from_numpy(env.normalize_reward(rewards.numpy()).astype(np.float32))


def _worth_sharing(space: Any, key: tuple[str, ...]) -> dict[tuple[str, ...], int | None]:
    """The `dedup` for its parts. An image's frames or channels lie along its shortest side."""
    if isinstance(space, spaces.Dict):
        parts = (_worth_sharing(part, (*key, name)) for name, part in space.spaces.items())
        return {key: dim for part in parts for key, dim in part.items()}
    size = int(np.prod(space.shape)) * space.dtype.itemsize
    if len(space.shape) == 3 and size >= _BYTES_WORTH_SHARING * min(space.shape):
        return {key: -3 if space.shape[0] <= space.shape[2] else -1}
    return {key: None} if size >= _BYTES_WORTH_SHARING else {}

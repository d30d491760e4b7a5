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

from trl_shared.gym.transitions import copy_of, mapped, new_ids, transitions
from trl_shared.replay.engine import drawing
from trl_shared.replay.shared_buffer import SharedReplayBuffer
from trl_shared.replay.units.n_step import NStep, Returns
from trl_shared.rows.tensordict_private import entries
from trl_shared.runtime.arguments import whole_number

_PLACES = "name", "path"
_BYTES_WORTH_SHARING = 128  # a row needs 16 to say where a frame is, and a hint more


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3. Its pickle holds the rows.

    Args:
        optimize_memory_usage: stores each observation, or each frame of a stack, once.
        n_steps, gamma: for n-step returns. An algorithm does not pass its own on.
        settings: those of `SharedReplayBuffer`. With a `name`, other processes can feed the buffer
            through `trl_shared.gym.Record`.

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
            settings.setdefault("dedup", _worth_sharing(observation_space, ("observation",)))
        self._settings = settings
        self._open(settings)

    def _open(self, settings: dict[str, Any]) -> None:
        # With no flags of its own kept, a step gets those of the last one in its return.
        self._returns = _Returns(NStep(self.n_steps, self.gamma, done_keys=()))
        self._rb = SharedReplayBuffer(self.buffer_size * self.n_envs, **settings)
        self._scale = _scale_of(self.action_space)
        self._ids: Any = None
        self._reached: Any = None  # the observations that the last step ended in

    # Writing

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """One step of each environment."""
        count, space = self.n_envs, self.observation_space
        obs, next_obs = copy_of(space, obs, count), copy_of(space, next_obs, count)
        action = copy_of(self.action_space, action, count)
        if self._scale:
            action = (action * self._scale[1] + self._scale[0]).astype(action.dtype)
        ended = np.asarray(done, bool).reshape(count)
        truncated = ended & [info.get("TimeLimit.truncated", False) for info in infos]
        ids, self._ids = self._ids_for(obs), None
        self._rb.extend(
            transitions(obs, action, next_obs, reward, (ended ^ truncated, truncated), ids)
        )
        self._ids = np.where(ended, new_ids(count), ids) if ended.any() else ids
        self._reached = next_obs

    def _ids_for(self, observations: Any) -> Any:
        """A call of `learn` may reset the environments, which only their observations show."""
        if self._ids is None:
            return new_ids(self.n_envs)
        ids = self._ids.copy()

        def renew(now: Any, reached: Any) -> None:
            if now.tobytes() != reached.tobytes():
                moved = [a.tobytes() != b.tobytes() for a, b in zip(now, reached, strict=True)]
                ids[moved] = new_ids(sum(moved))

        mapped(renew, observations, self._reached)
        return ids

    def reset(self) -> None:
        """Drops every row, for all processes."""
        self._rb.empty()

    # Reading

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`env` is a `VecNormalize` to apply."""
        discounts = None
        if self.n_steps == 1:
            rows = entries(self._rb.sample(batch_size))
            following = entries(rows["next"])
            rewards = _normalized_rewards(following["reward"], env)
        else:
            self._returns.env = env
            rows = entries(drawing.draw_rows(self._rb, batch_size, [self._returns])[0])
            following = entries(rows["next"])
            rewards, discounts = following["reward"], rows["gamma"].view(-1, 1)

        actions = rows["action"].numpy().reshape(batch_size, self.action_dim)
        if self._scale:
            actions = (actions - self._scale[0].ravel()) / self._scale[1].ravel()
        if actions.dtype == np.float64:
            actions = actions.astype(np.float32)
        ends = following["terminated" if self.handle_timeout_termination else "done"]
        parts: list[Any] = [
            self._observations(rows["observation"], env),
            torch.from_numpy(actions),
            self._observations(following["observation"], env),
            torch.from_numpy(ends.numpy().astype(np.float32)),
            rewards,
            discounts,
        ]
        if self.device.type != "cpu":
            move = partial(mapped, lambda part: part if part is None else part.to(self.device))
            parts = list(map(move, parts))
        return (DictReplayBufferSamples if type(parts[0]) is dict else ReplayBufferSamples)(*parts)

    def _observations(self, stored: Any, env: Any) -> Any:
        shapes: Any = self.obs_shape
        if type(stored) is Tensor:
            found: Any = _shaped(stored, shapes)
        else:
            found = {key: _shaped(entries(stored)[key], shape) for key, shape in shapes.items()}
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
        own = "_rb", "_returns", "_scale", "_ids", "_reached"
        kept = {name: value for name, value in vars(self).items() if name not in own}
        return kept | {"rows": self._rb.state_dict()}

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

    def _discounted(self, rewards: Tensor, later: Any) -> Tensor:
        return super()._discounted(_normalized_rewards(rewards, self.env), later)


def _normalized_rewards(rewards: Tensor, env: Any) -> Tensor:
    if env is None:
        return rewards
    return torch.from_numpy(env.normalize_reward(rewards.numpy()).astype(np.float32))


def _shaped(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The stock class gives a Discrete observation one dimension."""
    return values.view(-1, *shape) if values.ndim == 1 else values


def _scale_of(space: Any) -> tuple[Any, Any] | None:
    """The middle and the half width. An algorithm scales actions to [-1, 1], and actors do not."""
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f" or not space.is_bounded():
        return None
    middle, half = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
    is_scaled = not middle.any() and (half == 1).all()
    return None if is_scaled else (middle, np.where(half, half, 1).astype(half.dtype))


def _worth_sharing(space: Any, key: tuple[str, ...]) -> dict[tuple[str, ...], int | None]:
    """The `dedup` for its parts. An image's frames or channels lie along its shortest side."""
    if isinstance(space, spaces.Dict):
        parts = (_worth_sharing(part, (*key, name)) for name, part in space.spaces.items())
        return {key: dim for part in parts for key, dim in part.items()}
    size = int(np.prod(space.shape)) * space.dtype.itemsize
    if len(space.shape) == 3 and size >= _BYTES_WORTH_SHARING * min(space.shape):
        return {key: -3 if space.shape[0] <= space.shape[2] else -1}
    return {key: None} if size >= _BYTES_WORTH_SHARING else {}

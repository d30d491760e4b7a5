"""An environment whose observations tell what it has been through."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """It reuses the memory of its observations, as fast environments do."""

    observation_space = spaces.Dict(
        place=spaces.Box(-99, 99, (2,), np.float32),
        more=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Dict(stride=spaces.Discrete(3))

    def __init__(self):
        self.place, self.time = np.zeros(2, np.float32), 0

    def _observe(self):
        return {"place": self.place, "more": (self.time, np.array([1, self.time % 2], np.int8))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:], self.time = (0, self.np_random.integers(99)), 0
        return self._observe(), {}

    def step(self, action):
        self.place[0] += action["stride"]
        self.time += 1
        reward = float(self.place.sum())
        flags = bool(self.place[0] >= 5), self.time == 5
        # A vector environment does not copy a final observation before it resets.
        return copy.deepcopy(self._observe()) if any(flags) else self._observe(), reward, *flags, {}

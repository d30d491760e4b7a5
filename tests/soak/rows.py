"""Rows whose every value follows from their writer and their step."""

import numpy as np

EPISODE = 50
LATE_KEYS = 12
WRITERS_PER_KEY = 40  # so that the last key comes within the first minutes
CODED = {"compress": ["pixels"], "dedup": {"frames": 0}, "ragged": ["tokens"]}


def _dense(writers, steps):
    mixed = (writers * 7919 + steps) % 4099
    return {
        "writer": writers,
        "step": steps,
        "episode": steps // EPISODE,
        "observation": (mixed[:, None] + np.arange(32)).astype(np.float32),
        "pixels": (mixed[:, None] + np.arange(256) // 64).astype(np.uint8),
        "frames": ((writers << 32 | steps)[:, None] + np.arange(4))[..., None].repeat(8, 2),
    }


def _late_key(writers):
    """The number of the one late key that each writes, or -1."""
    keys = writers % (LATE_KEYS + 1) - 1
    return np.where(writers > WRITERS_PER_KEY * (keys + 1), keys, -1)


def _lengths(writers, steps):
    return (writers + steps) % 40


def rows(writer, steps, is_ragged):
    data = _dense(writers := np.full_like(steps, writer), steps)
    if (key := _late_key(np.array(writer))) >= 0:
        data[f"late{key}"] = steps + 1
    if is_ragged:
        pairs = zip(steps, _lengths(writers, steps), strict=True)
        data["tokens"] = [step + 1 + np.arange(length) for step, length in pairs]
    return data


def checked(data):
    """Takes a batch of either face, with its tokens padded. Returns its writers and its steps."""
    writers, steps = (np.asarray(data[key]).ravel() for key in ("writer", "step"))
    expected, keys, late = _dense(writers, steps), set(data.keys()), _late_key(writers)
    for key in range(LATE_KEYS):
        if f"late{key}" in keys or key in late:
            expected[f"late{key}"] = (steps + 1) * (late == key)
    if "tokens" in keys:
        places = np.arange((lengths := _lengths(writers, steps)).max(initial=0))
        expected["tokens"] = (steps[:, None] + 1 + places) * (places < lengths[:, None])
    for key, value in expected.items():
        found = np.asarray(data[key]).reshape(value.shape)
        assert (found == value).all(), f"{key} is of another row"
    return writers, steps

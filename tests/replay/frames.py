"""Self-checking steps with stacks of frames: every frame follows from the row's writer and time."""

import torch
from tensordict import TensorDict

STACK, EPISODE, SHAPE = 4, 30, (10, 12)
FRAME = SHAPE[0] * SHAPE[1]


def _stacks(writers, times, after, padding):
    """Each episode has frames of its own, so a last next state is in no other row."""
    episodes, places = times // EPISODE, (times % EPISODE + after)[..., None]
    places = places + torch.arange(1 - STACK, 1)
    is_padding = places < 0
    places = places.clamp(min=0) if padding == "same" else places
    numbers = (writers * 1000 + episodes)[..., None] * 100 + places + STACK
    noise = (numbers[..., None] * 7919 + torch.arange(FRAME)) ** 2 % 65_521
    frames = noise.to(torch.uint8)
    frames[..., :4] = (numbers[..., None] >> torch.arange(0, 32, 8)).to(torch.uint8)
    if padding == "zeros":
        frames[is_padding] = 0
    return frames.unflatten(-1, SHAPE)


def steps(writers, times, padding="same", n_steps=1):
    """`times` may be a count. The two broadcast to the batch's shape."""
    times = torch.arange(times) if isinstance(times, int) else torch.as_tensor(times)
    writers, times = (t.clone() for t in torch.broadcast_tensors(torch.as_tensor(writers), times))
    after = (EPISODE - times % EPISODE).clamp(max=n_steps)
    columns = {
        "writer": writers,
        "time": times,
        "episode": writers * 1000 + times // EPISODE,
        "pixels": _stacks(writers, times, 0, padding),
        "next": {
            "pixels": _stacks(writers, times, after, padding),
            "done": (times % EPISODE == EPISODE - 1)[..., None],
        },
    }
    return TensorDict(columns, times.shape)


def checked(data, **options):
    """The rows' times, having checked each of their frames."""
    expected = steps(data["writer"], data["time"], **options)
    for key in ("pixels", ("next", "pixels")):
        assert torch.equal(data[key], expected[key]), f"{key} belongs to another row"
    return data["time"].tolist()


def frames_per_row(rb, frame=FRAME):
    return rb.stats()["heap_bytes"] / frame / len(rb)

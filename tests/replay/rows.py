"""Self-checking TensorDict rows: every column follows from the row's id."""

import torch
from tensordict import TensorDict


def batch(ids, width=3):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    observation = (ids % 4099)[..., None] + torch.arange(width, dtype=torch.float32)
    columns = {
        "id": ids.clone(),
        "observation": observation,
        "next": {"observation": -observation, "done": (ids % 2 == 1)[..., None]},
    }
    return TensorDict(columns, ids.shape)


def ids_in(data):
    """The rows' ids, having checked that each row is whole."""
    expected = batch(data["id"], data["observation"].shape[-1])
    for key, value in expected.items(True, True):
        assert torch.equal(data[key], value), f"{key} belongs to another row"
    return data["id"].tolist()


def counts_of(rb):
    """The part of `stats()` that TorchRL has too."""
    return {key: value for key, value in rb.stats().items() if key != "memory_bytes"}


def _bytes(tensor):
    as_integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(as_integers.get(tensor.element_size(), tensor.dtype)).numpy().tobytes()


def assert_same(ours, theirs):
    """Equal containers, dtypes, shapes and bytes."""
    assert type(ours) is type(theirs) or isinstance(theirs, torch.Tensor)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert _bytes(ours) == _bytes(theirs)
    elif isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert getattr(ours, "batch_size", None) == getattr(theirs, "batch_size", None)
        assert set(ours.keys()) == set(theirs.keys())
        for key in list(theirs.keys()):
            assert_same(ours.get(key), theirs.get(key))

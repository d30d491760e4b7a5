"""Self-checking rows of varying size: every column and every length follows from the row's id."""

import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack

RAGGED = ["tokens", "log_probs", "graph"]


def length_of(number):
    return number * 7 % 11


def row(number, **others):
    """Some have no tokens, some no edges, and some so many nodes that a draw borrows them."""
    tokens = number * 100 + torch.arange(length_of(number))
    graph = {
        "edges": number + torch.arange(2 * (number % 4)).view(2, -1 if number % 4 else 0),
        "nodes": torch.full((1 + number % 3 + 70 * (number % 5 == 4), 2), number / 2),
    }
    columns = {"id": number, "tokens": tokens, "log_probs": -tokens.float(), "graph": graph}
    return TensorDict(columns | others)


def rollouts(numbers, **others):
    """Each of `others` is a function of the id."""
    return lazy_stack([row(n, **{key: f(n) for key, f in others.items()}) for n in numbers])


def _unpadded(data, key, position, is_left):
    value, sizes = data[key][position], data["lengths", key][position].reshape(-1).tolist()
    for dim, size in enumerate(sizes):
        value = value.narrow(dim, value.shape[dim] - size if is_left else 0, size)
    return value


def ids_of(data, is_left=False):
    """The ids of a batch in any form, having checked that each row is whole."""
    ids, is_padded = data["id"].tolist(), "lengths" in data
    for position, number in enumerate(ids):
        for key, expected in row(number).exclude("id").items(True, True):
            if is_padded:
                found = _unpadded(data, key, position, is_left)
            elif isinstance(data, LazyStackedTensorDict):
                found = data[position][key]
            else:
                found = data[key].unbind()[position]
            assert found.dtype == expected.dtype
            assert torch.equal(found, expected), f"{key} belongs to another row than {number}"
    return ids

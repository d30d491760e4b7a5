"""A row's rank: one of its values, or a reduction of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trl_shared.ring import packed
from trl_shared.ring.growth import keys_of
from trl_shared.ring.limits import Ranking
from trl_shared.ring.schema import Schema, name_of_key

Ranks = NDArray[np.float64]

_DTYPES = {
    "bool",
    "bfloat16",
    *(f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)),
}
_REDUCTIONS: dict[str, Callable[[Ranks], Any]] = {
    "sum": lambda values: values.sum(1),
    "mean": lambda values: values.mean(1),
    "max": lambda values: values.max(1),
    "min": lambda values: values.min(1),
    "median": lambda values: np.quantile(values, 0.5, 1, method="lower"),  # as torch's is
}


def rank_column(schema: Schema, ranking: Ranking) -> int:
    """Raises `KeyError` or `TypeError` if the rows cannot be ranked."""
    found: dict[Any, int] = vars(schema).setdefault("_rank_columns", {})
    if (column := found.get(ranking)) is None:
        column = found[ranking] = _find(schema, ranking)
    return column


def _find(schema: Schema, ranking: Ranking) -> int:
    columns = {name_of_key(key): number for number, key in enumerate(keys_of(schema))}
    if (column := columns.get(ranking.key)) is None:
        raise KeyError(f"the rows have no {ranking.name} to rank them by; pass another rank_key")
    if schema.coded:
        raise TypeError(
            "a buffer with a TensorDictMaxValueWriter holds no text or ragged tensors, as the "
            "memory of such values is freed oldest first; leave them out"
        )
    if schema.columns[column].dtype not in _DTYPES or not schema.widths[column]:
        raise TypeError(f"{ranking.name} has no real numbers to rank by; pass another rank_key")
    return column


def ranks_of(schema: Schema, ranking: Ranking, address: int, count: int) -> Ranks:
    """`address` holds `count` rows of the rank's column."""
    column = rank_column(schema, ranking)
    data: Any
    data, dtype = (
        packed.rows_at(address, count, schema.widths[column]),
        schema.columns[column].dtype,
    )
    if dtype == "bfloat16":
        data, dtype = (data.view(np.uint16).astype(np.uint32) << 16), "float32"
    values = data.view(dtype).astype(np.float64)
    ranks: Ranks = values[:, 0] if values.shape[1] == 1 else _REDUCTIONS[ranking.reduction](values)
    return ranks

"""The rows that the benchmark writes and samples."""

from dataclasses import dataclass

import numpy as np

EXTEND_ROWS = 40


@dataclass(frozen=True)
class Workload:
    name: str
    capacity: int
    batch_size: int
    observation: tuple[tuple[int, ...], str]
    action: tuple[tuple[int, ...], str]
    reward: str

    @property
    def columns(self) -> dict[tuple[str, ...], tuple[tuple[int, ...], str]]:
        return {
            ("observation",): self.observation,
            ("action",): self.action,
            ("next", "observation"): self.observation,
            ("next", "reward"): ((1,), self.reward),
            ("next", "done"): ((1,), "bool"),
        }

    @property
    def row_bytes(self) -> int:
        return sum(array.nbytes for array in self.rows(1).values())

    def rows(self, count: int) -> dict[tuple[str, ...], np.ndarray]:
        random = np.random.default_rng(0)
        return {
            key: random.integers(0, 2, (count, *shape), np.uint8).astype(dtype)
            for key, (shape, dtype) in self.columns.items()
        }


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small", 1_000_000, 256, ((17,), "float32"), ((6,), "float32"), "float32"),
        Workload("wide", 100_000, 256, ((200,), "float64"), ((38,), "int64"), "float64"),
        Workload("pixels", 20_000, 32, ((4, 84, 84), "uint8"), ((), "int64"), "float32"),
    )
}

"""Takes over what a shared buffer can use of a stock buffer's sampler and generator."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trl_shared.checkpoint.handle_record import EXPONENTS
from trl_shared.checkpoint.stock.source import Record, Stock
from trl_shared.ring.schema import MAX_PRIORITY
from trl_shared.runtime.arguments import real_number


def add_priorities(source: Stock, sampler: Record, masses: Callable[[Any], Any]) -> None:
    """`masses` reads the given cells of the sum tree."""
    exponents = [real_number(key, float(sampler[key]), 0, MAX_PRIORITY) for key in EXPONENTS]
    alpha, _, eps = source.handle["exponents"] = exponents
    if (largest := sampler["_max_priority"][0]) is not None:  # TorchRL lets it be NaN or infinite
        source.maximum = float(np.nan_to_num(float(largest), nan=1).clip(0, MAX_PRIORITY))
    source.counts["prioritized"] = 1
    if alpha:
        source.priorities = lambda at: np.nan_to_num(np.asarray(masses(at)) ** (1 / alpha) - eps)


def add_generator(source: Stock, state: torch.Tensor) -> None:
    try:
        source.handle["rng"] = torch.Generator().set_state(state).get_state()
    except RuntimeError:
        leave_out("generator, which is not one for the CPU")


def leave_out(part: str = "sampler, which a shared buffer cannot use") -> None:
    warnings.warn(
        f"this checkpoint's rows are loaded without the state of its {part}", stacklevel=2
    )

"""Keeps one draw under way in the extension, while its caller uses the one before."""

from collections.abc import Callable
from typing import Any

import torch

from trl_shared._native import core
from trl_shared.ring.sampler_index import DrawOptions, SamplerIndex, SamplerParams
from trl_shared.rows.fast_paths import DRAW_TOOLS
from trl_shared.rows.output import TensorOutput
from trl_shared.runtime.tasks import outcome_of

# Waits for a draw that has begun, and returns it; or None if it must be made in the usual way.
Finish = Callable[[], Any]


class DrawAhead:
    def __init__(self) -> None:
        self.is_used = False
        self._next: tuple[object, Finish | None] = None, None

    def take(self, kind: object, begin: Callable[[], Finish | None]) -> Any:
        """The draw that is under way, if it is of this kind, or else a new one. Begins the next."""
        kind = kind, torch.is_inference_mode_enabled()  # its tensors are made beforehand
        (begun, finish), self._next = self._next, (None, None)
        finish = finish if finish and begun == kind else begin()
        self.is_used = finish is not None
        if finish is None or (drawn := finish()) is None:
            return None
        self._next = kind, begin()
        return drawn


def begin_draw(
    ring: Any, template: Any, count: int, generator: torch.Generator | None
) -> Finish | None:
    begun = ring.native.draw(DRAW_TOOLS, template, count, generator, False, True)
    return begun and (lambda: begun[0] if outcome_of(begun[1]) == core.DONE else None)


def begin_sample(
    index: SamplerIndex,
    params: SamplerParams,
    seed: int,
    output: TensorOutput,
    options: DrawOptions,
) -> Finish | None:
    finish = index.begin(params, output.slices, seed, output, options)
    return finish and (lambda: output.drawn(output.slices) if finish() else None)

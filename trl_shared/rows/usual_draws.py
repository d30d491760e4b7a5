"""The fast paths of `sample`, which also label and count their batch.

Each gives None if it cannot, and has then taken no rows. The engine does the rest, and raises.
"""

from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from trl_shared.layout.forms import STACK
from trl_shared.layout.layout import LABELS, WEIGHT
from trl_shared.ring.errors import NoRows, Outgrown
from trl_shared.ring.sampler_index import COUNTED, UNIFORM, Output, SamplerIndex, SamplerParams
from trl_shared.rows.ahead import begin_draw
from trl_shared.rows.fast_paths import DRAW_TOOLS
from trl_shared.rows.output import TemplateOutput, TensorOutput
from trl_shared.rows.rows import Rows
from trl_shared.rows.tensordict_private import entries
from trl_shared.tensors.allocators import new_tensor, remember


@torch.compiler.disable
def try_draw(
    rows: Rows, count: int, generator: Generator | None, keys: Any = (), is_counted: bool = True
) -> Any:
    """Uniform rows. With a tuple of `keys`, it gives a flat dict of only those."""
    ring: Any = rows.store
    if (template := rows._templates.get((count, keys) if keys else count, False)) is False:
        if not (rows.known_layout if ring.is_local else rows._layout):
            return None
        template = _new_template(rows, count, keys)
    if not ring.is_local:
        is_usual = is_counted and not (keys or rows.thread.ahead)
        return _try_remote(rows, template, count, generator) if is_usual else None
    if template is None:
        is_usual = ring.is_unlimited and is_counted and not keys
        return _try_ragged(rows, count, generator) if is_usual else None
    if not ring.is_unlimited:
        return _try_limited(ring, template, count, generator, is_counted)
    if ahead := rows.thread.ahead:
        begin = partial(begin_draw, ring, template, count, generator)
        if (data := ahead.take((rows._layout, count, keys), begin)) is not None and is_counted:
            ring.count_sample(count)
        return data
    return ring.native.draw(DRAW_TOOLS, template, count, generator, is_counted)


@torch.compiler.disable
def try_draw_by_priority(
    rows: Rows,
    count: int,
    generator: Generator | None,
    index: SamplerIndex,
    params: SamplerParams,
    dtype: torch.dtype,
) -> Any:
    """Its weights have that dtype."""
    if not rows.store.is_unlimited or len(rows.store.rings) > 1 or rows.thread.ahead:
        return None
    if (template := rows._templates.get(count, False)) is False:
        template = _new_template(rows, count)
    if template is None:
        return None
    output = TemplateOutput(rows.layout.schema, template, weights := new_tensor((count,), dtype))
    if not _try_index(rows, count, generator, index, params, output):
        return None
    entries(output.batch)[WEIGHT] = weights
    return output.batch


def _new_template(rows: Rows, count: int, keys: Any = ()) -> Any:
    templates = rows._templates  # before the layout, which `refresh` replaces first
    template = rows.layout.batch_template((count,), rows.pool, len(LABELS), keys)
    remember(templates, (count, keys) if keys else count, template)
    return template


def _try_index(
    rows: Rows,
    count: int,
    generator: Generator | None,
    index: SamplerIndex,
    params: SamplerParams,
    output: Output,
) -> int:
    try:
        return index.draw(params, count, rows.seed(generator), output, COUNTED)
    except NoRows:
        return 0
    except Outgrown:
        rows.refresh()
        return 0


def _try_remote(rows: Rows, template: Any, count: int, generator: Generator | None) -> Any:
    layout, store, index = rows.layout, rows.store, rows.uniform_index
    if index is None or len(store.rings) > 1:
        return None
    if template and store.is_unlimited:  # a queue may give fewer rows than were asked for
        filled = TemplateOutput(layout.schema, template)
        return filled.batch if _try_index(rows, count, generator, index, UNIFORM, filled) else None
    if not _is_one_tensordict(rows) or rows.builds_before_claim():
        return None
    output = TensorOutput(layout, (count,), UNIFORM, None, rows.pool)
    if not (count := _try_index(rows, count, generator, index, UNIFORM, output)):
        return None
    tensors, slots, generations, _, _ = output.drawn(count)
    return _labelled(rows.build(tensors, slots), slots, generations)


def _try_ragged(rows: Rows, count: int, generator: Generator | None) -> Any:
    if not (rows.layout.root.is_ragged and _is_one_tensordict(rows)):
        return None
    try:
        drawn = rows.draw(count, generator, rows.pool)
    except NoRows:
        return None
    rows.store.count_sample(count)
    return _labelled(*drawn)


def _try_limited(
    ring: Any, template: Any, count: int, generator: Generator | None, is_counted: bool
) -> Any:
    """The extension claims a queue's rows. Under a rate limit, the caller claims and counts."""
    if not ring.is_queue:
        return (
            None if is_counted else ring.native.draw(DRAW_TOOLS, template, count, generator, False)
        )
    if is_counted and not ring.readonly:
        return ring.native.draw(DRAW_TOOLS, template, count, ring.limit.uses, True)
    return None


def _is_one_tensordict(rows: Rows) -> bool:
    """Whether a batch is a plain TensorDict of one dimension."""
    layout = rows.layout
    is_stack = layout.root.is_ragged and rows.form.kind == STACK
    return layout.is_tensordict and not (is_stack or layout.lanes or layout.batch_shape)


def _labelled(data: Any, *labels: Tensor) -> Any:
    entries(data).update(zip(LABELS, labels, strict=True))
    return data

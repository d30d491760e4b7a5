"""Chooses how a buffer's sample unit is carried out."""

from typing import Any

from torchrl.data.replay_buffers import Sequence, SubgoalTriplet, Transition

from trl_shared.replay.units.custom import Checked
from trl_shared.replay.units.expansion import Expansion
from trl_shared.replay.units.n_step import NStep, Returns
from trl_shared.replay.units.sequences import Sequences, Triplets

_EXPANSIONS: dict[Any, Any] = {Sequence: Sequences, SubgoalTriplet: Triplets, NStep: Returns}


def expansion_of(unit: Any) -> Expansion | None:
    """A subclass counts as its base class, unless it has an `expand` of its own."""
    if unit is None or type(unit).expand is Transition.expand:
        return None
    known = (ours for cls, ours in _EXPANSIONS.items() if type(unit).expand is cls.expand)
    expansion: Expansion = next(known, Checked)(unit)
    return expansion


def has_anchors(unit: Any) -> bool:
    """Whether its rows' errors go to the priority of their anchor."""
    return isinstance(unit, Sequence | SubgoalTriplet)

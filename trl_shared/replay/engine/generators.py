"""Random streams that no two handles or threads have in common (G6)."""

import hashlib

import torch

from trl_shared.ring.interface import Store
from trl_shared.tensors.allocators import new_integers


def from_text(text: str) -> torch.Generator:
    digest = hashlib.sha256(text.encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def distinct(store: Store, seed: int) -> torch.Generator:
    return from_text(f"{seed} {store.new_seed()}")


def split(generator: torch.Generator | None) -> torch.Generator:
    """A stream for another thread, so that a seeded run does not depend on who draws first.

    It goes on from `generator`, which jumps elsewhere.
    """
    if generator is None:
        return _seeded_from(None)
    other: torch.Generator = generator.clone_state()
    generator.set_state(_seeded_from(generator).get_state())
    return other


def _seeded_from(generator: torch.Generator | None) -> torch.Generator:
    return torch.Generator().manual_seed(int(new_integers(1).random_(generator=generator)))

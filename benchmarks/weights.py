"""A learner's weights on their way to an actor."""

import multiprocessing
from functools import partial

from torch import nn

from benchmarks import measure
from benchmarks.report import Table
from trl_shared.hogwild import SharedParameters

NETWORKS = {"small": (4, 64, 64, 2), "medium": (200, 256, 256, 38), "large": (1024, 1024, 1024, 18)}


def _network(widths: tuple[int, ...]) -> nn.Module:
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def _measure(widths: tuple[int, ...], seconds: float) -> tuple[dict[str, float], float]:
    learner, actor = _network(widths), _network(widths)
    weights = SharedParameters(learner)

    def ours() -> None:
        weights.publish(learner)
        weights.pull(actor)

    def copy() -> None:
        actor.load_state_dict(learner.state_dict())

    with multiprocessing.get_context("fork").Manager() as manager:
        shared = manager.dict()

        def managed() -> None:
            shared["weights"] = learner.state_dict()
            actor.load_state_dict(shared["weights"])

        calls = {"SharedParameters": ours, "Manager dict": managed, "one private copy": copy}
        times = measure.medians(calls, seconds)
    return times, measure.medians({"pull": partial(weights.pull, actor)}, seconds / 5)["pull"]


def run(seconds: float) -> tuple[Table, Table]:
    """The times of a publish and its pull, and of a pull when nothing has changed."""
    results = {name: _measure(widths, seconds) for name, widths in NETWORKS.items()}
    return (
        {f"publish and pull {name}": times for name, (times, _) in results.items()},
        {name: {"median µs": idle} for name, (_, idle) in results.items()},
    )

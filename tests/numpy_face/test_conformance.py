"""The tests of the torch face again, with the rows going in and out as NumPy arrays."""

import functools

import pytest

from tests.numpy_face.through_numpy import ThroughNumpy
from tests.replay import test_conformance, test_dedup, test_late_columns, test_limits, test_ragged
from tests.replay.samplers import test_priorities
from tests.replay.test_limits import stuck  # noqa: F401
from tests.rpc.over_the_network import awaits_a_reply, sleeps_between_polls
from tests.rpc.test_conformance import servers, use_threads_for_processes  # noqa: F401
from trl_shared import SharedReplayBuffer

# These are about what only a TensorDict can say, such as a batch size, or about TorchRL's parts.
TORCH_ONLY = """
    agents_whose_observations_differ_in_size
    batch_size_does_not_come_from_a_missing_value
    cuda_in_and_pinned_out
    environments_in_lanes
    every_public_name_is_covered_here
    jagged_batches_share_no_memory
    late_column_that_cannot_be_ragged_is_refused
    lazy_stack_or_nested_tensor_needs_no_keyword
    queue_is_read_under_torch_compile
    queue_keeps_rows_that_cannot_be_padded
    refusals_name_their_remedy
    rows_with_batch_dimensions_of_their_own
    sample_carries_index_and_generation
    scorers_lazy_stack_is_a_patch
    swapping_parts
    update_takes_some_keys_of_a_lazy_stack
""".split()  # noqa: SIM905


def through_numpy(make, *arguments, **options):
    rb = make(*arguments, **options)
    rb.__class__ = ThroughNumpy
    return rb


@pytest.fixture(params=["local", "remote", pytest.param("shards", marks=pytest.mark.slow)])
def make(request, monkeypatch):
    if request.param == "local":
        return functools.partial(through_numpy, SharedReplayBuffer)
    if request.node.get_closest_marker("local_only"):
        pytest.skip("it cannot apply to a remote buffer")
    shards = 1 + (request.param == "shards")
    if shards > 1:
        use_threads_for_processes(monkeypatch)
        waits = sleeps_between_polls
    else:
        waits = awaits_a_reply
    monkeypatch.setattr(request.cls.module, "is_asleep_on_a_futex", waits, raising=False)
    return functools.partial(through_numpy, request.getfixturevalue("servers").make, shards=shards)


class Again:
    """A subclass has the tests of `module` on the NumPy face."""

    def __init_subclass__(cls, module):
        cls.module, cls.pytestmark = module, getattr(module, "pytestmark", [])
        for name, test in vars(module).items():
            marks = {mark.name for mark in getattr(test, "pytestmark", [])}
            if name.startswith("test_") and "slow" not in marks and name[5:] not in TORCH_ONLY:
                setattr(cls, name, staticmethod(test))

    @pytest.fixture(autouse=True)
    def _buffers(self, monkeypatch):
        made = functools.partial(through_numpy, SharedReplayBuffer)
        monkeypatch.setattr(self.module, "SharedReplayBuffer", made, raising=False)


class TestMethods(Again, module=test_conformance):
    pass


class TestDedup(Again, module=test_dedup):
    pass


class TestLateColumns(Again, module=test_late_columns):
    pass


class TestLimits(Again, module=test_limits):
    pass


class TestPriorities(Again, module=test_priorities):
    pass


class TestRagged(Again, module=test_ragged):
    pass

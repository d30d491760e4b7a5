from tests.ring.rows import make_ring
from trl_shared.net.server.index_pool import IndexPool
from trl_shared.ring.sampler_index import SamplerParams


def test_client_that_changes_alpha_takes_along_only_an_index_of_its_own():
    pool = IndexPool(make_ring(8))

    def index_of(who, alpha):
        return pool.get(who, True, None, SamplerParams(alpha=alpha))

    shared = index_of("first", 0.5)
    assert index_of("second", 0.5) is shared
    own = index_of("second", 0.6)
    assert own is not shared
    assert index_of("second", 0.7) is own
    assert index_of("first", 0.5) is shared

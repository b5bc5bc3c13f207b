import attrs
import pytest

import targets
from genericfunc import Target


@pytest.fixture(params=[pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "opencl")])
def gpu(request):
    """The current target. It has a card's limits, since a device with two cores would never split work."""
    measured = targets.facts(request.param)
    most = min(measured.max_shared_memory_per_block, 48 << 10)
    like_a_card = attrs.evolve(measured, cores=132, max_shared_memory_per_block=most)
    with Target(request.param) as target, targets.get_facts.scoped(request.param, lambda _: like_a_card):
        yield target

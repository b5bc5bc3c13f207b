import itertools
import random

import pytest

from topi.graph.runtime.arena import Block, pack


def network(rng):
    """Lifetimes like a network's: most arrays die at once, and some are kept for a skip connection."""
    lives = (rng.choice([1, 1, 1, 1, 2, 3, rng.randrange(4, 30)]) for _ in range(120))
    return [Block(64 * rng.choice([1, 4, 16, 16, 64]), at, at + life) for at, life in enumerate(lives)]


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_live_at_once_never_overlap_and_waste_little(seed):
    blocks = network(random.Random(seed))
    offsets, nbytes, live = pack(blocks)
    for (a, here), (b, there) in itertools.combinations(zip(blocks, offsets, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert here + a.nbytes <= there or there + b.nbytes <= here
    assert live == max(
        sum(each.nbytes for each in blocks if each.first <= at <= each.last) for at in range(150)
    )
    assert live <= nbytes <= 1.15 * live


def test_no_blocks_need_no_arena():
    assert pack([]) == ((), 0, 0)

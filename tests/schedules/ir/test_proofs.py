"""The simplifier and the prover: sound on random expressions, and strong enough for what schedules make."""

import functools
import random

import numpy as np
import pytest

from schedules import te
from schedules.ir.expr import Call, Const, walk
from schedules.ir.operations import OPERATIONS
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import as_index, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier

n, i, j, k = VARIABLES = [te.var(name) for name in "nijk"]


class Place:
    """Random loops and assumptions, with a list of the points inside them."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        grids = np.meshgrid(np.arange(-2, 8), *[np.arange(-4, 10)] * 3)
        self.points = {variable: grid.ravel() for variable, grid in zip(VARIABLES, grids, strict=True)}
        self.ranges = Ranges()
        for place, variable in enumerate(VARIABLES):
            outer = rng.choice(VARIABLES[:place] or [convert(3)])
            if rng.random() < 0.15:
                self.assume(self.condition(1))
            if rng.random() < 0.1:
                continue
            start = convert(rng.choice([0, 0, 0, 0, 1, -3, outer]))
            stop = convert(
                rng.choice([2, 4, 8, outer, outer + 2, (outer + 3) // 2, te.minimum(4, 9 - outer)])
            )
            self.ranges = self.ranges.within(variable, start, stop)
            self.keep((start <= variable) & (variable < stop))
        for _ in range(rng.choice([0, 0, 1, 2])):
            self.assume(self.condition(1))

    def assume(self, condition):
        self.ranges = self.ranges.assuming(condition)
        self.keep(condition)

    def keep(self, condition):
        kept = self.values(condition)
        self.points = {variable: values[kept] for variable, values in self.points.items()}

    def values(self, root):
        done = dict(self.points)
        with np.errstate(all="ignore"):
            for node in walk(root, skip=done.__contains__):
                operands = [done[each] for each in node.operands]
                match node:
                    case Const(value):
                        done[node] = np.full(len(self.points[n]), value)
                    case Call("select"):
                        done[node] = np.where(*operands)
                    case Call("cast"):
                        done[node] = operands[0].astype("int64" if node.dtype == "index" else node.dtype)
                    case Call(op):
                        done[node] = OPERATIONS[op].meaning(*operands)
        return done[root]

    def index(self, depth):
        rng = self.random
        if depth <= 0:
            return rng.choice(VARIABLES) if rng.random() < 0.75 else convert(rng.randint(-4, 8))
        a, b = self.index(depth - 1), self.index(depth - rng.randint(1, 3))
        d = rng.choice([2, 3, 4, 4, 8, -2, n, n + 3, 2 * n, b])
        forms = [
            *(lambda: a + b, lambda: a - b, lambda: a * b, lambda: a * d + b, lambda: -a, lambda: abs(a)),
            *(lambda: a // d, lambda: a % d, lambda: (a * 4 + b) // d, lambda: (a * n + b) % d),
            *(lambda: a // d * d + a % d + b, lambda: te.truncdiv(a, d), lambda: te.truncmod(a, d)),
            *(lambda: te.minimum(a, b), lambda: te.maximum(a, b), lambda: a & b),
            lambda: te.if_then_else(self.condition(depth - 1), a, b),
            lambda: as_index(te.maximum((a * 50).astype("int8") // 3, b.astype("uint8")) % 7, "It"),
        ]
        return rng.choice(forms)()

    def condition(self, depth):
        rng = self.random
        a, b = self.index(depth), self.index(depth - 1)
        simple = rng.choice([a < b, a <= b, a > b, a >= b, a == b, a != b])
        if rng.random() < 0.75:
            return simple
        other = self.condition(depth - 1)
        return rng.choice([simple & other, simple | other, ~(simple | other), ~(simple & other)])


def places(batch):
    return (place for place in map(Place, range(batch * 60, batch * 60 + 60)) if len(place.points[n]))


@pytest.mark.parametrize("batch", range(4))
def test_simplifying_keeps_every_value(batch):
    for place in places(batch):
        simplify = Simplifier(place.ranges)
        for before in (*(place.index(depth) for depth in (1, 2, 2, 3, 3)), place.condition(2)):
            after = simplify(before)
            assert np.array_equal(place.values(before), place.values(after)), f"{before} became {after}"


@pytest.mark.parametrize("batch", range(4, 8))
def test_what_is_proved_is_true(batch):
    for place in places(batch):
        for value in (place.index(depth) for depth in (1, 1, 2, 2, 3)):
            found = place.values(value)
            least, most = int(found.min()), int(found.max())
            low, high = place.ranges.interval(value)
            assert low <= least and most <= high, value
            # The false claims that are nearest to being true.
            assert not place.ranges.is_nonnegative(value - least - 1), value
            assert not place.ranges.is_nonnegative(most - 1 - value), value
        condition = place.condition(1)
        verdict = place.ranges.decide(condition)
        assert verdict is None or (place.values(condition) == verdict).all(), condition


TILED = Ranges().within(i, 0, (n + 3) // 4).within(j, 0, 4).within(k, 0, n)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((i * 4 + j) // 4, i),
        ((i * 4 + j) % 4, j),
        ((i * 4 + j) // 8, i // 2),
        ((i * n + k) // n, i),
        ((i * n + k) % n, k),
        (i // 3 * 3 + i % 3, i),
        (i // 2 // 3, i // 6),
        (te.truncdiv(i, 2), i // 2),
        (te.minimum(k, n - 1), k),
        (abs(-j), j),
        (te.if_then_else(i * 4 < n, j, k), j),
        ((i + 1) * (i - 1) - i * i, convert(-1)),
    ],
    ids=repr,
)
def test_the_indices_of_split_and_fused_loops_simplify(before, after):
    assert Simplifier(TILED)(before) is after


def test_a_guard_proves_a_tail_safe():
    assert TILED.decide(i * 4 + j < n) is None
    assert TILED.assuming(i * 4 + 3 < n).decide(i * 4 + j < n) is True


def test_arithmetic_on_data_is_left_as_written():
    x = te.placeholder((4,))
    value = x[j] + 1 - x[j]
    assert Simplifier(TILED)(value) is value


def test_a_product_of_elements_has_one_normal_form():
    a, b = (as_index(te.placeholder((4,), "int32", name)[j], name) for name in "ab")
    assert Polynomial.of(a * b) == Polynomial.of(b * a)


def test_facts_that_refer_to_each_other_do_not_loop():
    ranges = Ranges().assuming(i <= j).within(i, j - 2, 9)
    assert ranges.interval(i)[1] == 8


def test_shared_operands_are_bounded_once():
    value = functools.reduce(lambda x, _: x * x, range(35), te.placeholder((), "uint8")())
    assert Ranges().interval(as_index(value, "It")) == (0, 255)


def test_deep_expressions_need_no_recursion():
    value = functools.reduce(lambda x, _: te.maximum(x + j, k) // 2, range(400), i)
    assert Simplifier(TILED)(value).variables == {i, j, k}


def test_a_fused_index_is_found_again_after_a_division_took_its_slowest_digit():
    n, p = te.var("n"), te.var("p")
    simplify = Simplifier(Ranges().assuming(n > 0).within(p, 0, 32 * n))
    slow, middle, fast = p // n // 8, p // n % 8, p % n
    assert simplify(2 * n * slow + (n * middle + fast) // 4) is simplify(p // 4)
    assert simplify((n * middle + fast) % 4) is simplify(p % 4)


@pytest.mark.parametrize(("height", "width", "run"), [(18, 25, 2), (6, 5, 6), (8, 9, 4), (10, 56, 4)])
def test_a_tile_of_fused_axes_is_found_again_from_their_indices(height, width, run):
    tile, lane = te.var("tile"), te.var("lane")
    simplify = Simplifier(Ranges().within(tile, 0, 1000).within(lane, 0, run))
    p = tile * run + lane
    image, within = p // width // height, p // width % height * width + p % width
    assert simplify(image * height * width + within) is simplify(p)
    assert simplify(image * (height * width // run) + within // run) is tile
    assert simplify(within % run) is lane


def test_a_quotient_is_found_again_from_its_two_parts():
    p, simplify = te.var("p"), Simplifier()
    assert simplify((p // 300 * 75 + p % 300 // 4) // 2) is simplify(p // 8)
    assert simplify(p % 300 % 4) is simplify(p % 4)


def test_digits_with_a_gap_between_them_stay_digits():
    t = te.var("t")
    simplify = Simplifier(Ranges().within(t, 0, 128))
    assert simplify((t // 32 * 32 + t // 8 % 4 * 4) // 32) is simplify(t // 32)


def test_what_is_proved_in_one_place_is_not_shared_with_another():
    outside = Ranges().within(i, 0, 10)
    low, high = outside.assuming(i < 5), outside.assuming(i >= 5)
    assert outside.assuming(i < 5) is low
    assert [int(Simplifier(ranges)(i // 5)) for ranges in (low, high, low)] == [0, 1, 0]
    assert outside.decide(i < 5) is None and Simplifier(outside)(i // 5) is i // 5
    assert Ranges().within(i, 0, 5).decide(i < 5) and Ranges().within(i, 0, 6).decide(i < 5) is None

"""Full tiles are parted from edge tiles, and a stencil's interior from its border."""

import operator
import re

import numpy as np
import pytest

import targets
from schedules import lower, te

SIZES = pytest.mark.parametrize("n", [127, te.var("n")], ids=["fixed", "symbolic"])


def clamped(x, i, j):
    last = x.shape[0] - 1
    rows = x[te.maximum(i - 1, 0), j] + x[te.minimum(i + 1, last), j]
    return rows + x[i, te.maximum(j - 1, 0)] + x[i, te.minimum(j + 1, last)]


def padded(x, i, j):
    def at(p, q):
        return te.if_then_else(te.all(p >= 0, p < x.shape[0], q >= 0, q < x.shape[1]), x[p, q], 0)

    return at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1)


def vectorised(stage, i, j):
    stage.vectorize(j)


def tiled(stage, i, j):
    _, _, rows, columns = stage.tile(i, j, 4, 16)
    stage.unroll(rows)
    stage.vectorize(columns)


def on_threads(stage, i, j):
    blocks, threads = stage.split(j, 32)
    stage.bind(i, te.thread_axis("blockIdx.y"))
    stage.bind(blocks, te.thread_axis("blockIdx.x"))
    stage.bind(threads, te.thread_axis("threadIdx.x"))


def scheduled(element, arrange, n):
    x = te.placeholder((n, n), name="x")
    y = te.compute((n, n), lambda i, j: element(x, i, j), name="y")
    s = te.create_schedule(y)
    arrange(s[y], *y.op.axis)
    return s, [x, y]


def innermost_bodies(program):
    """The text inside each loop that holds no other."""
    pattern = r"^( *)for .*\n((?:\1 +(?! |for ).*\n)+)(?!\1 )"
    return [body for _, body in re.findall(pattern, f"{program}\n", re.MULTILINE)]


def is_plain(body):
    return not re.search("if|minimum|maximum", body)


@SIZES
@pytest.mark.parametrize("arrange", [vectorised, tiled])
def test_a_split_that_does_not_divide_leaves_full_vectors_unguarded(arrange, n):
    bodies = innermost_bodies(lower(*scheduled(lambda x, i, j: x[i, j] + 1, arrange, n), vector_bytes=32))
    assert is_plain(bodies[0])
    assert not is_plain(bodies[-1])


def test_a_split_that_divides_has_one_body():
    bodies = innermost_bodies(lower(*scheduled(lambda x, i, j: x[i, j] + 1, tiled, 128), vector_bytes=32))
    assert list(map(is_plain, bodies)) == [True]


@SIZES
@pytest.mark.parametrize("arrange", [lambda stage, i, j: None, tiled])
@pytest.mark.parametrize("stencil", [clamped, padded])
def test_a_stencils_interior_has_no_guard_and_no_clamp(stencil, arrange, n):
    bodies = innermost_bodies(lower(*scheduled(stencil, arrange, n), vector_bytes=32))
    assert any(is_plain(body) and body.count("x[") == 4 for body in bodies)
    assert len(bodies) <= 9


@SIZES
@pytest.mark.parametrize("stencil", [clamped, padded])
def test_along_a_vectorised_row_only_clamps_that_are_the_same_for_the_whole_row_remain(stencil, n):
    bodies = innermost_bodies(lower(*scheduled(stencil, vectorised, n), vector_bytes=32))
    bodies = [re.sub(r"m..imum\(i [-+] 1, [^()]*\)", "row", body) for body in bodies]
    assert any(is_plain(body) and body.count("x[") == 4 for body in bodies)


def test_loops_that_are_bound_to_threads_are_not_cut():
    text = str(lower(*scheduled(clamped, on_threads, 127)))
    assert text.count("in blockIdx.x(4)") == text.count("in blockIdx.y(127)") == 1


@pytest.mark.parametrize(("stencil", "mode"), [(clamped, "edge"), (padded, "constant")])
def test_the_parts_cover_every_size_and_write_nothing_else(stencil, mode):
    kernel = targets.build(*scheduled(stencil, tiled, te.var("n")), "cpu")
    for n in (1, 2, 3, 4, 5, 15, 16, 17, 18, 33, 50):
        x, room = np.arange(n * n, dtype="float32").reshape(n, n), np.full((n + 2, n), -1, "float32")
        kernel(x, room[1:-1])
        wide = np.pad(x, 1, mode)
        assert (room[1:-1] == wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]).all()
        assert (room[[0, -1]] == -1).all()


@pytest.mark.parametrize("compare", [operator.ne, operator.eq, operator.lt, operator.ge])
@pytest.mark.parametrize("n", [3, 40, te.var("n")], ids=["short", "long", "symbolic"])
def test_a_guarded_sum_keeps_the_terms_on_both_sides_of_a_point(compare, n):
    x, k = te.placeholder((n,), "int32", name="x"), te.reduce_axis((0, n))
    sums = [te.compute((), lambda at=at: te.sum(x[k], k, where=compare(k, at))) for at in (0, 1, 2, 38)]
    values = np.arange(1, 1 + (n if isinstance(n, int) else 50), dtype="int32")
    found = [np.zeros((), "int32") for _ in sums]
    targets.build(te.create_schedule(sums), [x, *sums], "cpu")(values, *found)
    assert found == [values[compare(np.arange(values.size), at)].sum() for at in (0, 1, 2, 38)]

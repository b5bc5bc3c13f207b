"""Reductions and contractions that topi does not ship, with no schedule from their author."""

import numpy as np
import pytest

import targets
from genericfunc import Target
from schedules import lower, schedule_auto, schedule_contraction, schedule_reduce, te
from schedules.ir.expr import evaluate
from tests.schedules.running import allocated, check

M, N, K = te.var("m"), te.var("n"), te.var("depth")
SIZES = {M: 19, N: 35, K: 13}, {M: 1, N: 70, K: 1}, {M: 3, N: 2, K: 0}
KINDS = [
    "cpu",
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.cuda),
]

first_least = te.comm_reducer(
    lambda a, b: tuple(
        te.if_then_else((a[1] < b[1]) | ((a[1] == b[1]) & (a[0] < b[0])), x, y)
        for x, y in zip(a, b, strict=True)
    ),
    lambda index, value: (te.const(2**31 - 1, index), te.const(np.inf, value)),
)


def pairwise(term, m=19, n=35, depth=13):
    a, b, k = (
        te.placeholder((m, depth), name="a"),
        te.placeholder((n, depth), name="b"),
        te.reduce_axis((0, depth)),
    )
    made = te.compute((m, n), lambda i, j: term(a[i, k], b[j, k], k), "pairs")
    return [a, b, *(made if isinstance(made, tuple) else [made])]


def distances(*sizes):
    return pairwise(lambda x, y, k: te.sum((x - y) * (x - y), k), *sizes)


def with_epilogue():
    a, b, squares = distances()
    return [a, b, te.compute(squares.shape, lambda i, j: te.maximum(squares[i, j] - 90, a[i, 0]), "margins")]


def grouped(groups=2, inputs=3, outputs=7):
    x = te.placeholder((2, groups * inputs, 21), name="x")
    w = te.placeholder((groups * outputs, inputs, 3), name="w")
    wide = te.compute(
        (2, groups * inputs, 23), lambda n, c, i: te.if_then_else(te.all(i > 0, i < 22), x[n, c, i - 1], 0)
    )
    c, r = te.reduce_axis((0, inputs)), te.reduce_axis((0, 3))
    y = te.compute(
        (2, groups, outputs, 21),
        lambda n, g, o, i: te.sum(abs(wide[n, g * inputs + c, i + r] - w[g * outputs + o, c, r]), [c, r]),
    )
    return [x, w, te.compute((2, groups * outputs, 21), lambda n, o, i: y[n, o // outputs, o % outputs, i])]


def rms_norm(m=5, n=301):
    """Without the root and the division, so that it is exact."""
    x, k = te.placeholder((m, n), name="x"), te.reduce_axis((0, n))
    squares = te.compute((m,), lambda i: te.sum(x[i, k] * x[i, k], k), "squares")
    return [x, te.compute((m, n), lambda i, j: x[i, j] * squares[i], "scaled")]


def centred(m=5, n=301):
    x, k, r = te.placeholder((m, n), name="x"), te.reduce_axis((0, n)), te.reduce_axis((0, n))
    top = te.compute((m,), lambda i: te.max(x[i, k], k), "top")
    total = te.compute((m,), lambda i: te.sum(abs(x[i, r] - top[i]), r), "total")
    return [x, te.compute((m, n), lambda i, j: (x[i, j] - top[i]) * total[i], "centred")]


def norms(shape, *axes):
    x = te.placeholder(shape, name="x")
    reduced = {axis: te.reduce_axis((0, shape[axis])) for axis in axes}

    def norm(*at):
        kept = iter(at)
        element = x(*(reduced[axis] if axis in reduced else next(kept) for axis in range(len(shape))))
        return te.sum(abs(element), list(reduced.values()))

    return [x, te.compute([size for axis, size in enumerate(shape) if axis not in axes], norm, "norms")]


def argmax():
    x, k = te.placeholder((7, 131), name="x"), te.reduce_axis((0, 131))
    return [x, *te.compute((7,), lambda i: first_least((k.astype("int32"), -x[i, k]), k), "best")]


CONTRACTIONS = {
    "distances": distances,
    "symbolic_distances": lambda: distances(M, N, K),
    "min_plus": lambda: pairwise(lambda x, y, k: te.min(x + y, k)),
    "nearest": lambda: pairwise(lambda x, y, k: first_least((k.astype("int32"), abs(x - y)), k)),
    "epilogue": with_epilogue,
    "grouped": grouped,
}
CASES = CONTRACTIONS | {
    "depthwise": lambda: grouped(5, 1, 1),
    "rms_norm": rms_norm,
    "symbolic_norm": lambda: rms_norm(M, N),
    "centred": centred,
    "argmax": argmax,
    "short_rows": lambda: norms((37, 9), 1),
    "long_rows": lambda: norms((2, 20011), 1),
    "column_norms": lambda: norms((301, 37), 0),
    "middle": lambda: norms((3, 41, 19), 1),
    "everything": lambda: norms((M, N), 0, 1),
}


def outputs_of(args):
    return [each for each in args if not isinstance(each.op, te.PlaceholderOp)]


def check_case(case, kind):
    args = CASES[case]()
    is_symbolic = any(not isinstance(size, int) for size in args[0].shape)
    with Target(kind):
        return check(schedule_auto(outputs_of(args)), args, None, *(SIZES if is_symbolic else ()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_the_schedule_gives_what_the_definition_does(case, kind):
    check_case(case, kind)


def lowered(schedule, args, spec):
    with Target(spec):
        return lower(schedule(outputs_of(args)), args)


@pytest.mark.parametrize("spec", ["cpu", "cuda -arch=sm_80"])
@pytest.mark.parametrize("define", [rms_norm, centred])
@pytest.mark.parametrize("sizes", [(501, 301), (M, N)], ids=str)
def test_a_chain_of_reductions_is_one_kernel(define, sizes, spec):
    assert len(lowered(schedule_reduce, define(*sizes), spec).kernels) == 1


@pytest.mark.parametrize("case", CONTRACTIONS)
def test_a_gpu_takes_any_contraction_through_shared_memory_in_one_kernel(case):
    program = lowered(schedule_contraction, CASES[case](), "cuda -arch=sm_80")
    assert sum(each.scope == "shared" for each in allocated(program).values()) == 3  # With the results.

    def is_empty(sizes):  # Symbolic sizes choose among several kernels, and whether to cut the reduction.
        return any(evaluate(size, dict.fromkeys(size.variables, 4096)) == 0 for size in sizes)

    assert sum(not is_empty(kernel.extents) for kernel in program.kernels) == 1
    assert all(is_empty(buffer.shape) for buffer in program.temporaries)


@pytest.mark.parametrize("spec", ["cpu", "cuda -arch=sm_80"])
def test_work_after_a_contraction_is_fused_into_it(spec):
    kernels = lowered(schedule_contraction, with_epilogue(), spec).kernels
    labels = [each.label.partition(".")[0] for each in kernels]
    assert "margins" in labels and "pairs" not in labels


def spread_across(axis):
    """Sums along one axis of `a`, which are then spread along the other axis of `b`."""
    a, b, k = te.placeholder((40, 40), name="a"), te.placeholder((40, 40), name="b"), te.reduce_axis((0, 40))
    sums = te.compute((40,), lambda i: te.sum(a[i, k] if axis else a[k, i], k), "sums")
    return [a, b, te.compute(b.shape, lambda *at: b(*at) + sums[at[axis]], "spread")]


def pooled_into_planes():
    x, k = te.placeholder((10, 6, 32), name="x"), te.reduce_axis((0, 2))
    return [x, te.compute((32, 5, 6), lambda c, i, j: te.max(x[2 * i + k, j, c], k), "pooled")]


@pytest.mark.parametrize("define", [lambda: spread_across(0), lambda: spread_across(1), pooled_into_planes])
def test_a_result_that_lies_across_its_reduction_is_not_gathered(define):
    with Target("cpu"):
        source = check(schedule_auto(outputs_of(args := define())), args).source
    assert "gather" not in source and "_lanes[" not in source


def test_a_few_long_rows_are_shared_among_many_blocks():
    first, _ = lowered(schedule_reduce, norms((2, 10**6), 1), "cuda -arch=sm_80").kernels
    assert int(first.threads["blockIdx.x"]) > 100


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (2, 2), (16, 16)], ids=["dot", "small", "tiled"])
def test_very_many_tenths_add_up(kind, shape):
    length = 10**5 if shape == (16, 16) else 10**6
    a, b = (te.placeholder((max(shape, default=1), length)) for _ in range(2))
    k = te.reduce_axis((0, length))
    total = te.compute(shape, lambda *at: te.sum(a[at[0], k] * b[at[1], k] if at else a[0, k] * b[0, k], k))
    found = np.empty(shape, "float32")
    with Target(kind):
        kernel = targets.build(schedule_auto(total), [a, b, total])
    kernel(np.full(a.shape, 0.1, "float32"), np.ones(b.shape, "float32"), found)
    np.testing.assert_allclose(found, length / 10, rtol=1e-6)

"""A user's own intrinsics."""

import pytest

import targets
from schedules import DefinitionError, ScheduleError, lower, te
from tests.schedules.running import check, matmul, run

KINDS = [
    "cpu",
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
N, K = te.var("n"), te.var("depth")
ADD = "for (int i = 0; i < 8; i++) z[i * z_stride0] = x[i * x_stride0] + y[i * y_stride0]"
GEMV = """
for (int i = 0; i < 4; i++)
  for (int k = 0; k < 8; k++) z[i * z_stride0] += x[k * x_stride0] * y[k * y_stride0 + i * y_stride1];
"""


def add8(code=ADD + ";", dtype="float32", **options):
    x, y = te.placeholder((8,), dtype, "x"), te.placeholder((8,), dtype, "y")
    return te.intrinsic(te.compute((8,), lambda i: x[i] + y[i], "z"), code, "add8", **options)


def gemv():
    x, y, k = te.placeholder((8,), name="x"), te.placeholder((8, 4), name="y"), te.reduce_axis((0, 8))
    return te.intrinsic(te.compute((4,), lambda i: te.sum(x[k] * y[k, i], k), "z"), GEMV, "gemv")


def elementwise(n, intrinsic, kind="cpu", formula=lambda a, b, i: a[i] + b[i, 1], factor=8):
    a, b = te.placeholder((n,), name="a"), te.placeholder((n, 3), name="b")
    c = te.compute((n,), lambda i: formula(a, b, i), "c")
    s = te.create_schedule(c)
    outer, inner = s[c].split(c.op.axis[0], factor)
    s[c].parallel(outer) if kind == "cpu" else s[c].bind(outer, te.thread_axis("blockIdx.x"))
    s[c].tensorize(inner, intrinsic)
    return s, [a, b, c]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [24, 29, N], ids=str)
def test_whole_tiles_call_the_intrinsic_and_the_edge_keeps_its_loop(kind, n):
    s, args = elementwise(n, add8(ADD + " + MARK;", prelude="#define MARK 100"), kind)
    kernel = targets.build(s, args, kind)
    for size in (0, 5, 16, 29) if n is N else (n,):
        a, b, c = run(kernel, args, {N: size})
        assert list(c - a - b[:, 1]) == [100] * (size // 8 * 8) + [0] * (size % 8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "depth"), [(8, 16), (11, 21), (9, 700), (N, K)], ids=str)
def test_an_intrinsic_that_reduces_adds_to_what_is_there(kind, n, depth):
    *_, c = args = matmul(3, n, depth)
    s = te.create_schedule(c)
    (i, j), (k,) = c.op.axis, c.op.reduce_axis
    *_, inner, _ = s[c].tile(j, k, 4, 8)
    s[c].tensorize(inner, gemv())
    if kind != "cpu":
        s[c].bind(i, te.thread_axis("threadIdx.x"))
    kernel = check(s, args, kind, {N: 11, K: 21}, {N: 3, K: 0}, {N: 8, K: 300})
    assert kernel.source.count("gemv") >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_an_intrinsic_works_on_attached_stages(kind):
    _, b, c = args = matmul(3, 11, 21)
    s = te.create_schedule(c)
    tile = s.cache_write(c, "local")
    packed = s.cache_read(b, "local" if kind == "cpu" else "shared", [tile])
    outer, _ = s[c].split(c.op.axis[1], 4)
    s[tile].compute_at(s[c], outer)
    steps, terms = s[tile].split(tile.op.reduce_axis[0], 8)
    s[tile].reorder(steps, tile.op.axis[1], terms)
    s[tile].tensorize(tile.op.axis[1], gemv())
    s[packed].compute_at(s[tile], steps)
    if kind != "cpu":
        s[c].bind(c.op.axis[0], te.thread_axis("threadIdx.x"))
    assert check(s, args, kind).source.count("gemv") >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_two_kernels_share_an_intrinsic_and_its_prelude(kind):
    shared = add8(ADD + " + NOTHING;", prelude="enum { NOTHING };")
    a = te.placeholder((16,), name="a")
    b = te.compute((16,), lambda i: a[i] + a[15 - i], "b")
    c = te.compute((16,), lambda i: b[i] + a[i], "c")
    s = te.create_schedule(c)
    for each in (b, c):
        outer, inner = s[each].split(each.op.axis[0], 8)
        s[each].tensorize(inner, shared)
        s[each].parallel(outer) if kind == "cpu" else s[each].bind(outer, te.thread_axis("blockIdx.x"))
    check(s, [a, c], kind)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"factor": 4}, r"their lengths are \[4\], and its are \[8\]"),
        (
            {"formula": lambda a, b, i: a[i] * b[i, 0]},
            r"they have `a\[.*\] \* b.* where it has `x\[.*\] \+ y",
        ),
        ({"formula": lambda a, b, i: a[i] + 1}, r"they have `1.* where it has `y\["),
        ({"formula": lambda a, b, i: a[i // 2] + b[i, 0]}, r"does not move through memory as `x\["),
        ({"intrinsic": add8(dtype="float64")}, r"\(float32\) where it has .* \(float64\)"),
    ],
)
def test_loops_that_mean_something_else_are_refused_with_the_difference(options, reason):
    with pytest.raises(ScheduleError, match=f"In 'c', .*'i.inner' .* 'add8' does: .*{reason}"):
        lower(*elementwise(32, **{"intrinsic": add8(), **options}))


def test_a_stage_attached_inside_the_loops_is_refused():
    s, (a, b, c) = elementwise(32, add8())
    s[s.cache_read(a, "local", [c])].compute_at(s[c], s[c].leaf_iter_vars[-1])
    with pytest.raises(ScheduleError, match="more than one statement"):
        lower(s, [a, b, c])


def test_an_intrinsic_is_a_fixed_compute_with_names_that_c_takes():
    x, open_ = te.placeholder((8,), name="x"), te.placeholder((N,), name="x")
    for meaning, reason in [
        (x, "one tensor from te.compute"),
        (te.compute((N,), lambda i: open_[i], "z"), "fixed sizes"),
        (te.compute((8,), lambda i: x[i], "z.z"), "names that C accepts"),
        (te.compute((7,), lambda i: x[i] + x[i + 1], "z"), "read once"),
    ]:
        with pytest.raises(DefinitionError, match=reason):
            te.intrinsic(meaning, "")
    with pytest.raises(ScheduleError, match=r"takes a te\.intrinsic"):
        elementwise(32, "add8")

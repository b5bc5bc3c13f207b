"""compute_at, the caches, and the directives that go with them."""

import pytest

import targets
import topi
from genericfunc import Target
from schedules import ScheduleError, lower, te
from schedules.ir.loops import BARRIER, statements
from tests.conftest import GPUS
from tests.schedules.running import allocated, check, matmul

M, N, K = te.var("m"), te.var("n"), te.var("depth")
BLOCK_X, BLOCK_Y, X, Y = map(te.thread_axis, ("blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.y"))


def stencil(n, *, clamped=False):
    a = te.placeholder((n if clamped else n + 2,), name="a")
    b = te.compute(a.shape, lambda i: a[i] * 2, "b")
    if clamped:
        c = te.compute((n,), lambda i: b[te.maximum(i - 1, 0)] + b[i] + b[te.minimum(i + 1, n - 1)], "c")
    else:
        c = te.compute((n,), lambda i: b[i] + b[i + 1] + b[i + 2], "c")
    return te.create_schedule(c), a, b, c


def barriers(program):
    return sum(getattr(each, "value", None) is BARRIER.value for each in statements(program.kernels[0].body))


@pytest.mark.parametrize("n", [37, N], ids=str)
@pytest.mark.parametrize("clamped", [False, True])
@pytest.mark.parametrize(("factor", "length"), [(None, 3), (8, 10)])
def test_a_stencil_computes_its_tile_and_a_rim(n, clamped, factor, length):
    s, a, b, c = stencil(n, clamped=clamped)
    s[b].compute_at(s[c], s[c].split(c.op.axis[0], factor)[0] if factor else c.op.axis[0])
    assert allocated(lower(s, [a, c]))["b"].length == length
    check(s, [a, c], "cpu", {N: 1}, {N: 8}, {N: 29})


def test_splitting_a_loop_afterwards_keeps_its_stage_innermost():
    s, a, b, c = stencil(37)
    s[b].compute_at(s[c], c.op.axis[0])
    s[c].split(c.op.axis[0], 8)
    assert allocated(lower(s, [a, c]))["b"].length == 3
    check(s, [a, c], "cpu")


@pytest.mark.parametrize("shape", [(12, 101), (M, N)], ids=str)
def test_a_tile_of_fused_axes_does_not_compute_whole_rows(shape):
    a = te.placeholder(shape, name="a")
    b = te.compute(shape, lambda i, j: a[i, j] + 1, "b")
    c = te.compute(shape, lambda i, j: b[i, j] * 2, "c")
    s = te.create_schedule(c)
    s[b].compute_at(s[c], s[c].split(s[c].fuse(*c.op.axis), 8)[0])
    assert allocated(lower(s, [a, c]))["b"].length == 8
    check(s, [a, c], "cpu", {M: 5, N: 3}, {M: 3, N: 21})


@pytest.mark.parametrize("sizes", [(13, 21, 9), (M, N, K)], ids=str)
@pytest.mark.parametrize("is_double", [False, True])
def test_local_caches_hold_a_tile_of_constant_size(sizes, is_double):
    _, b, c = args = matmul(*sizes)
    s = te.create_schedule(c)
    tile = s.cache_write(c, "local")
    panel = s.cache_read(b, "local", [tile])
    s[tile].compute_at(s[c], s[c].tile(*c.op.axis, 4, 8)[1])
    steps, terms = s[tile].split(s[tile].op.reduce_axis[0], 2)
    s[tile].reorder(steps, terms, *s[tile].op.axis)
    s[tile].vectorize(s[tile].op.axis[1])
    s[panel].compute_at(s[tile], steps)
    if is_double:
        s[panel].double_buffer()
    buffers = allocated(lower(s, args))
    assert (buffers["c.local"].length, buffers["b.local"].length) == (32, 32 if is_double else 16)
    check(s, args, "cpu", {M: 5, N: 17, K: 7}, {M: 1, N: 1, K: 0})


@pytest.mark.parametrize("n", [11, N], ids=str)
def test_a_trip_that_is_skipped_still_fills_the_next_ones_buffer(n):
    a = te.placeholder((n,), name="a")
    b = te.compute((n,), lambda i: a[i] * 2, "b")
    c = te.compute((n,), lambda i: b[i] + 100, "c")
    d = te.compute((n,), lambda i: te.if_then_else(i >= 2, c[i - 2], 0) + c[i], "d")
    s = te.create_schedule(d)
    s[c].compute_at(s[d], d.op.axis[0])  # Its first region starts before its first element.
    s[b].compute_at(s[c], c.op.axis[0])
    s[b].double_buffer()
    check(s, [a, d], "cpu", {N: 9}, {N: 1})


def shared_matmul(*sizes, depth=8):
    """As TVM's tutorials write it."""
    return shared_tiles(*matmul(*sizes), depth)


def shared_tiles(a, b, c, depth):
    s = te.create_schedule(c.op)
    shared = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    local = [s.cache_read(each, "local", [c]) for each in shared]
    tile = s.cache_write(c, "local")
    by, bx, yi, xi = s[c].tile(*c.op.axis, 8, 8)
    ty, yi = s[c].split(yi, nparts=4)
    tx, xi = s[c].split(xi, nparts=4)
    s[c].reorder(by, bx, ty, tx, yi, xi)
    for axis, thread in ((by, BLOCK_Y), (bx, BLOCK_X), (ty, Y), (tx, X)):
        s[c].bind(axis, thread)
    s[tile].compute_at(s[c], tx)
    ko, ki = s[tile].split(s[tile].op.reduce_axis[0], factor=depth)
    s[tile].reorder(ko, ki, *s[tile].op.axis)
    for block, own in zip(shared, local, strict=True):
        s[block].compute_at(s[tile], ko)
        s[own].compute_at(s[tile], ki)
        for axis, thread in zip(s[block].op.axis, (Y, X), strict=True):
            s[block].bind(s[block].split(axis, nparts=4)[0], thread)
    return s, [a, b, c], shared


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("sizes", [(13, 21, 19), (M, N, K)], ids=str)
def test_tvms_matmul_through_shared_memory(kind, sizes):
    s, args, _ = shared_matmul(*sizes)
    check(s, args, kind, {M: 9, N: 17, K: 23}, {M: 1, N: 1, K: 0})


def test_a_shared_cache_covers_the_block_between_two_barriers_and_a_local_one_a_thread():
    program = lower(*shared_matmul(64, 64, 64)[:2])
    found = {name: (each.scope, each.length) for name, each in allocated(program).items()}
    assert (found["a.shared"], found["a.shared.local"]) == (("shared", 64), ("local", 2))
    assert barriers(program) == 2


@pytest.mark.parametrize("kind", GPUS)
def test_shared_caches_can_be_padded_and_double_buffered(kind):
    s, args, shared = shared_matmul(13, 21, 35)
    for each in shared:
        s[each].storage_align(each.op.axis[0], 4, 1)
        s[each].double_buffer()
    assert list(map(int, allocated(lower(s, args))["a.shared"].strides)) == [72, 9, 1]
    check(s, args, kind)


@pytest.mark.parametrize("kind", GPUS)
def test_threads_write_a_shared_cache_that_others_read(kind):
    s, a, b, c = stencil(N)
    tile = s.cache_write(b, "shared")
    s[b].compute_inline()
    block, thread = s[c].split(c.op.axis[0], 8)
    s[c].bind(block, BLOCK_X)
    s[c].bind(thread, X)
    s[tile].compute_at(s[c], thread)
    s[tile].bind(s[tile].split(s[tile].op.axis[0], 8)[1], X)
    program = lower(s, [a, c])
    assert allocated(program)["b.shared"].length == 10 and barriers(program)
    check(s, [a, c], kind, {N: 3}, {N: 29})


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("reader", ["fill", "reduction"])
def test_a_thread_with_no_result_of_its_own_still_computes_what_it_contributes(kind, reader):
    a, k = te.placeholder((6,), name="a"), te.reduce_axis((0, 6), "k")
    own = te.compute((6,), lambda i: a[i] * 2, "own")
    together = te.compute(
        (2,), lambda i: te.sum(own[k], k) if reader == "reduction" else own[i + 3], "together"
    )
    c = te.compute((1, 2), lambda i, j: together[j] + together[1 - j], "c")
    s = te.create_schedule(c)
    s[c].bind(c.op.axis[0], X)
    for each in (own, together):
        s[each].compute_at(s[c], c.op.axis[0])
    s[together].bind(k if reader == "reduction" else together.op.axis[0], X)
    check(s, [a, c], kind)


def row_sums(m, n):
    a, k = te.placeholder((m, n), name="a"), te.reduce_axis((0, n), "k")
    b = te.compute((m,), lambda i: te.sum(a[i, k], axis=k), "b")
    return te.create_schedule(b.op), a, b


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("sizes", [(7, 45), (M, N)], ids=str)
def test_tvms_reduction_across_threads(kind, sizes):
    s, a, b = row_sums(*sizes)
    _, ki = s[b].split(b.op.reduce_axis[0], factor=16)
    partial = s.rfactor(b, ki)
    xo, xi = s[b].split(s[b].op.axis[0], factor=4)
    s[b].bind(xo, BLOCK_X)
    s[b].bind(xi, Y)
    s[b].bind(s[b].op.reduce_axis[0], X)
    s[partial].compute_at(s[b], s[b].op.reduce_axis[0])
    s[b].set_store_predicate(X.var.equal(0))
    check(s, [a, b], kind, {M: 5, N: 3}, {M: 9, N: 50})


@pytest.mark.parametrize("lanes", [5, 16])
def test_spread_gives_each_lane_an_accumulator(lanes):
    s, a, b = row_sums(3, N)
    s[b].spread(s[b].split(b.op.reduce_axis[0], lanes)[1])
    assert allocated(lower(s, [a, b]))["b.total"].length == lanes
    check(s, [a, b], "cpu", {N: 0}, {N: 3}, {N: 1001})


def test_a_misplaced_stage_is_refused_with_the_legal_places():
    a, _, c = args = matmul(8, 8, 8)
    s = te.create_schedule(c)
    tile = s.cache_write(c, "local")
    copy = s.cache_read(a, "local", [tile])
    s[tile].compute_at(s[c], c.op.axis[0])
    s[copy].compute_at(s[c], c.op.axis[1])
    with pytest.raises(
        ScheduleError, match=r"(?s)'a.local' cannot be .* at 'j' of 'c'.*the root and i of 'c', i.c"
    ):
        lower(s, args)
    s[tile].compute_root()
    with pytest.raises(ScheduleError, match=r"legal places are the root and i.c of 'c.local'"):
        lower(s, args)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("options", "limit"),
    [("-arch=sm_86", "101,376"), ("-arch=sm_90 -max_shared_memory_per_block=49152", "49,152")],
)
def test_too_much_shared_memory_is_refused_with_the_limit(options, limit):
    s, args, _ = shared_matmul(64, 64, 4096, depth=2048)
    with pytest.raises(ScheduleError, match=f"131,072 bytes of shared memory.*{limit}"):
        targets.build(s, args, f"cuda {options}")


@pytest.mark.cuda
def test_a_block_may_have_more_shared_memory_than_can_be_declared():
    s, args, _ = shared_matmul(9, 11, 1500, depth=800)
    assert "extern __shared__" in check(s, args, "cuda").source


@pytest.mark.cuda
def test_large_tiles_are_launched_alike_the_long_way_the_short_way_and_from_a_graph():
    import cupy

    product = topi.operator(lambda a, b: topi.matmul(a, b), name="with_large_tiles")
    product.register_schedule("cuda")(lambda outs: shared_tiles(*outs[0].op.input_tensors, outs[0], 800)[0])
    a, b = cupy.ones((8, 800), "float32"), cupy.ones((800, 8), "float32")
    with Target("cuda"):
        module = topi.compile(topi.capture(lambda a, b: product(a, b), a, b))
    for function in (product, module):
        for _ in range(4):
            assert (function(a, b).get() == 800).all()


@pytest.mark.parametrize("spec", ["cpu", pytest.param("cuda -arch=sm_80", marks=pytest.mark.nvrtc)])
def test_too_much_stack_is_refused_with_the_limit(spec):
    s, a, b = row_sums(2, 1 << 24)
    s[s.cache_read(a, "local", [b])].compute_at(s[b], b.op.axis[0])
    if spec != "cpu":
        s[b].bind(b.op.axis[0], BLOCK_X)
    with pytest.raises(ScheduleError, match=r"67,108,\d+ bytes of stack.* the limit is \d"):
        targets.build(s, [a, b], spec)


def attached(s, b, c):
    s[b].compute_at(s[c], c.op.axis[0])
    return s[b]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, a, b, c: s[c].compute_at(s[b], b.op.axis[0]), "it is an output"),
        (lambda s, a, b, c: s[b].compute_at(c, c.op.axis[0]), r"takes a stage, schedule\[tensor\]"),
        (lambda s, a, b, c: s.cache_read(a, "sharde", [b]), "no scope 'sharde'.*shared"),
        (lambda s, a, b, c: s.cache_read(a, "local", [c]), "whose readers are b"),
        (lambda s, a, b, c: s[b].double_buffer(), "attach it to a loop"),
        (
            lambda s, a, b, c: (attached(s, b, c).double_buffer(), s[c].parallel(c.op.axis[0])),
            "a serial loop",
        ),
        (lambda s, a, b, c: attached(s, b, c).bind(b.op.axis[0], BLOCK_X), "cannot bind blockIdx.x"),
        (lambda s, a, b, c: s[b].storage_align(b.op.axis[0], 4, 4), "offset < factor"),
        (lambda s, a, b, c: s[c].spread(c.op.axis[0]), "must be of a reduction"),
    ],
)
def test_other_mistakes_say_what_is_legal(mistake, message):
    s, a, b, c = stencil(16)
    with pytest.raises(ScheduleError, match=message):
        mistake(s, a, b, c)
        lower(s, [a, c])


def test_a_padded_cache_of_whole_vectors_has_room_for_its_padding():
    a = te.placeholder((8, 64), name="a")
    b = te.compute(a.shape, lambda i, j: a[i, j] + 1, "b")
    c = te.compute(a.shape, lambda i, j: b[i, j] * 2, "c")
    s = te.create_schedule(c)
    s[b].compute_at(s[c], s[c].split(c.op.axis[0], 4)[0])
    s[b].storage_align(b.op.axis[0], 128, 0)
    for each in (b, c):
        s[each].vectorize(each.op.axis[1])
    lanes = targets.facts("cpu").vector_bytes // 4
    assert f"f32x{lanes} b[{(3 * 128 + 64) // lanes}];" in targets.build(s, [a, c], "cpu").source
    check(s, [a, c], "cpu")

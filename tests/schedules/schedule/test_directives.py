"""What each directive does to the printed loops, and what it says when it is misused."""

import pytest

from genericfunc import Error
from schedules import ScheduleError, lower, te

BLOCK, THREAD = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")


class Example:
    """``y = 2 * b``, where ``b = x + 1``; and the sums of the rows of `x`."""

    def __init__(self, shape=(4, 8)):
        x = self.x = te.placeholder(shape, name="x")
        b = self.b = te.compute(shape, lambda p, q: x[p, q] + 1, name="b")
        self.y = te.compute(shape, lambda i, j: b[i, j] * 2, name="y")
        k = self.k = te.reduce_axis((0, shape[1]))
        self.sums = te.compute(shape[:1], lambda r: te.sum(x[r, k], axis=k), name="sums")
        self.s = te.create_schedule([self.y, self.sums])
        self.stage, self.rows = self.s[self.y], self.s[self.sums]
        (self.i, self.j), (self.r,) = self.y.op.axis, self.sums.op.axis

    def text(self):
        return str(lower(self.s, [self.x, self.y, self.sums]))

    def loops(self):
        """The heads of the loops of `y`."""
        lines = map(str.strip, self.text().splitlines())
        return [line[4:-1] for line in lines if line.startswith(("for i", "for j"))]


def test_the_plain_schedule_prints_a_nest_for_each_stage():
    assert Example().text().splitlines() == [
        "def main(x: float32[4, 8], y: float32[4, 8], sums: float32[4]):",
        "    temporary b: float32[4, 8]",
        "    for p in range(4):",
        "        for q in range(8):",
        "            b[p * 8 + q] = x[p * 8 + q] + 1.0",
        "    for i in range(4):",
        "        for j in range(8):",
        "            y[i * 8 + j] = b[i * 8 + j] * 2.0",
        "    for r in range(4):",
        "        local sums.total: float32[]",
        "        sums.total[0] = 0.0",
        "        for k in range(8):",
        "            sums.total[0] = sums.total[0] + x[r * 8 + k]",
        "        sums[r] = sums.total[0]",
    ]


ARRANGEMENTS = {
    "split": (lambda e: e.stage.split(e.j, 4), "i in range(4); j.outer in range(2); j.inner in range(4)"),
    "split in parts": (
        lambda e: e.stage.split(e.j, nparts=4),
        "i in range(4); j.outer in range(4); j.inner in range(2)",
    ),
    "split by too much": (lambda e: e.stage.split(e.j, 100), "i in range(4); j.inner in range(8)"),
    "fuse": (lambda e: e.stage.fuse(e.i, e.j), "i.j.fused in range(32)"),
    "reorder": (lambda e: e.stage.reorder(e.j, e.i), "j in range(8); i in range(4)"),
    "reorder some": (
        lambda e: e.stage.reorder(e.stage.split(e.j, 4)[1], e.i),
        "j.inner in range(4); j.outer in range(2); i in range(4)",
    ),
    "tile": (
        lambda e: e.stage.tile(e.i, e.j, 2, 4),
        "i.outer in range(2); j.outer in range(2); i.inner in range(2); j.inner in range(4)",
    ),
    "parallel": (lambda e: e.stage.parallel(e.i), "i in parallel(4); j in range(8)"),
    "vectorize": (lambda e: e.stage.vectorize(e.j), "i in range(4); j in vectorized(8)"),
    "unroll": (lambda e: e.stage.unroll(e.j), "i in range(4); j in unrolled(8)"),
    "bind": (
        lambda e: (e.stage.bind(e.i, BLOCK), e.stage.bind(e.j, THREAD)),
        "i in blockIdx.x(4); j in threadIdx.x(8)",
    ),
}


@pytest.mark.parametrize(("directive", "loops"), ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_a_directive_arranges_the_loops(directive, loops):
    directive(example := Example())
    assert "; ".join(example.loops()) == loops


def test_fused_axes_leave_no_division_where_memory_is_walked_in_order():
    e = Example()
    e.stage.fuse(e.i, e.j)
    assert "y[i.j.fused] = b[i.j.fused] * 2.0" in e.text()


def test_fusing_nothing_gives_a_scalar_a_loop_to_bind():
    x = te.placeholder((), name="x")
    y = te.compute((), lambda: x() + 1, name="y")
    s = te.create_schedule(y)
    assert int(s[y].fuse().extent) == 1
    assert "y[0] = x[0] + 1.0" in str(lower(s, [x, y]))


def test_inlining_removes_the_temporary_and_compute_root_brings_it_back():
    e = Example()
    plain = e.text()
    e.s[e.b].compute_inline()
    assert "y[i * 8 + j] = (x[i * 8 + j] + 1.0) * 2.0" in e.text()
    assert "temporary" not in e.text()
    e.s[e.b].compute_root()
    assert e.text() == plain


@pytest.mark.parametrize(("factor_axis", "shape"), [(0, "2, 4"), (1, "4, 2"), (-1, "4, 2")])
def test_rfactor_makes_a_spatial_axis_of_a_reduction_loop(factor_axis, shape):
    e = Example()
    partial = e.s.rfactor(e.sums, e.rows.split(e.k, 2)[1], factor_axis)
    e.s[partial].parallel(partial.op.axis[factor_axis])
    assert f"temporary sums.rf: float32[{shape}]" in e.text()
    assert "for k.inner in parallel(2):" in e.text()


def then(*steps):
    return lambda e: [step(e) for step in steps]


MISTAKES = [
    (lambda e: e.stage.split(e.j), "either factor or nparts"),
    (lambda e: e.stage.split(e.j, 2, 2), "either factor or nparts"),
    (lambda e: e.stage.split(e.j, 0), "at least 1"),
    (lambda e: e.stage.split(e.j, nparts=-1), "at least 1"),
    (lambda e: e.stage.split(e.j, e.i), "cannot be split by `i`"),
    (lambda e: e.stage.split(e.j, 2.5), "must be an integer"),
    (lambda e: e.stage.split(e.r, 2), "another stage's.*loops of 'y' are i, j"),
    (lambda e: e.stage.split(0, 2), "loops of 'y' are i, j"),
    (then(*[lambda e: e.stage.split(e.j, 2)] * 2), "has been split or fused.* i, j.outer, j.inner"),
    (then(lambda e: e.stage.parallel(e.i), lambda e: e.stage.split(e.i, 2)), "parallel already"),
    (lambda e: e.s[e.x].split(e.i, 2), "'x' is not a te.compute"),
    (lambda e: e.stage.fuse(e.j, e.i), "adjacent loops"),
    (lambda e: e.stage.fuse(e.i, e.i), "adjacent loops"),
    (lambda e: e.stage.fuse(e.i, e.stage.split(e.j, 2)[1]), "adjacent loops"),
    (lambda e: e.stage.fuse([e.i, e.j]), r"not list.*\*"),
    (lambda e: e.rows.fuse(e.r, e.k), "reduction axis cannot be fused with a spatial"),
    (lambda e: e.stage.reorder(e.i, e.i), "one loop twice"),
    (lambda e: e.stage.reorder(e.i, e.r), "another stage's"),
    (lambda e: e.stage.reorder(e.y.op.axis), r"not tuple.*\*"),
    (lambda e: e.stage.tile(e.i, e.i, 2, 2), "two different loops"),
    (lambda e: e.stage.tile(e.i, e.j, 2, 0), "at least 1"),
    (lambda e: e.rows.parallel(e.k), "rfactor"),
    (lambda e: e.rows.vectorize(e.rows.split(e.k, 4)[1]), "rfactor"),
    (lambda e: e.rows.bind(e.k, te.thread_axis("blockIdx.x")), "rfactor"),
    (then(lambda e: e.stage.vectorize(e.i), lambda e: e.stage.vectorize(e.j)), "'i' is vectorized already"),
    (then(lambda e: e.stage.unroll(e.i), lambda e: e.stage.parallel(e.i)), "unrolled already"),
    (lambda e: (f := Example((4, te.var("n")))).stage.unroll(f.j), "`n` trips.*Split it"),
    (lambda e: (f := Example((4, 5000))).stage.unroll(f.j), "up to 1024"),
    (lambda e: e.stage.bind(e.i, "blockIdx.x"), "te.thread_axis"),
    (then(lambda e: e.stage.bind(e.i, BLOCK), lambda e: e.stage.bind(e.j, BLOCK)), "bound to 'i' already"),
    (lambda e: te.thread_axis("threadidx.x"), "threadIdx.x"),
    (lambda e: e.stage.compute_inline(), "it is an output"),
    (lambda e: e.s[e.x].compute_inline(), "not a te.compute"),
    (lambda e: e.s.rfactor(e.sums, e.r), r"reduction loop of 'sums' \(k\)"),
    (lambda e: e.s.rfactor(e.y, e.i), r"reduction loop of 'y' \(none\)"),
    (lambda e: e.s.rfactor(e.sums, e.k, 2), "between -2 and 1"),
    (lambda e: e.s.rfactor(e.sums, e.k, 0.5), "between -2 and 1"),
    (lambda e: e.s[Example().y], "not in this schedule, whose stages are b, y, sums"),
    (lambda e: e.s["y"], "not in this schedule"),
    (lambda e: te.create_schedule([]), "made for tensors"),
    (lambda e: lower(e.y, [e.x, e.y]), "te.create_schedule"),
    (lambda e: lower(e.s, [e.y, e.sums]), "input 'x' is read"),
    (lambda e: lower(e.s, [e.x, e.y]), "output 'sums' is not among"),
    (lambda e: lower(e.s, [e.x, e.x, e.y, e.sums]), "listed twice"),
    (lambda e: lower(e.s, [e.x, e.y, e.sums, 3]), "list of tensors"),
    (lambda e: lower(e.s, [e.x, e.y, e.sums, e.i]), "'i' is an axis"),
    (lambda e: lower(e.s, [e.x, e.y, e.sums, Example().y]), "not computed by this schedule"),
    (
        then(lambda e: e.s[e.b].compute_inline(), lambda e: lower(e.s, [e.x, e.b, e.y, e.sums])),
        "'b' is inlined.*compute_root",
    ),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_gets_a_short_error(mistake, message):
    with pytest.raises(Error, match=message) as caught:
        mistake(Example())
    assert isinstance(caught.value, ValueError | TypeError)
    assert len(str(caught.value)) < 300


def test_a_refused_tile_leaves_the_stage_as_it_was():
    e = Example()
    with pytest.raises(ScheduleError):
        e.stage.tile(e.i, e.j, 2, 0)
    assert e.loops() == Example().loops()


def test_a_reduction_cannot_be_inlined():
    e = Example()
    s = te.create_schedule(te.compute((4,), lambda i: e.sums[i] + 1))
    with pytest.raises(ScheduleError, match="it is a reduction"):
        s[e.sums].compute_inline()


def test_a_loop_of_varying_length_stays_inside_the_loop_that_it_depends_on():
    x = te.placeholder((8, 8), name="x")
    y = te.compute((8,), lambda i: te.sum(x[i, (k := te.reduce_axis((0, i)))], axis=k), name="y")
    s = te.create_schedule(y)
    with pytest.raises(ScheduleError, match="fixed length"):
        s.rfactor(y, y.op.reduce_axis[0])
    s[y].reorder(*y.op.reduce_axis, *y.op.axis)
    with pytest.raises(ScheduleError, match="must stay inside"):
        lower(s, [x, y])


def test_the_writes_of_a_scatter_keep_their_order():
    base, places = te.placeholder((8,)), te.placeholder((4, 4), "int32")
    y = te.scatter(base, (4, 4), lambda i, j: (places[i, j], i - j), name="y")
    stage = te.create_schedule(y)[y]
    i, j = stage.op.reduce_axis
    for mistake in (lambda: stage.reorder(j, i), lambda: stage.tile(i, j, 2, 2)):
        with pytest.raises(ScheduleError, match="order of 'y''s writes"):
            mistake()
    with pytest.raises(ScheduleError, match="taken in order") as caught:
        stage.parallel(i)
    assert "rfactor" not in str(caught.value)


def test_a_refused_tile_leaves_attached_stages_where_they_were():
    x = te.placeholder((4, 4), name="x")
    doubled = te.compute((4, 4), lambda i, j: x[i, j] * 2)
    y = te.scatter(x, (4, 4), lambda i, j: ((0, 0), doubled[i, j]))
    s = te.create_schedule(y)
    i, j = s[y].op.reduce_axis
    s[doubled].compute_at(s[y], i)
    before = str(lower(s, [x, y]))
    with pytest.raises(ScheduleError, match="order"):
        s[y].tile(i, j, 2, 2)
    assert str(lower(s, [x, y])) == before


def test_a_tag_of_none_is_no_tag():
    x, places = te.placeholder((4,)), te.placeholder((4,), "int32")
    table = te.compute((4,), lambda i: x[i] + 1, "table", tag=None)
    y = te.compute((4,), lambda i: table[places[i]])
    assert "outside 'table'" in lower(te.create_schedule(y), [x, places, y]).faults[0]

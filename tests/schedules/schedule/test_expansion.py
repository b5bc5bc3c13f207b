"""Inlined stages are written out with work in proportion to their number."""

from schedules import lower, te
from schedules.ir import expr


def inlined_chain(length, element):
    """`first` is stored, and so is the last of the stages that follow it."""
    x = te.placeholder((8,), name="x")
    tensors = [x, te.compute((8,), lambda i: x[i] + 1, "first")]
    for _ in range(length):
        tensors.append(te.compute((8,), lambda i: element(tensors[-1][i], tensors[-2][i])))
    s = te.create_schedule(tensors[-1])
    for stage in s.stages[1:-1]:
        stage.compute_inline()
    return s, tensors


def test_twice_the_stages_make_about_twice_the_nodes(monkeypatch):
    made, intern, counts = [], expr.intern, []
    monkeypatch.setattr(expr, "intern", lambda *args, **fields: made.append(1) or intern(*args, **fields))
    for length in (50, 100):
        s, tensors = inlined_chain(length, lambda last, _: last * 1.5)
        made.clear()
        lower(s, [tensors[0], tensors[-1]])
        counts.append(len(made))
    assert counts[0] < counts[1] < 2.2 * counts[0]


def test_a_stage_is_attached_through_a_long_chain_with_many_paths():
    s, (x, first, *_, y) = inlined_chain(1100, lambda last, earlier: last + earlier)
    s[first].compute_at(s[y], y.op.axis[0])
    program = lower(s, [x, y])
    assert len(program.kernels) == 1
    assert not program.temporaries

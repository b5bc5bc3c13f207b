"""An attached stage that slides computes each element once, into a circular buffer."""

import pytest

from schedules import ScheduleError, lower, te
from tests.schedules.running import allocated, check

N = te.var("n")
SIZES = [{N: size} for size in (1, 2, 5, 23)]


def clamped(i, n):
    return te.minimum(te.maximum(i, 0), n - 1)


READS = {
    "clamped": lambda b, i, j: b[clamped(i - 2, N), j] * 2 + b[clamped(i + 1, N), j],
    "reflected": lambda b, i, j: b[clamped(N - 1 - abs(N - 2 - i), N), j] * 2 + b[i, j],
    "strided": lambda b, i, j: b[clamped(2 * i, N), j] * 2 + b[clamped(2 * i + 2, N), j],
    "repeated": lambda b, i, j: b[i // 2, j] * 2 + b[clamped(i // 2 + 1, N), j],
    "backward": lambda b, i, j: b[N - 1 - i, j] * 2 + b[clamped(N - i, N), j],
}


def sliding(read, rows=4):
    a = te.placeholder((N, 11), name="a")
    b = te.compute(a.shape, lambda i, j: a[i, j] * 3 + 1, "b")
    c = te.compute(a.shape, lambda i, j: read(b, i, j), "c")
    s = te.create_schedule(c)
    strips, inner = s[c].split(c.op.axis[0], rows)
    s[c].parallel(strips)
    s[b].compute_at(s[c], inner)
    s[b].vectorize(b.op.axis[1])
    s[b].slide()
    return s, [a, c], b


@pytest.mark.parametrize("read", READS)
def test_the_result_is_that_of_the_definition(read):
    s, args, _ = sliding(READS[read])
    check(s, args, "cpu", *SIZES)


def test_after_the_first_trip_only_the_new_row_is_computed():
    s, args, _ = sliding(lambda b, i, j: b[i, j] + te.if_then_else(i + 3 < N, b[i + 3, j], 0))
    program = lower(s, args)
    assert allocated(program)["b"].length == 4 * 11
    assert "i.inner - 1, 3, 0)" in str(program)


def test_a_window_that_follows_a_skipped_trip_is_filled_whole():
    a = te.placeholder((20,), name="a")
    b = te.compute((20,), lambda i: a[i] * 3, "b")
    c = te.compute((18,), lambda i: b[i] * 2 + b[i + 2], "c")
    d = te.compute((18,), lambda i: c[clamped(i - 3, 18)] + c[i], "d")
    s = te.create_schedule(d)
    s[c].compute_at(s[d], s[d].split(d.op.axis[0], 6)[0])  # Its first region starts before its first element.
    s[b].compute_at(s[c], c.op.axis[0])
    s[b].slide()
    check(s, [a, d], "cpu")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda s, b, c: s[b].compute_root(), "attach it to a loop"),
        (lambda s, b, c: s[b].compute_at(s[c], s[c].leaf_iter_vars[0]), "attached to a serial loop"),
        (lambda s, b, c: s[b].double_buffer(), "neither double buffered"),
    ],
)
def test_a_stage_that_cannot_slide_is_refused(mistake, words):
    s, args, b = sliding(READS["clamped"])
    mistake(s, b, args[1])
    with pytest.raises(ScheduleError, match=words):
        lower(s, args)

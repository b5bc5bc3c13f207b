import pytest

from genericfunc import Target
from schedules import te
from targets.cost import estimate
from targets.runtime.executable import executable_of


def seconds(arrange=lambda stage, axis: None, *, size=1 << 14, target="cpu -num-cores=4"):
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: te.exp(x[i]))
    s = te.create_schedule(y)
    arrange(s[y], y.op.axis[0])
    return estimate(executable_of(s, [x, y], Target(target), "f").plan({n: size}))


def test_the_estimate_grows_with_the_work():
    assert seconds(size=1 << 20) == pytest.approx(16 * seconds(size=1 << 16), rel=0.1)
    assert seconds(size=0) == 0


def test_vectors_and_cores_make_it_smaller():
    assert seconds(lambda stage, axis: stage.vectorize(axis)) < seconds() / 2
    assert seconds(lambda stage, axis: stage.parallel(axis)) < seconds() / 2
    one_core = seconds(lambda stage, axis: stage.parallel(axis), target="cpu -num-cores=1")
    assert one_core == pytest.approx(seconds(target="cpu -num-cores=1"))

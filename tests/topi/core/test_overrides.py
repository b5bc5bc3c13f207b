"""`register`, `register_kernel` and `register_schedule`. Overrides here give other numbers, to show that they ran."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import genericfunc
import schedules
import topi
from genericfunc import Target
from schedules import te


def plus_100(x):
    return te.compute(x.shape, lambda *at: x[at] + 100)


WAYS = {"register": plus_100, "register_kernel": lambda x: x + np.float32(100)}


@pytest.fixture(params=["alone", "nested"])
def caller(request, double):
    """`double`, or an operator that gives the same by calling it."""

    def around(x):
        inner = double(x)
        return te.compute(x.shape, lambda *at: inner[at] + 0)

    return double if request.param == "alone" else topi.operator(around)


@pytest.mark.parametrize("way", WAYS)
def test_a_warm_call_follows_registering_and_unregistering(target, double, caller, x, way):
    assert np.array_equal(caller(x), 2 * x)
    getattr(double, way)(target.kind.name, WAYS[way])
    assert np.array_equal(caller(x), x + 100) and np.array_equal(caller(x.T), x.T + 100)
    double.unregister(target.kind.name)
    assert np.array_equal(caller(x), 2 * x)


def test_unregistering_a_schedule_is_not_stopped_by_a_built_in_implementation(double, x):
    double.register("cpu", plus_100, priority=-100, name="stock")
    double.register_schedule("cpu", te.create_schedule)
    double.unregister("cpu")
    choice = double.explain(x).choice
    assert (choice.implementation, choice.schedule_key) == ("stock", None)
    with pytest.raises(genericfunc.UnknownNameError, match=r"only built-in.*stock"):
        double.unregister("cpu")


@pytest.mark.parametrize("way", WAYS)
def test_registrations_filter_on_dtype_layout_and_shape(double, caller, x, way):
    getattr(double, way)(
        "cpu", WAYS[way], dtype=np.float32, layout="contiguous", when=lambda x: x.shape[0] % 2 == 1
    )
    for n in (3, 2, 1, 3, 2):
        assert np.array_equal(caller(x[:n]), x[:n] + 100 if n % 2 else 2 * x[:n])
    for other in (x.astype("d"), x[:, ::2]):
        assert np.array_equal(caller(other), 2 * other)


def test_a_registered_schedule_arranges_the_operator_alone(double, caller, x):
    seen = []

    @double.register_schedule("cpu", dtype="float32")
    def serial(outs):
        seen.append(outs[0].dtype)
        return te.create_schedule(outs)

    assert np.array_equal(caller(x), 2 * x) and np.array_equal(caller(x.astype("d")), 2 * x)
    assert seen == ["float32"] and [each.implementation for each in double.explain(x).schedule] == [serial]
    double.unregister("cpu", "serial")
    assert double.explain(x).schedule[0].name == "schedule_auto"


def test_a_schedule_must_return_one(double, x):
    double.register_schedule("cpu", lambda outs: None)
    with pytest.raises(schedules.ScheduleError, match="must return a schedule, not None"):
        double(x)


def test_a_scoped_override_ends_with_its_block_and_stays_in_its_thread(double, caller, x):
    caller(x)
    with double.scoped("cpu", plus_100), ThreadPoolExecutor(1) as pool:
        assert np.array_equal(caller(x), x + 100)
        assert np.array_equal(pool.submit(caller, x).result(), 2 * x)
    assert np.array_equal(caller(x), 2 * x)


@pytest.mark.parametrize("has_schedule", [False, True])
def test_an_override_that_calls_its_operator_gets_what_it_shadows(double, caller, x, has_schedule):
    double.register("cpu", lambda x: plus_100(double(x)), priority=1)
    double.register_kernel("cpu", lambda x: -double(x), priority=2)
    double.register("cpu", lambda x: plus_100(double(x)), priority=3)
    if has_schedule:
        double.register_schedule("cpu", te.create_schedule)
    for _ in range(2):
        assert np.array_equal(caller(x), 100 - (2 * x + 100))


def test_a_kernel_may_fill_out_and_may_not_change_its_inputs(double, x):
    @double.register_kernel("cpu")
    def filling(x, *, by, out):
        assert not x.flags.writeable and x.flags.c_contiguous and out.flags.c_contiguous
        np.multiply(x, -by, out=out)

    assert np.array_equal(double(x.T), -2 * x.T) and np.array_equal(double(x, by=3), -3 * x)
    expected = -2 * x
    assert np.array_equal(double(x, out=x), expected)


def test_a_kernel_may_not_return_a_mask_that_would_be_lost(double, x):
    double.register_kernel("cpu", lambda x, by=2: np.ma.masked_less(x, 3))
    with pytest.raises(TypeError, match="mask"):
        double(x)


def test_overrides_and_conditions_get_the_arguments_however_they_are_spelled(double, x):
    @double.register("cpu", when=lambda a, *, by: by > 1)
    def renamed(a, *, by=1000):
        return te.compute(a.shape, lambda *at: a[at] + by)

    assert np.array_equal(double(x=x), x + 2) and np.array_equal(double(by=3, x=x), x + 3)
    assert np.array_equal(double(x, by=1), x)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: te.compute(x.shape[::-1], lambda i, j: x[j, i]),
        lambda x: te.compute(x.shape, lambda i, j: x[i, j].astype("float64")),
        lambda x: (x, x),
    ],
)
def test_an_override_cannot_change_what_the_operator_gives(double, caller, x, wrong):
    double.register("cpu", wrong)
    with pytest.raises(
        schedules.DefinitionError, match=r"test_overrides.py.*defined to give float32\[3, 4\]"
    ):
        caller(x)


def test_outputs_of_different_shapes_may_be_overridden_inside_another_operator(x):
    @topi.operator
    def sums(a):
        def fill(ins, outs):
            outs[0][...], outs[1][...] = ins[0].sum(0), ins[0].sum(1)

        return te.extern([a.shape[1:], a.shape[:1]], [a], fill)

    outer = topi.operator(lambda a: sums(a)[::-1])
    assert [each.tolist() for each in outer(x)] == [x.sum(1).tolist(), x.sum(0).tolist()]
    sums.register("cpu", lambda a: (te.compute((4,), lambda j: a[0, j]), te.compute((3,), lambda i: a[i, 0])))
    assert [each.tolist() for each in outer(x)] == [x[:, 0].tolist(), x[0].tolist()]


@pytest.mark.parametrize("filters", [{"dtype": "flaot32"}, {"layout": "channel_last"}, {"when": True}])
def test_a_bad_filter_is_refused_at_once(double, filters):
    with pytest.raises(genericfunc.Error):
        double.register("cpu", plus_100, **filters)


def test_a_local_operator_travels_with_its_registrations(double, x, python):
    double.register("reference", lambda x: te.compute(x.shape, lambda *at: x[at] + 1), dtype="f")
    double.register_schedule("reference", lambda outs: te.create_schedule(outs))
    with Target("reference"):
        double(x)
    script = f"""
        import pickle, numpy as np, genericfunc
        with genericfunc.Target("reference"):
            print(pickle.loads({cloudpickle.dumps(double)!r})(np.ones(2, "f") * 5))
    """
    assert python(script) == ["[6. 6.]"] and pickle.loads(cloudpickle.dumps(double)) is double

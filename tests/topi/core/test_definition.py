import inspect
import pickle
import threading

import numpy as np
import pytest

import genericfunc
import schedules
import targets
import topi
from genericfunc import GenericFunc, Target
from schedules import te


@topi.operator(shapes="n d, d")
def rms_norm(x, w, *, eps=1e-6):
    """Scales each row."""
    n, d = x.shape
    k = te.reduce_axis((0, d))
    squares = te.compute((n,), lambda i: te.sum(x[i, k] * x[i, k], axis=k), name="squares")
    return te.compute((n, d), lambda i, j: x[i, j] * te.rsqrt(squares[i] / d + eps) * w[j])


def test_one_definition_runs_on_every_target(target):
    for n, d in ((5, 37), (3, 300), (0, 4), (1, 1)):
        x, w = np.random.default_rng(n).normal(size=(n, d)).astype("f"), np.linspace(1, 2, d, dtype="f")
        y = rms_norm(x, w, eps=0.25)
        assert type(y) is np.ndarray and y.dtype == np.float32
        np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True) + 0.25) * w, rtol=2e-6)


def test_an_operator_is_a_generic_function():
    assert GenericFunc.get(rms_norm.name) is rms_norm
    assert rms_norm.__doc__ == "Scales each row."
    assert list(inspect.signature(rms_norm).parameters) == ["x", "w", "eps"]
    assert topi.operator(name="tests.named")(lambda x: x).name == "tests.named"


def test_an_importable_operator_pickles_by_reference():
    assert pickle.loads(pickle.dumps(rms_norm)) is rms_norm


def test_arguments_bind_by_the_signature(x):
    w = np.ones(4, "f")
    assert np.array_equal(rms_norm(w=w, x=x), rms_norm(x, w))
    with pytest.raises(TypeError, match=r"rms_norm\(x, w, eps\): missing .*'w'") as caught:
        rms_norm(x)
    assert isinstance(caught.value, genericfunc.Error)


def test_lists_of_arrays_are_tensors_and_the_rest_are_attributes(x):
    @topi.operator
    def weighted(parts, options):
        total = te.compute(
            parts[0].shape, lambda *at: sum(w * p[at] for w, p in zip(options["weights"], parts, strict=True))
        )
        return total, parts[0], total

    for weights in ((1, 2), (3, 5), (2, 7)):
        total, first, again = weighted([x, x + 1], {"weights": weights})
        assert np.array_equal(total, weights[0] * x + weights[1] * (x + 1)) and np.array_equal(again, total)
        assert (
            np.array_equal(first, x) and not np.shares_memory(first, x) and not np.shares_memory(total, again)
        )
    with pytest.raises(genericfunc.ArgumentError, match="can be hashed; a set is neither"):
        weighted([x], {1})


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        ("n d, d", [(3, 4), (5,)], r"'b' to have the shape \(d\), where d = 4 from 'a'; it has \(5,\)"),
        ("n d, d", [(3,), (3,)], r"'a' to have the shape \(n, d\); it has \(3,\)"),
        ("... 3, _", [(2, 4), (1,)], r"shape \(\.\.\., 3\)"),
        ("*b m, *b", [(2, 3, 4), (3, 2)], r"where \*b = \(2, 3\) from 'a'"),
    ],
)
def test_shapes_checks_the_inputs(spec, shapes, message):
    checked = topi.operator(shapes=spec)(lambda a, b: a)
    with pytest.raises(topi.ShapeError, match=message):
        checked(*(np.zeros(shape) for shape in shapes))


def test_an_optional_input_keeps_its_entry_in_shapes(x):
    checked = topi.operator(shapes="... d, d, ")(lambda a, bias=None, scale=None: a)
    with Target("reference"):
        assert np.array_equal(checked(x, scale=np.ones(())), x)
        with pytest.raises(topi.ShapeError, match="'bias'"):
            checked(x, np.ones(3))


@pytest.mark.parametrize("spec", ["n-1", "n; d", "... ...", "*", 3])
def test_a_bad_specification_is_refused_at_once(spec):
    with pytest.raises(genericfunc.Error, match="shapes="):
        topi.operator(shapes=spec)(lambda a: a)


def test_a_definition_must_return_tensors(x):
    with pytest.raises(schedules.DefinitionError, match=r"must return a tensor.*not NoneType"):
        topi.operator(lambda a: None)(x)


def test_a_read_outside_its_tensor_is_refused(target, x):
    shifted = topi.operator(lambda a: te.compute(a.shape, lambda i, j: a[i, j + 1]))
    with pytest.raises(IndexError, match="'a'"):
        shifted(x)


def test_a_warm_operator_follows_late_and_scoped_schedules(double, x):
    hook, seen = schedules.schedule_injective_from_existing, []

    def noting(label):
        return lambda s, out: seen.append(label) or s

    double(x), double(x)
    with hook.scoped("cpu", noting("scoped")):
        double(x), double(x)
        other = threading.Thread(target=lambda: double(x + 1, by=3))
        other.start(), other.join()
    double(x)
    assert seen == ["scoped"]
    hook.register("cpu", noting("late"))
    try:
        assert np.array_equal(double(x), 2 * x)
        assert "store_" not in double.explain(x).source
    finally:
        hook.unregister("cpu")
    assert seen == ["scoped", "late"] and "store_" in double.explain(x).source


def test_on_tensors_it_gives_tensors_and_the_target_chooses_later(double, x):
    double.register("cpu", lambda a, by=2: te.compute(a.shape, lambda *at: a[at] + 100))
    a = te.placeholder(x.shape, name="a")
    doubled = double(a)
    b = te.compute(x.shape, lambda i, j: doubled[i, j] + 1)
    for spec, expected in (("cpu", x + 101), ("reference", 2 * x + 1)):
        with Target(spec):
            targets.build(schedules.schedule_auto(b), [a, b])(x, out := np.empty_like(x))
        assert np.array_equal(out, expected)


def test_with_no_compiler_it_runs_on_reference_with_a_warning(python):
    script = """
        import warnings, numpy as np, topi
        from schedules import te
        square = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i] * x[i]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(square(np.arange(3)), square(np.arange(4)))
        print(*(each.message for each in caught), sep="\\n")
    """
    result, warning = python(script, CC="no-such-compiler")
    assert result == "[0 1 4] [0 1 4 9]"
    assert "no-such-compiler" in warning and "runs on 'reference'" in warning


def test_importing_loads_no_device_library_and_starts_no_compiler(python):
    script = """
        import subprocess, sys
        subprocess.Popen = None
        import topi, targets, genericfunc.plugins
        back_ends = ["targets.cpu", "targets.gpu", "targets.cuda", "targets.opencl"]
        print([name for name in ("cupy", "pyopencl", "torch", *back_ends) if name in sys.modules])
    """
    assert python(script) == ["[]"]

import ctypes
import itertools

import numpy as np
import pytest

import genericfunc
import targets
import topi
from genericfunc import Target
from schedules import te
from topi.testing import CheckError, check


@pytest.fixture
def relu():
    @topi.operator
    def relu(x):
        return te.compute(x.shape, lambda *at: te.maximum(x[at], 0))

    return relu


@pytest.fixture
def row_sums():
    @topi.operator
    def row_sums(x):
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k))

    return row_sums


def failure(op, culprit, *examples, target="reference", **attributes):
    with pytest.raises(AssertionError) as caught:
        check(op, *examples, target=target, **attributes)
    assert isinstance(caught.value, genericfunc.Error)
    assert f"{__file__}:{culprit.__code__.co_firstlineno} " in str(caught.value)
    return caught.value


def test_a_wrong_tail_is_caught_at_its_shortest(relu):
    @relu.register_kernel("reference")
    def no_tail(x, out):
        whole = len(x) // 8 * 8 or len(x)
        out[:whole], out[whole:] = np.maximum(x[:whole], 0), 0

    error = failure(relu, no_tail, np.ones(64, "float32"))
    assert error.arguments[0].tolist() == [1] * 9 and error.chosen.function is no_tail
    assert "at [8] it is 0.0, and the definition gives 1.0" in str(error)


def test_ignoring_strides_is_caught(relu, x):
    @relu.register("reference", layout="strided")
    def as_if_row_major(x):
        (rows, columns), (down, across) = x.shape, x.op.strides
        if down != 1 or across != rows:
            return relu(x)
        return te.compute(
            x.shape, lambda i, j: te.maximum(x[(i * columns + j) % rows, (i * columns + j) // rows], 0)
        )

    error = failure(relu, as_if_row_major, x)
    assert "float32[2, 2], with the strides (1, 2)" in str(error) and error.arguments[0].flags.f_contiguous


def test_assuming_alignment_is_caught(relu):
    @relu.register_kernel("reference")
    def aligned_only(x):
        return np.maximum(x, 0) if x.ctypes.data % 16 == 0 else np.zeros_like(x)

    assert "4 bytes past an aligned address" in str(failure(relu, aligned_only, np.ones(8, "float32")))


def test_a_dropped_nan_is_caught_in_generated_code(relu, x, target):
    @relu.register(target.keys[0])
    def by_comparing(x):
        return te.compute(x.shape, lambda *at: te.if_then_else(x[at] > 0, x[at], 0))

    (smallest,) = failure(relu, by_comparing, x, target=None).arguments
    assert smallest.shape == (1, 1) and np.isnan(smallest).all()


@pytest.mark.parametrize(("kind", "offset"), [("cpu", 1), ("reference", -1)])
def test_a_write_outside_the_output_is_caught(relu, kind, offset):
    @relu.register_kernel(kind)
    def overruns(x, out):
        np.maximum(x, 0, out=out)
        ctypes.memset(out.ctypes.data + (out.nbytes if offset > 0 else -4), 0, 4)

    assert f"at the offset {offset}" in str(failure(relu, overruns, np.ones(8, "float32"), target=kind))


@pytest.mark.opencl
def test_a_write_past_the_output_is_caught_on_a_device(relu):
    import pyopencl

    @relu.register_kernel("opencl")
    def overruns(x, out):
        relu(x, out=out)
        pyopencl.enqueue_fill_buffer(out.queue, out.base_data, np.float32(0), out.offset + out.nbytes, 4)

    assert "wrote outside" in str(failure(relu, overruns, np.ones(8, "float32"), target="opencl"))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_unwritten_element_is_caught_though_it_should_be_zero(relu, dtype):
    @relu.register_kernel("cpu")
    def positives_only(x, out):
        np.copyto(out, x, where=~(x <= 0))

    assert "unwritten" in str(failure(relu, positives_only, np.ones(8, dtype), target="cpu"))


def test_a_changed_input_is_caught_and_the_example_is_spared(relu):
    @relu.register_kernel("cpu")
    def clobbers(x, out):
        np.maximum(x, 0, out=out)
        ctypes.memmove(x.ctypes.data, out.ctypes.data, x.nbytes)

    example = -np.ones(8, "float32")
    assert "changed its input 'x'" in str(failure(relu, clobbers, example, target="cpu"))
    assert (example == -1).all()


def test_an_exception_on_an_empty_array_is_a_failure(row_sums, x):
    @row_sums.register_kernel("reference")
    def from_the_first(x):
        return x[:, 0] + x[:, 1:].sum(axis=1)

    error = failure(row_sums, from_the_first, x)
    assert error.arguments[0].shape == (1, 0) and isinstance(error.__cause__, IndexError)


def test_an_override_that_cannot_be_defined_is_a_failure(relu, x):
    @relu.register("reference")
    def wrong_type(x):
        return te.compute(x.shape, lambda *at: x[at].astype("int32"))

    assert "never what" in str(failure(relu, wrong_type, x))


@pytest.mark.parametrize(("dtype", "narrow"), [("float32", "float16"), ("float64", "float32")])
def test_low_precision_is_caught(row_sums, x, dtype, narrow):
    @row_sums.register_kernel("reference")
    def coarse(x):
        return x.astype(narrow).sum(axis=1, dtype=dtype)

    failure(row_sums, coarse, x.astype(dtype))


def test_accumulating_in_half_precision_is_caught(row_sums, x):
    @row_sums.register_kernel("reference")
    def narrow(x):
        return sum(x.T, np.zeros(len(x), x.dtype))

    failure(row_sums, narrow, x.astype("float16"))


def test_an_operator_that_does_not_round_must_be_exact(relu, x):
    @relu.register_kernel("reference")
    def nearly(x):
        return np.where(x > 1, np.nextafter(x, np.inf), np.maximum(x, 0))

    failure(relu, nearly, x)


def test_an_unstable_softmax_is_caught(x):
    def naive(input, axis=-1):
        powers = topi.exp(input)
        return topi.divide(powers, topi.sum(powers, axis, keepdims=True))

    with topi.softmax.scoped("reference", naive):
        failure(topi.softmax, naive, x)


def test_sizes_that_are_equal_by_chance_are_parted(relu):
    @relu.register_kernel("reference")
    def square_only(x):
        return np.maximum(x, 0).reshape(len(x), len(x))

    assert len(set(failure(relu, square_only, np.ones((4, 4), "float32")).arguments[0].shape)) == 2


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.long
def test_summing_in_another_order_passes(row_sums, dtype, step):
    @row_sums.register_kernel("reference")
    def one_by_one(x):
        working = np.promote_types(x.dtype, "float32")
        return np.cumsum(x[:, ::step], axis=1, dtype=working)[:, -1:].sum(axis=1)

    large = float(np.finfo(dtype).max)
    examples = [[[1e4, 0.1, -1e4]], [[large, large, -large, -large]], np.linspace(1, 2, 600).reshape(2, 300)]
    assert set(
        check(row_sums, *((np.array(each, dtype),) for each in examples), target="reference").native
    ) == {one_by_one.__name__}


def test_avoiding_an_overflow_on_the_way_passes(x):
    @topi.operator
    def midpoint(a, b):
        return te.compute(a.shape, lambda *at: (a[at] + b[at]) / 2)

    midpoint.register_kernel("reference", lambda a, b: (a.astype("float64") + b) / 2)
    check(midpoint, x, x, target="reference")


def test_an_override_of_an_inner_operator_is_not_in_the_oracle_and_is_named(relu, x):
    @topi.operator
    def outer(x):
        return topi.negative(relu(x))

    @relu.register("reference")
    def absolute(x):
        return topi.abs(x)

    failure(outer, absolute, x)
    failure(outer, absolute, x, target=Target("reference -keys=child,reference"))


def test_indices_stay_valid_and_offsets_stay_in_order():
    @topi.operator
    def gathered_sums(x, columns, offsets):
        def row(i):
            k = te.reduce_axis((offsets[i], offsets[i + 1]))
            return te.sum(x[columns[k]], axis=k)

        return te.compute((offsets.shape[0] - 1,), row)

    shapes = set()

    @gathered_sums.register_kernel("reference")
    def by_numpy(x, columns, offsets):
        assert (np.diff(offsets) >= 0).all()
        shapes.add((len(x), len(columns), len(offsets)))
        return np.array([x[columns[a:b]].sum() for a, b in itertools.pairwise(offsets)], x.dtype)

    example = np.ones(9, "float32"), np.array([8, 0, 3, 3, 7]), np.array([0, 2, 2, 5])
    check(gathered_sums, example, target="reference")
    assert all(len(set(lengths)) > 10 for lengths in zip(*shapes, strict=True))


def test_attributes_are_passed_on_and_follow_a_size_where_they_must(x):
    seen = set()

    def spy(input, normalized_shape, eps):
        seen.add((int(input.shape[1]), int(normalized_shape[0]), float(eps)))
        return topi.layer_norm(input, normalized_shape, eps=eps)

    with topi.layer_norm.scoped("reference", spy):
        check(topi.layer_norm, x, (4,), eps=0.5, target="reference")
    assert {(4, 4, 0.5), (33, 33, 0.5)} <= seen


def test_the_report_tells_which_implementations_ran_and_what_fell_back(relu):
    @relu.register_kernel("reference", when=lambda x: x.shape[0] % 8 == 0)
    def whole_vectors(x):
        return np.maximum(x, 0)

    @relu.register("cpu", dtype="int8", when=lambda x: "acme" in Target.current().keys)
    def refuses(x):
        raise targets.UnsupportedError("No bytes.")

    report = check(relu, np.ones(8, "float32"), target="reference")
    assert report.native.keys() == {"whole_vectors", "definition"} and not report.fallbacks
    assert "by whole_vectors" in str(report)
    report = check(relu, np.ones(8, "int8"), target="cpu -device=acme")
    assert report.fallbacks.keys() == {"No bytes."} and not report.native


def test_a_check_costs_few_compiles_and_leaves_later_calls_specialised(relu, x, builds):
    assert check(relu, x).native["definition"] > 50 and builds() <= 10
    assert "size0" not in relu.explain(x).source


def test_a_large_example_is_not_the_base_of_every_input(relu):
    sizes = []
    relu.register_kernel("reference", lambda x: sizes.append(x.size) or np.maximum(x, 0))
    check(relu, np.ones((1000, 600), "float32"), target="reference")
    assert sum(size > 100_000 for size in sizes) <= 4


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: check(np.exp, x), TypeError, "takes an operator"),
        (lambda x: check(topi.exp, x, x), TypeError, "a tuple of arguments for each call"),
        (lambda x: check(topi.add, x, x.T), topi.ShapeError, "broadcast"),
        (lambda x: check(topi.exp, x, target="cdua"), genericfunc.TargetError, "cuda"),
    ],
)
def test_a_mistake_in_the_call_is_no_failure(x, call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call(x)
    assert not isinstance(caught.value, CheckError)


def test_it_loads_on_first_use_and_without_pytest(python):
    script = """
        import sys, topi
        print("topi.testing" in sys.modules, callable(topi.testing.check), "pytest" in sys.modules)
    """
    assert python(script) == ["False True False"]

import pickle
import warnings

import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import te
from targets.errors import UnsupportedError
from tests.topi.externs import numpy_sort


def test_two_hundred_batch_sizes_cost_at_most_four_compiles(normal, builds):
    function, bias = topi.jit(lambda x, bias: topi.relu(x + bias) * x / x.shape[1]), normal(8)
    for n in [*range(2, 200), 0, 1]:
        x = normal(n, 8)
        np.testing.assert_array_equal(function(x, bias), np.maximum(x + bias, 0) * x / 8, strict=True)
    assert builds() <= 4


def test_a_product_and_a_mean_are_captured_at_most_four_times_for_any_batch(normal):
    captures, weight = [], normal(8, 8)

    @topi.jit
    def function(x):
        captures.append(None)
        return topi.sum(topi.relu(x @ weight), axis=0) / (x.shape[0] + 1)

    for n in [1, 0, *range(2, 200)]:
        x = normal(n, 8)
        np.testing.assert_allclose(function(x), np.maximum(x @ weight, 0).sum(0) / (n + 1), 1e-4, 1e-5)
    assert len(captures) <= 4


def test_two_hundred_scalars_cost_at_most_four_compiles(x, builds):
    step = topi.jit(lambda x, rate, count: (x - rate * x) + count)
    for count, rate in enumerate([*np.linspace(0, 1, 198).tolist(), float("nan"), float("inf")]):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(step(x, rate, count), x - rate * x + count, 1e-6, 1e-6, strict=True)
    assert builds() <= 4


@pytest.mark.parametrize("kind", [int, float, np.float32])
def test_a_scalar_on_the_left_is_not_pinned(kind, x, agrees):
    def model(x, by):
        return np.multiply(by, x), by - x, by < x

    captures = []
    function = topi.jit(lambda x, by: captures.append(None) or model(x, by))
    with Target("reference"):
        for by in range(8):
            agrees(function, model, x, kind(by))
    assert len(captures) == 2


def test_python_may_branch_and_loop_on_numbers_and_sizes(normal, agrees):
    def model(x, times):
        for _ in range(times):
            x = x + 1
        return x * len(x) if x.shape[0] > 3 else -x

    function = topi.jit(model)
    with Target("reference"):
        for n, times in [(2, 1), (3, 2), (4, 2), (5, 0), (2, 2), (9, 1), (1, 1)]:
            agrees(function, lambda x, times: np.asarray(model(x, times)), normal(n), times)


def test_results_keep_their_containers_and_their_numbers(normal):
    function = topi.jit(
        lambda given: {"sum": [given["a"] + given["b"][0]], "n": given["a"].shape[0], "no": None}
    )
    for n in (2, 3, 4, 4):
        a = normal(n)
        result = function({"a": a, "b": (a,)})
        assert np.array_equal(result.pop("sum")[0], a + a) and result == {"n": n, "no": None}
        assert type(result["n"]) is int


def test_externs_see_the_sizes_and_scalars_of_each_call(normal):
    @topi.operator
    def shifted(x, by):
        def run(ins, outs):
            outs[0][...] = ins[0] + x.shape[0] * by

        return te.extern(x.shape, [x], run, dtype=x.dtype)

    function = topi.jit(lambda x, by: topi.sort(shifted(x * 2, by)) + 1)
    for n, by in [(3, 1), (4, 2), (5, 3), (5, 4), (0, 1), (1, 2), (4, 2)]:
        x = normal(n)
        np.testing.assert_allclose(function(x, by), np.sort(x * 2 + n * by) + 1, 1e-6)


def test_kernels_beside_an_extern_are_not_compiled_again_for_each_size(normal, builds):
    ranked = topi.operator(lambda x: topi.negative(numpy_sort(topi.negative(x))))
    function = topi.jit(ranked)
    for n in range(2, 12):
        x = normal(n)
        assert np.array_equal(function(x), np.sort(x)[::-1])
    assert builds() <= 4


def test_inputs_may_lie_in_any_way(normal):
    x = normal(6, 6)
    frozen, unaligned = x.copy(), np.frombuffer(b"." + x.tobytes(), "float32", offset=1).reshape(6, 6)
    frozen.flags.writeable = False
    odd = [
        x.T,
        x[::-1],
        normal(6, 12)[:, ::2],
        np.broadcast_to(x[0], (6, 6)),
        x.astype(">f4"),
        frozen,
        unaligned,
    ]
    model = lambda a, b: a * 2 + b  # noqa: E731
    for function in (topi.jit(model), topi.compile(topi.capture(model, x, x))):
        for each in [x, *odd] * 2:
            np.testing.assert_array_equal(function(each, x), each * 2 + x, strict=True)


def test_results_are_of_the_callers_kind(torch, x):
    model = lambda a: a * 2 + 1  # noqa: E731
    for function in (topi.jit(model), topi.compile(topi.capture(model, torch.from_numpy(x)))):
        for given in [x, torch.from_numpy(x), topi.asarray(x)] * 2:
            result = function(given)
            assert type(result) is type(given) and np.array_equal(np.asarray(result), x * 2 + 1)
        with pytest.raises(genericfunc.Error, match="grad"):
            function(torch.from_numpy(x).requires_grad_())
        with pytest.raises(genericfunc.Error, match="mask"):
            function(np.ma.masked_array(x))


@pytest.mark.opencl
def test_it_runs_where_its_arrays_are_and_follows_the_fallback_policy_in_every_call(x):
    function, there = topi.jit(lambda x: numpy_sort(-x) + 1), topi.asarray(x, "opencl")
    for _ in range(2):
        with topi.fallback("allow"), warnings.catch_warnings(action="error"):
            result = function(there)
        assert result.device is there.device and np.array_equal(result.numpy(), np.sort(-x) + 1)
        with topi.fallback("warn"), pytest.warns(topi.FallbackWarning, match="sort"):
            function(there)
        with topi.fallback("raise"), pytest.raises(UnsupportedError, match="sort"):
            function(there)
    with pytest.raises(genericfunc.Error, match="opencl"):
        topi.jit(topi.add)(there, x)


def test_a_trace_sees_each_operator_in_cold_and_warm_calls(x):
    function = topi.jit(lambda x: topi.exp(x) + 1)
    for _ in range(3):
        with genericfunc.trace() as calls:
            function(x)
        assert [each.name for each in calls if each.name in ("topi.exp", "topi.add")] == [
            "topi.exp",
            "topi.add",
        ]
        function(x)


def test_it_works_as_a_method_with_no_arrays_and_through_pickle(x):
    class Model:
        @topi.jit
        def forward(self, x):
            return x + 1

    assert np.array_equal(Model().forward(x), x + 1)
    ramp = topi.jit(lambda n: topi.arange(n) * 2)
    assert [ramp(n).tolist() for n in (1, 2, 3)] == [[0], [0, 2], [0, 2, 4]]
    assert np.array_equal(pickle.loads(pickle.dumps(topi.jit(topi.negative)))(x), -x)


def test_with_no_c_compiler_it_runs_on_reference_with_a_warning(python):
    printed = python(
        """
        import warnings, numpy as np, topi
        x = np.arange(6.0).reshape(2, 3)
        model = lambda x: (topi.sum(x.T * 2, axis=0), x, x.T)
        for make in (lambda: topi.jit(model), lambda: topi.compile(topi.capture(model, x))):
            with topi.fallback("warn"), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                total, same, turned = make()(x)
            print(total.tolist(), (same == turned.T).all(), {each.category.__name__ for each in caught})
        """,
        CC="no-such-compiler",
    )
    assert printed == ["[6.0, 24.0] True {'FallbackWarning'}"] * 2


def test_a_definition_is_traced_once_by_an_eager_call_and_once_under_jit():
    targets_seen = []

    def note():
        targets_seen.append(Target.current())

    @topi.operator
    def halved(x):
        note()
        return te.compute(x.shape, lambda i: x[i] / 2)

    x = np.arange(5, dtype="float32")
    assert np.array_equal(halved(x), x / 2) and len(targets_seen) == 1
    assert np.array_equal(topi.jit(lambda x: halved(x + 2) * 4)(x), 2 * x + 4)
    assert targets_seen == [Target("cpu")] * 2

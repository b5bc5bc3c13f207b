import numpy as np
import pytest

from tests.topi.onnx.evaluating import assert_close, compiled, drawn, result
from topi.onnx import InferenceError

MEANINGS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, axes: np.abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: np.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
}


@pytest.mark.parametrize("op_type", MEANINGS)
def test_axes_are_an_attribute_in_early_opsets_and_sizes_may_vary(op_type):
    run = compiled(op_type, ["batch", 3, "length"], opset=11, axes=[0, -1], keepdims=0)
    for x in (np.abs(drawn(2, 3, 4)), np.abs(drawn(1, 3, 1))):
        assert_close(run(x), MEANINGS[op_type](x, (0, 2)))


@pytest.mark.parametrize("op_type", MEANINGS)
def test_with_no_axes_the_other_steps_are_still_taken(op_type):
    x = np.float32([0.5, 3])
    assert_close(result(op_type, x, noop_with_empty_axes=1), MEANINGS[op_type](x, ()))


@pytest.mark.parametrize("op_type", MEANINGS)
def test_integers_keep_their_type(op_type):
    x = np.int32([[9, -2, 4], [-7, 1, 8]])
    assert_close(result(op_type, x, opset=18, keepdims=0), np.trunc(MEANINGS[op_type](x, None)), "int32")


def test_intermediate_results_do_not_overflow():
    assert_close(result("ReduceL2", np.float16([3000, 4000])), [5000], "float16")
    assert result("ReduceMean", np.int32([2**31 - 1] * 2)).tolist() == [2**31 - 1]
    assert result("ReduceMean", np.int64([-(2**60) - 1, -(2**60) - 2])).tolist() == [-(2**60) - 1]


def test_the_extreme_of_no_integers_is_their_limit():
    assert result("ReduceMax", np.zeros((1, 0), "int64"), [1]).tolist() == [[-(2**63)]]
    assert result("ReduceMin", np.zeros(0, "uint64"), keepdims=0) == 2**64 - 1


def test_the_last_index_is_counted_on_a_symbolic_axis():
    run = compiled("ArgMax", ["n"], select_last_index=1)
    assert_close(run(np.float32([3, 1, 3, 0])), [2], "int64")
    assert_close(run(np.float32([3, 3])), [1], "int64")


@pytest.mark.parametrize("length", [0, 1, 4])
def test_running_totals_take_any_length(length):
    x = drawn(2, length)
    after = np.cumsum(x[:, ::-1], 1)[:, ::-1] - x
    assert_close(compiled("CumSum", [2, "n"], -1, exclusive=1, reverse=1)(x), after)
    assert_close(compiled("LogCumSumExp", [2, "n"], axis=1)(x), np.logaddexp.accumulate(x, 1))


def test_log_cum_sum_exp_is_right_at_the_extremes():
    x = np.float32([-np.inf, -np.inf, -1000, 1000, np.inf, np.inf, 0, np.nan, np.inf])
    assert_close(result("LogCumSumExp", x), [*x[:6], np.inf, np.nan, np.nan])


def test_bad_axes_are_refused():
    with pytest.raises(InferenceError, match="out of range"):
        result("ReduceSum", drawn(2), [1])
    with pytest.raises(InferenceError, match="must be a scalar"):
        result("CumSum", drawn(2, 2), [0, 1])

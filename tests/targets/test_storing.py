"""Programs and expressions come back from strict JSON as they were, with no compiler."""

import json
import math

import numpy as np
import pytest

from genericfunc import Target
from schedules import BoundsError, ScheduleError, schedule_injective, te
from schedules.ir.expr import Axis, Call, Const, Var, evaluate
from schedules.ir.operations import OPERATIONS
from schedules.ir.program import Repeat
from targets import UnsupportedError, builder
from targets.runtime import executable
from targets.runtime.executable import executable_of
from targets.runtime.serialization import ExpressionWriter, describe, read_expressions, restore

MALFORMED = (ValueError, TypeError, LookupError)
X = np.arange(12, dtype=np.float32)


def through_json(data):
    return json.loads(json.dumps(data, allow_nan=False))


def stored(*values):
    writer = ExpressionWriter()
    places = writer.add_all(values)
    found = read_expressions(through_json(writer.rows))
    return [found[place] for place in places]


def restored(original):
    writer = ExpressionWriter()
    description, binary = through_json(describe(original, writer)), original.binary()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(executable, "ask")
        expressions = read_expressions(through_json(writer.rows))
        return restore(description, expressions, original.target, binary=binary, source=original.source)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("opencl", marks=pytest.mark.opencl),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def target(request):
    with Target(request.param) as entered:
        yield entered


@pytest.fixture
def rebuilt(target):
    """Builds a kernel whose last argument is its output, by way of its description."""

    def build(*args):
        original = executable_of(schedule_injective(args[-1]), args, target, "f")
        return builder.Kernel(restored(original), [arg is args[-1] for arg in args])

    return build


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(value, "float32") for value in (math.inf, -math.inf, math.nan, -0.0, 0.0)],
        (5e-324, "real"),
        (1.5, "bfloat16"),
        (2**64 - 1, "uint64"),
        (-(2**70), "index"),
        (True, "bool"),
    ],
)
def test_a_constant_comes_back_exactly(value, dtype):
    assert stored(Const(value, dtype))[0] is Const(value, dtype)


def test_variables_stay_apart_and_lose_their_values():
    a, b = Var("n", value=3), Var("n", "float32")
    first, second, again, total = stored(a, b, a, a + 1)
    assert first is again is total.operands[0] and first is not second
    assert (first.name, first.value, second.dtype) == ("n", None, "float32")


def test_axes_keep_their_ranges_and_tensors_of_one_name_stay_apart():
    n = te.var("n")
    k, x, y = te.reduce_axis((2, n), "k"), te.placeholder((n, 3), "int8"), te.placeholder((n, 3), "int8")
    size, axis, a, b, c = stored(n, k, x[k, 0], x[k, 1], y[k, 0])
    assert isinstance(axis, Axis) and (axis.kind, axis.start.value) == ("reduce", 2)
    assert evaluate(axis.extent, {size: 7}) == 5
    assert a.tensor is b.tensor is not c.tensor and repr(a.tensor) == repr(x)


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_operation_is_read_with_its_number_of_operands(op):
    def takes(count):
        try:
            return stored(Call(op, "int32", (Const(1, "int32"),) * count)) is not None
        except ValueError:
            return False

    (count,) = filter(takes, range(4))
    with np.errstate(all="ignore"):
        OPERATIONS[op].meaning(*[np.int32(1)] * count)


def test_a_deep_expression_with_shared_nodes_takes_a_row_for_each_node():
    value, writer = te.var("n"), ExpressionWriter()
    for _ in range(5000):
        value = Call("add", "index", (value, value))
    assert writer.add(value) == writer.add(value) == 5000
    assert read_expressions(writer.rows)[-1].depth == 5001


def test_a_reduction_is_not_stored():
    k = te.reduce_axis((0, 4))
    with pytest.raises(UnsupportedError, match="cannot be stored"):
        ExpressionWriter().add(te.sum(te.placeholder((4,))[k], k))


@pytest.mark.parametrize(
    "row",
    [
        None,
        {},
        {"kind": "lambda"},
        {"kind": "var", "dtype": "object", "name": "n"},
        {"kind": "var", "dtype": "index", "name": 3},
        {"kind": "const", "dtype": "int8", "value": 128},
        {"kind": "const", "dtype": "index", "value": "1"},
        {"kind": "const", "dtype": "real", "value": "0x1p99999"},
        {"kind": "call", "dtype": "index", "op": "system", "operands": [0]},
        {"kind": "call", "dtype": "index", "op": "add", "operands": [0]},
        *({"kind": "call", "dtype": "index", "op": "abs", "operands": [at]} for at in (1, 2, -1, False, 0.0)),
        {"kind": "read", "dtype": "int8", "tensor": 0, "name": "x", "shape": [0], "indices": []},
    ],
)
def test_a_malformed_row_is_refused(row):
    with pytest.raises(MALFORMED):
        read_expressions([{"kind": "var", "dtype": "index", "name": "n"}, row])


def test_sizes_strides_scalars_and_temporaries_come_back(rebuilt):
    n, step, a = te.var("n"), te.var("step"), te.var("a", "float32")
    x, k = te.placeholder((n, 3), name="x", strides=(step, 1)), te.reduce_axis((0, 3))
    sums = te.compute((n,), lambda i: te.sum(x[i, k], k), "sums")
    kernel = rebuilt(x, a, te.compute((n,), lambda i: sums[n - 1 - i] * (a * a + 1), "y"))
    assert kernel._executable.program.temporaries
    for rows in (3, 1, 0):
        data, y = X.reshape(3, 4)[:rows, :3], np.zeros(rows, np.float32)
        kernel(data, 2.0, y)
        np.testing.assert_array_equal(y, data.sum(1)[::-1] * 5)


def test_reads_are_still_checked_for_each_size(rebuilt):
    x, m = te.placeholder((te.var("n"),), name="x"), te.var("m")
    y = te.compute((m,), lambda i: te.if_then_else((i > 0) & (x[0] < 1), x[i + 2], 0), "y")
    kernel, result = rebuilt(x, y), np.zeros(10, np.float32)
    kernel(X, result)
    assert result.tolist() == [0, *X[3:]]
    with pytest.raises(BoundsError, match=r"'y' uses `x\[i \+ 2\]`.*'x' of shape \(11,\): at i = 9"):
        kernel(X[:11], result)


def test_a_bad_index_from_data_is_still_reported(rebuilt):
    x, at = te.placeholder((te.var("n"),), name="x"), te.placeholder((2,), "int32", "at")
    kernel, y = rebuilt(x, at, te.compute((2,), lambda i: x[at[i]], "y")), np.zeros(2, np.float32)
    kernel(X, np.array([11, 3], np.int32), y)
    assert y.tolist() == [11, 3]
    with pytest.raises(BoundsError, match="comes from data is outside 'x'"):
        kernel(X, np.array([12, 3], np.int32), y)


def scan():
    n = te.var("n")
    x, state = te.placeholder((n, 3), name="x"), te.placeholder((n, 3), name="state")
    step = te.compute((n, 3), lambda t, i: state[t - 1, 2 - i] + x[t, i], "step")
    return x, te.scan(te.compute((1, 3), lambda t, i: x[0, i], "first"), step, state)


def test_a_scan_is_still_repeated(rebuilt, target):
    kernel, y = rebuilt(*scan()), np.zeros((4, 3), np.float32)
    assert any(isinstance(step, Repeat) for step in kernel._executable.program.steps) == (
        "gpu" in target.keys
    )
    kernel(X.reshape(4, 3), y)
    assert y.tolist() == [[0, 1, 2], [5, 5, 5], [11, 12, 13], [22, 22, 22]]


def test_a_restored_program_is_described_and_planned_as_the_first_was(target):
    x, y = scan()
    first = executable_of(schedule_injective(y), [x, y], target, "f")
    second, writers = restored(first), (ExpressionWriter(), ExpressionWriter())
    assert describe(first, writers[0]) == describe(second, writers[1]) and writers[0].rows == writers[1].rows
    assert (second.requires, second.source, second.is_cached()) == (first.requires, first.source, True)
    plans = [each.plan({each.arrays[0].shape[0]: 9}) for each in (first, second)]
    assert plans[0].steps[0] == plans[1].steps[0]
    assert first.cycles(plans[0].values) == plans[1].executable.cycles(plans[1].values)


@pytest.mark.opencl
def test_a_block_that_is_too_large_is_still_refused():
    x = te.placeholder((te.var("n"),))
    y = te.compute(x.shape, lambda i: x[i], "y")
    s = te.create_schedule(y.op)
    s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    again = restored(executable_of(s, [x, y], Target("opencl -max_num_threads=64"), "f"))
    again.plan({again.arrays[0].shape[0]: 64})
    with pytest.raises(ScheduleError, match="allows 64"):
        again.plan({again.arrays[0].shape[0]: 65})


def test_a_program_that_calls_python_is_not_stored():
    x = te.placeholder((4,))
    y = te.extern((4,), [x], lambda ins, outs: None, name="library")
    with pytest.raises(UnsupportedError, match="'library' calls a Python function"):
        describe(executable_of(te.create_schedule(y.op), [x, y], Target("cpu"), "f"), ExpressionWriter())


def test_any_field_of_a_description_that_is_damaged_is_refused():
    x, y = scan()
    z = te.compute((te.var("m"),), lambda i: y[i, 0], "z")
    writer = ExpressionWriter()
    description = describe(executable_of(te.create_schedule(z.op), [x, z], Target("cpu"), "f"), writer)
    expressions, pending = read_expressions(writer.rows), [description]
    assert description["accesses"]
    while pending:
        holder = pending.pop()
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            holder[key] = -1.5
            with pytest.raises(MALFORMED):
                restore(description, expressions, Target("cpu"), binary=b"", source="")
            holder[key] = value
            pending += [value] if isinstance(value, dict | list) else []

"""Each mistake in a definition gets a short error, of our own class and of the built-in one."""

import math

import numpy as np
import pytest

import genericfunc
from schedules import te

n, k = te.var("n"), te.reduce_axis((0, 4), "k")
x, m = te.placeholder((4,), name="x"), te.placeholder((4, 4), name="m")
small = te.placeholder((4,), "int8", "small")
state, first = te.placeholder((4,), name="state"), te.compute((1,), lambda t: x[0], "first")
step = te.compute((4,), lambda t: state[t - 1] + x[t], "step")
(stranger,) = step.op.axis


def vector(function):
    return te.compute((4,), function, "y")


def scan(function):
    return te.scan(first, vector(function), state)


def reducer(combine, identity=lambda *dtypes: 0):
    return te.comm_reducer(combine, identity, "mine")


def nothing(ins, outs):
    pass


def dependent(outer):
    return te.reduce_axis((0, outer), "inner")


def nested(i):
    inner = dependent(k)
    return te.sum(te.sum(x[inner], inner), k)


def summed_up_to(stop):
    axis = dependent(stop)
    return te.sum(state[stop - 1] * x[axis], axis)


TYPE_ERRORS = {
    "if on an element": (lambda: vector(lambda i: 1 if x[i] > 0 else 0), "te.if_then_else"),
    "if on equal indices": (lambda: vector(lambda i: 1 if i == 0 else 0), "te.if_then_else"),
    "and": (lambda: vector(lambda i: i > 0 and i < 3), "te.all"),
    "chained comparison": (lambda: vector(lambda i: 0 < i < 3), "te.all"),
    "built-in max": (lambda: vector(lambda i: max(x[i], 0)), "te.maximum"),
    "math module": (lambda: vector(lambda i: math.exp(x[i])), "te.exp"),
    "range of a size": (lambda: range(n), "`n`"),
    "index into a list": (lambda: vector(lambda i: [1, 2, 3, 4][i]), "`i`"),
    "range of a float": (lambda: range(x[0]), "integer is needed"),
    "if on a tensor": (lambda: bool(x), "'x' has no truth value"),
    "loop over a tensor": (lambda: list(x), "'x' cannot be iterated"),
    "float index": (lambda: vector(lambda i: x[i / 2]), "Divide with //"),
    "boolean index": (lambda: vector(lambda i: x[i > 0]), "index of 'x' must be an integer"),
    "slice": (lambda: x[1:], "not slice"),
    "string as a value": (lambda: vector(lambda i: "one"), "not str"),
    "array as a value": (lambda: vector(lambda i: np.ones(4)), "not ndarray"),
    "complex value": (lambda: te.exp(1j), "not complex"),
    "bits of floats": (lambda: x[0] & 1, "takes integers or conditions"),
    "minus on booleans": (lambda: (x[0] > 0) - (x[1] > 0), "Booleans have no -"),
    "mistyped dtype": (lambda: te.placeholder((4,), "flaot32"), "Did you mean 'float32'"),
    "complex dtype": (lambda: x[0].astype(np.complex64), "complex64 is not supported"),
    "name in the place of the dtype": (lambda: te.placeholder((4,), "weights"), "weights is not supported"),
    "reinterpret to another width": (lambda: te.reinterpret("int8", x[0]), "one width"),
    "float size": (lambda: te.placeholder((4.0,), name="w"), "size of 'w' must be an integer"),
    "no shape": (lambda: te.placeholder(None, name="w"), "size of 'w' must be an integer"),
    "float bound": (lambda: te.reduce_axis((0, 2.5)), "must be an integer"),
    "no function": (lambda: vector(3), "needs a function"),
    "extern of one tensor": (lambda: te.extern((4,), x, nothing), "list of tensors"),
    "extern with no function": (lambda: te.extern((4,), [x], None), "needs a function"),
    "reducer with no function": (lambda: te.comm_reducer(lambda a, b: a + b, 0), "two functions"),
    "reduction with no axis": (lambda: te.sum(x[k]), "axis"),
    "reduction with an unknown option": (lambda: te.sum(x[k], k, keepdims=True), "keepdims"),
    "scatter into an array": (lambda: te.scatter(np.ones(4), (4,), lambda i: (i, 0)), "takes a tensor"),
    "scatter with a function": (lambda: te.scatter(x, (4,), lambda i: (i, 0), max), "such as te.sum"),
    "scatter with te.maximum for te.max": (
        lambda: te.scatter(x, (4,), lambda i: (i, 0), te.maximum),
        "te.max or .* It is 'maximum'",
    ),
    "scan from a number": (lambda: te.scan(0, step, state), "must be tensors"),
    "scan along a name": (lambda: te.scan(first, step, state, axis="t"), "must be an integer"),
}

VALUE_ERRORS = {
    "too many indices": (lambda: x[0, 0], "takes 1 indices, not 2"),
    "too few indices": (lambda: vector(lambda i: m[i] * 2), "takes 2 indices, not 1"),
    "arithmetic on a tensor": (lambda: vector(lambda i: x + 1), "takes 1 indices, not 0"),
    "too many parameters": (lambda: vector(lambda i, j: 0), "must take 1 indices, not 2"),
    "too few parameters": (lambda: vector(lambda: 0), "must take 1 indices, not 0"),
    "nothing returned": (lambda: vector(lambda i: None), "must return"),
    "negative size": (lambda: te.placeholder((-1,)), "size of -1"),
    "huge size": (lambda: te.placeholder((2**63,)), "cannot have a size"),
    "too many axes": (lambda: te.placeholder((1,) * 33), "the most is 32"),
    "size from data": (lambda: te.placeholder((small[0],)), "depends on an index or an element"),
    "too few strides": (lambda: te.placeholder((4, 4), strides=(1,)), "2 axes but 1 strides"),
    "range that is no pair": (lambda: te.reduce_axis(4), r"pair \(begin, end\)"),
    "axis outside its reduction": (lambda: vector(lambda i: x[k]), r"te.sum\(..., axis=k\)"),
    "axis of another tensor": (lambda: vector(lambda i: x[stranger]), "belongs to another tensor"),
    "sum over a number": (lambda: te.sum(x[k], axis=0), "te.reduce_axis"),
    "sum over an index": (lambda: vector(lambda i: te.sum(x[i], i)), "te.reduce_axis"),
    "max over a number": (lambda: te.max(x[0], axis=0), "te.reduce_axis"),
    "max over an index": (lambda: vector(lambda i: te.max(x[i], axis=i)), "te.reduce_axis"),
    "max of two values with where": (lambda: te.max(x[0], 0, where=n > 0), "te.reduce_axis"),
    "one axis twice": (lambda: te.sum(x[k], [k, k]), "one axis twice"),
    "axes out of order": (lambda: te.sum(x[k], [dependent(k), k]), "List the axis 'inner' after"),
    "init along the axis": (lambda: te.sum(x[k], k, init=x[k]), "init of sum"),
    "nested reduction that varies": (lambda: vector(nested), "both axes at once"),
    "reduction of nothing": (lambda: reducer(max)((), k), "at least one value"),
    "sum of a tuple": (lambda: te.sum((x[k], x[k]), k), "te.comm_reducer"),
    "too many results": (lambda: reducer(lambda a, b: (a, b))(x[k], k), "its result has 2"),
    "too few identities": (lambda: reducer(lambda a, b: a)((x[k], k), k), "its identity has 1"),
    "reducer that reads": (lambda: reducer(lambda a, b: a + x[0])(x[k], k), "only the values"),
    "identity that reads": (lambda: reducer(te.maximum, lambda dtype: x[0])(x[k], k), "only the values"),
    "extern of mixed dtypes": (lambda: te.extern((4,), [x, small], nothing), "Give 'extern' a dtype"),
    "extern with too few dtypes": (lambda: te.extern([(4,), (4,)], [x], nothing, dtype=["int8"]), "2 shapes"),
    "scatter with no pair": (lambda: te.scatter(x, (4,), lambda i: x[i]), "must return a pair"),
    "scatter with too few indices": (lambda: te.scatter(m, (4,), lambda i: (i, 0)), "takes 2 indices"),
    "scatter with a loose axis": (lambda: te.scatter(x, (4,), lambda i: (k, 0)), "outside a reduction"),
    "scan with too few inits": (lambda: te.scan([], step, state), "one init and one update"),
    "scan along no axis": (lambda: te.scan(first, step, state, axis=1), "no axis 1"),
    "scan with one update twice": (lambda: te.scan([first] * 2, [step] * 2, [state, x]), "of its own"),
    "scan with one state twice": (
        lambda: te.scan([first] * 2, [step, vector(lambda t: x[t])], [state] * 2),
        "of its own",
    ),
    "scan with arguments swapped": (lambda: te.scan(first, state, step), "a state is a te.placeholder"),
    "scan of another dtype": (lambda: scan(lambda t: small[t]), "the update 'y' must be float32"),
    "scan from an integer": (
        lambda: te.scan(te.compute((1,), lambda t: 0), step, state),
        "the init 'compute' must be float32",
    ),
    "scan of another shape": (lambda: te.scan(first, first, state), r"of shape \(4,\)"),
    "scan that starts from its state": (
        lambda: te.scan(te.compute((1,), lambda t: state[0]), step, state),
        "cannot read the state",
    ),
    "scan that reads the present": (lambda: scan(lambda t: state[t]), "t - 1 or a fixed number"),
    "scan that reads a fixed place": (lambda: scan(lambda t: state[0]), "t - 1 or a fixed number"),
    "scan that reads an old step": (lambda: scan(lambda t: step[t - 1]), "the step must be t"),
    "scan through an extern": (lambda: scan(lambda t: te.extern((4,), [state], nothing)[t]), "te.compute"),
    "scan with a growing range": (lambda: scan(summed_up_to), "where="),
}

OVERFLOW_ERRORS = {
    "operand": (lambda: small[0] + 300, "300 does not fit in int8"),
    "constant": (lambda: te.const(-1, "uint8"), "-1 does not fit in uint8"),
    "side of a conditional": (lambda: te.if_then_else(n > 0, small[0], 128), "128 does not fit"),
    "element": (lambda: vector(lambda i: 2**63), "does not fit in int64"),
    "init": (lambda: te.max(small[k], k, init=300), "300 does not fit"),
}


@pytest.mark.parametrize(
    ("built_in", "mistake", "message"),
    [
        pytest.param(built_in, *case, id=name)
        for built_in, cases in {
            TypeError: TYPE_ERRORS,
            ValueError: VALUE_ERRORS,
            OverflowError: OVERFLOW_ERRORS,
        }.items()
        for name, case in cases.items()
    ],
)
def test_a_mistake_gets_a_short_error(built_in, mistake, message):
    with pytest.raises(built_in, match=message) as caught:
        mistake()
    assert isinstance(caught.value, genericfunc.Error)
    assert len(str(caught.value)) < 330

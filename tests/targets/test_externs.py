import numpy as np
import pytest

import topi
from genericfunc import Target
from schedules import DefinitionError, te
from topi.graph import SubgraphDelegate

X = np.arange(6, dtype="float32").reshape(2, 3)


def by_extern(function, shape=X.shape):
    return topi.operator(lambda x: te.extern(shape, [x], function, "mine"))


@pytest.mark.parametrize("kind", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda ins, outs: -ins[0], X.shape),
        (lambda ins, outs: ins, X.shape),
        (lambda ins, outs: {"result": -ins[0]}, X.shape),
        (lambda ins, outs: ins[0].sum(), ()),
    ],
)
def test_an_extern_that_returns_its_result_is_an_error(kind, function, shape):
    with Target(kind), pytest.raises(DefinitionError, match="mine returned a result"):
        by_extern(function, shape)(X)


def test_an_extern_may_return_a_view_of_its_output_or_a_status():
    def flat(ins, outs):
        return np.negative(ins[0].ravel(), out=outs[0].ravel())

    for function in (flat, lambda ins, outs: (flat(ins, outs), 0)[1]):
        np.testing.assert_array_equal(by_extern(function)(X), -X)


def test_a_kernel_that_takes_out_must_fill_it(target):
    copied = topi.operator(lambda x: te.compute(x.shape, lambda *at: x[at]))
    copied.register_kernel(Target(target).keys[0], lambda x, *, out: x.copy())
    with Target(target), pytest.raises(DefinitionError, match="returned a result"):
        copied(X)


def test_a_delegate_must_fill_its_outputs():
    class Returning(SubgraphDelegate):
        def compile(self, graph):
            return b""

        def load(self, compiled):
            return lambda inputs, outputs: [-inputs[0]]

    graph = topi.capture(topi.negative, X)
    module = topi.compile(graph, "cpu", delegates=[Returning("reference")], pin={"negative": "reference"})
    with pytest.raises(DefinitionError, match="'negative', returned a result"):
        module(X)

import numpy as np
import pytest

import targets
from schedules import te
from tests.conftest import GPUS


@pytest.mark.parametrize("kind", GPUS)
def test_binding_the_init_and_the_update_is_enough(kind):
    m, n = te.var("m"), te.var("n")
    x, state = te.placeholder((m, n), name="x"), te.placeholder((m, n), name="state")
    init = te.compute((1, n), lambda _, i: x[0, i])
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + x[t, i])
    sums = te.scan(init, update, state)
    s = te.create_schedule(sums.op)
    for tensor in (init, update):
        blocks, threads = s[tensor].split(tensor.op.axis[1], factor=8)
        s[tensor].bind(blocks, te.thread_axis("blockIdx.x"))
        s[tensor].bind(threads, te.thread_axis("threadIdx.x"))
    data = np.arange(105, dtype="float32").reshape(5, 21)
    targets.build(s, [x, sums], kind)(data, out := np.empty_like(data))
    assert np.array_equal(out, data.cumsum(0))
    assert sum(stage.is_arranged for stage in s.stages) == 2

"""Nested unrolling multiplies, and a C compiler's time grows faster still."""

import re

import numpy as np
import pytest

import targets
from schedules import te


@pytest.mark.parametrize(("shape", "unrolled"), [((3, 4, 5), [3, 4, 5]), ((200, 4, 8), [4, 8])])
def test_outer_loops_stay_loops_where_unrolling_all_would_be_too_much(shape, unrolled):
    x = te.placeholder(shape)
    y = te.compute(shape, lambda i, j, k: x[i, j, k] + 1)
    s = te.create_schedule(y.op)
    for axis in y.op.axis:
        s[y].unroll(axis)
    kernel = targets.build(s, [x, y], "cpu")
    assert list(map(int, re.findall(r"#pragma GCC unroll (\d+)", kernel.source))) == unrolled
    data = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    kernel(data, result := np.zeros_like(data))
    np.testing.assert_array_equal(result, data + 1)

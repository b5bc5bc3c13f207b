"""The row of dropout. tests/topi/test_random.py holds the numbers that it draws against their own oracles."""

import numpy as np

import topi
from tests.topi.ops.rows import FLOATS, Row
from tests.topi.philox import stream


def dropout(x, p, *, key):
    is_dropped = (stream(key, x.size).reshape(x.shape) >> 8) / 2**24 < np.float32(p)
    return np.where(is_dropped, 0, x / (1 - p))


def dropped(draw):
    x, key = draw.array(draw.shape(), low=-4, high=4), draw.array((2,), "uint32")
    return (x, draw.random.choice([0, 0.1, 0.5, 1])), {"key": key}


ROWS = [Row(topi.dropout, dropout, dropped, FLOATS, ulps=2, accumulates=True)]

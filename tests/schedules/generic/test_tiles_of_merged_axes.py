"""Lowering finds a GPU thread's tile again in the indices of axes that were fused, or merged by a reshape."""

import re

import pytest

import schedules
import topi
from genericfunc import Target
from schedules import te

N = te.var("n")


def convolution(x, weight):
    return topi.relu(topi.conv2d(x, weight, padding=1, groups=x.shape[1] // weight.shape[1]))


def attention(query, key):
    return topi.scaled_dot_product_attention(query, key, key, enable_gqa=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (convolution, [(3, 32, 28, 14), (24, 32, 3, 3)]),
        (convolution, [(8, 17, 18, 5), (24, 17, 3, 3)]),
        (convolution, [(N, 128, 4, 4), (64, 4, 3, 3)]),
        (attention, [(3, 15, 300, 16), (3, 5, 17, 16)]),
        (attention, [(6, N, 32), (2, 130, 32)]),
        (convolution, [(N, 16, 64, 64), (128, 16, 3, 3)]),
    ],
)
def test_a_thread_works_on_one_tile(function, shapes):
    inputs = [te.placeholder(shape) for shape in shapes]
    with Target("cuda -arch=sm_90"):
        result = function(*inputs)
        loops = str(schedules.lower(schedules.schedule_auto(result), [*inputs, result]))
    # These digits of a tile's position are its block's, its warp's and its thread's.
    assert ".tile: " in loops and not re.search(r"for (row|column)[013] ", loops)

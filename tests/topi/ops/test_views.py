"""Rearranging axes moves no data and compiles nothing, wherever strides can express the result."""

import numpy as np
import pytest

import topi
from tests.topi.ops.drawing import Draw
from tests.topi.ops.table_manipulation import basic_key

VIEWS = {
    "reshape": lambda x: topi.reshape(x, (2, -1, 3)),
    "reshape of a transposition": lambda x: topi.reshape(x.T, (2, 2, 3), copy=False),
    "permute_dims": topi.permute_dims,
    "matrix_transpose": topi.matrix_transpose,
    "moveaxis": lambda x: topi.moveaxis(x, 0, 1),
    "broadcast_to": lambda x: topi.broadcast_to(x, (2, 3, 4)),
    "broadcast_arrays": lambda x: topi.broadcast_arrays(x, x[0])[1],
    "expand_dims": topi.expand_dims,
    "squeeze": lambda x: topi.squeeze(x[:1]),
    "flip": topi.flip,
    "split": lambda x: topi.split(x, 2, 1)[1],
    "unstack": lambda x: topi.unstack(x)[2],
    "slice": lambda x: topi.slice(x, np.s_[None, 1:, ::-2]),
    "astype": lambda x: topi.astype(x, x.dtype, copy=False),
}
COPIES = {
    "reshape": lambda x: topi.reshape(x, -1, copy=True),
    "reshape of a transposition": lambda x: topi.reshape(x.T, -1),
    "astype": lambda x: topi.astype(x, x.dtype),
    "positive": topi.positive,
    "concat": lambda x: topi.concat([x]),
    "pad": lambda x: topi.pad(x, 0),
    "clip": topi.clip,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shares_memory_and_compiles_nothing(target, x, builds, name):
    assert np.shares_memory(VIEWS[name](x), x)
    assert builds() == 0


@pytest.mark.parametrize("name", COPIES)
def test_anything_else_has_memory_of_its_own(x, name):
    assert not np.shares_memory(COPIES[name](x), x)


def test_a_view_is_read_only_if_its_source_is_or_it_repeats_elements(x):
    assert topi.flip(x).flags.writeable
    assert not topi.broadcast_to(x, (2, 3, 4)).flags.writeable
    x.flags.writeable = False
    assert not topi.flip(x).flags.writeable


def test_slices_are_numpys_whatever_keys_came_before(builds):
    draw = Draw("int32", 0)
    for _ in range(400):
        x = draw.array(draw.shape(1, 2))
        key = basic_key(draw, x.shape)
        found = topi.slice(x, key)
        np.testing.assert_array_equal(found, x[key], strict=True)
        assert np.shares_memory(found, x) or not found.size
    assert builds() == 0

"""PyTorch as the oracle of the network operators."""

import warnings

import numpy as np

from tests.conftest import require_torch
from tests.topi.ops.rows import FLOATS


def functional(name, *, real="float64", integer="int64"):
    """``torch.nn.functional.<name>`` on NumPy's arrays, worked out in wide types and then cast back."""

    def oracle(*args, **kwargs):
        torch = require_torch()
        arrays = [each for each in (*args, *kwargs.values()) if isinstance(each, np.ndarray)]
        dtype = next((each.dtype for each in arrays if each.dtype.name in FLOATS), arrays[0].dtype)

        def given(value):
            if not isinstance(value, np.ndarray):
                return value
            wide = real if value.dtype.name in FLOATS else "bool" if value.dtype == bool else integer
            return torch.from_numpy(np.array(value, wide, order="C"))

        kwargs = {"dim" if key == "axis" else key: given(value) for key, value in kwargs.items()}
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            result = getattr(torch.nn.functional, name)(*map(given, args), **kwargs)
        if isinstance(result, tuple):
            return result[0].numpy().astype(dtype), result[1].numpy()
        return result.numpy().astype(dtype)

    return oracle

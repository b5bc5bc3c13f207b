"""An operator with a step in Python, which only the host can run."""

import numpy as np

import topi
from schedules import te
from targets import UnsupportedError


@topi.operator
def numpy_sort(x):
    return te.extern(x.shape, [x], lambda ins, outs: np.copyto(outs[0], np.sort(ins[0])), "numpy_sort")


@numpy_sort.register("gpu")
def _refused(x):
    raise UnsupportedError("It is a call of NumPy.")

"""A kernel that multiplies one float, and the least that is needed to run it through a `Device`."""

import ctypes
import functools

import numpy as np

from genericfunc import Target
from targets.backend import ask, get_compiler
from targets.runtime.device import View, contiguous_strides

X = np.arange(12, dtype=np.float32)
SOURCE = """
extern "C" __global__ void __launch_bounds__(256) scale(float *x, float factor) {
    if (blockIdx.x + threadIdx.x + threadIdx.y == 0) *x *= factor;
}
"""


@functools.cache
def cubin(spec):
    return ask(get_compiler, Target(spec)).compile(SOURCE)


@functools.cache
def kernel_on(device):
    with device.ordered([]):
        return device.load(cubin(device.target), ["scale"])[0]


def upload(device, data, owner=None):
    with device.ordered([]):
        buffer = device.allocate(data.nbytes)
        device.copy_in(buffer, data.reshape(-1).view(np.uint8))
    return View(device, buffer, data.shape, data.dtype, contiguous_strides(data.shape), owner=owner)


def first(view):
    data = np.empty(1, view.dtype)
    with view.device.ordered([view]):
        view.device.copy_out(data.view(np.uint8), view.buffer, offset=view.offset * data.itemsize)
    return data[0]


def peek(view):
    """Its first element, with no wait. Only the simulator's memory can be read so."""
    return ctypes.c_float.from_address(view.buffer.address + 4 * view.offset).value


def scale(view, factor, **sizes):
    with view.device.ordered([view]):
        view.device.launch(kernel_on(view.device), [view, np.float32(factor)], **sizes)

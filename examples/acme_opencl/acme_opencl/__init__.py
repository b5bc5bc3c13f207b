"""The kind `acme`: an imaginary board with an OpenCL driver. It runs on any OpenCL device."""

import functools
import threading
from typing import Any

import genericfunc
import targets
import topi
from genericfunc import GenericFunc, Target
from schedules import te

genericfunc.register_kind("acme", parent="opencl", attrs={"max_num_threads": 64, "elements_per_thread": 2})
genericfunc.register_tag("acme/x1", "acme -max_num_threads=32 -elements_per_thread=4")


@GenericFunc.get("schedule_injective_from_existing").register("acme")
def schedule_for_acme(s: te.Schedule, out: te.Tensor) -> te.Schedule:
    """Gives each thread a run of neighbouring elements, where most GPUs want them interleaved."""
    target, stage = Target.current(allow_none=False), s[out]
    runs, element = stage.split(stage.fuse(*stage.op.axis), target.elements_per_thread)
    block, thread = stage.split(runs, targets.facts(target).max_num_threads)
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    stage.unroll(element)
    return s


_launching = threading.Lock()  # An OpenCL kernel holds its arguments, so threads must take turns.


@topi.relu.register_kernel("acme", dtype="float32")
def relu_for_acme(input: Any, *, out: Any) -> None:
    """Takes PyOpenCL's arrays, row-major and on the right queue."""
    if out.size:
        with _launching:
            _relu_kernel(out.context)(input, out)


@functools.lru_cache(maxsize=8)
def _relu_kernel(context: Any) -> Any:
    # Not at import: a target can be named, and compiled for, on a machine with no driver.
    from pyopencl.elementwise import ElementwiseKernel

    # Not fmax, which would turn NaN into 0.
    return ElementwiseKernel(context, "const float *x, float *y", "y[i] = x[i] <= 0 ? 0 : x[i]", "acme_relu")

"""Builds OpenCL source into kernels, and queues them.

This is the one file that goes below PyOpenCL's public layer. That layer turns any build log into a warning,
which no thread-safe filter can hold back, and it is quick only through invokers that it unpickles from disk.
"""

import math
import re
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from targets import CompileError, DeviceError, Resources, View

if TYPE_CHECKING:
    from targets.runtime import Launch

_WITHOUT_PARAMETERS = re.compile(r"^__kernel .*\bvoid \w+\(\) \{$", re.MULTILINE)
_alive = weakref.WeakValueDictionary[tuple[int, str, str], "OpenCLKernel"]()
"""By device, source and name."""


class OpenCLKernel:
    """One entry point of a built program."""

    def __init__(self, program: cl._cl._Program, device: cl.Device, name: str) -> None:
        self.name = name
        try:
            self._handle = cl.Kernel(program, name)
            self._parameters: int = self._handle.num_args
        except cl.Error as error:
            if is_out_of_memory(error):
                raise
            raise CompileError(f"The OpenCL program has no kernel named {name!r} ({error}).") from None
        info = cl.kernel_work_group_info
        self.max_threads: int = self._handle.get_work_group_info(info.WORK_GROUP_SIZE, device)
        # Some drivers end the process when such a kernel is launched.
        shared = self._handle.get_work_group_info(info.LOCAL_MEM_SIZE, device)
        if shared > device.local_mem_size:
            raise DeviceError(
                f"The kernel {name!r} needs {shared} bytes of shared memory, and {device.name.strip()} has "
                f"{device.local_mem_size}. Use smaller tiles."
            )
        private = self._handle.get_work_group_info(info.PRIVATE_MEM_SIZE, device)
        self.resources = Resources(shared_bytes=shared, stack_bytes=private)

    def may_write(self, parameter: int) -> bool:
        """Whether the pointer at that place among its parameters is not known to be to constants."""
        try:
            qualifiers = self._handle.get_arg_info(parameter, cl.kernel_arg_info.TYPE_QUALIFIER)
        except cl.RuntimeError:  # The program was built without descriptions: see `build`.
            return True
        return not qualifiers & cl.kernel_arg_type_qualifier.CONST

    def repeat(
        self, queue: cl.CommandQueue, launch: "Launch", arrays: Sequence[Array], events: Sequence[cl.Event]
    ) -> cl.Event:
        """As `enqueue`, for a launch that has been made before, on PyOpenCL's arrays. Gives its event."""
        handle, at = self._handle, 0
        for argument in launch.arguments:
            if type(argument) is int:
                array = arrays[argument]
                handle.set_arg(at, array.base_data)
                handle._set_arg_buf(at + 1, np.int64(array.offset // array.dtype.itemsize))
                at += 2
            else:
                handle._set_arg_buf(at, argument.tobytes())  # type: ignore[union-attr]
                at += 1
        return self._start(queue, launch.grid, launch.block, events)

    def enqueue(
        self,
        queue: cl.CommandQueue,
        arguments: Sequence[View | np.generic],
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
    ) -> None:
        """OpenCL keeps the arguments in the kernel until it is queued, so the caller must hold a lock."""
        if math.prod(block) > self.max_threads:
            raise DeviceError(
                f"The kernel {self.name!r} was launched with {math.prod(block)} threads in a block, and "
                f"{queue.device.name.strip()} allows it {self.max_threads}. Bind fewer threads, or give "
                f"the target -max_num_threads={self.max_threads}."
            )
        handle, at = self._handle, 0
        for argument in arguments:
            if isinstance(argument, View):
                handle.set_arg(at, argument.buffer.handle)
                handle._set_arg_buf(at + 1, np.int64(argument.offset))
                at += 2
            else:
                handle._set_arg_buf(at, argument.tobytes())
                at += 1
        # Parameters left out would keep the last launch's values, whose buffers may be gone.
        if at != self._parameters:
            raise DeviceError(f"The kernel {self.name!r} has {self._parameters} parameters, and got {at}.")
        self._start(queue, grid, block, None)

    def _start(
        self,
        queue: cl.CommandQueue,
        grid: Sequence[int],
        block: Sequence[int],
        events: Sequence[cl.Event] | None,
    ) -> cl.Event:
        threads = (grid[0] * block[0], grid[1] * block[1], grid[2] * block[2])
        return cl.enqueue_nd_range_kernel(queue, self._handle, threads, block, None, events)


def is_out_of_memory(error: Exception) -> bool:
    """`pyopencl.MemoryError` stands for only one of these."""
    status = cl.status_code
    codes = status.MEM_OBJECT_ALLOCATION_FAILURE, status.OUT_OF_HOST_MEMORY, status.OUT_OF_RESOURCES
    return getattr(error, "code", None) in codes


def build_options(device: cl.Device) -> list[str]:
    options = ["-cl-std=CL1.2", "-w"]
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return options


def build(context: cl.Context, device: cl.Device, source: str, names: Sequence[str]) -> list[OpenCLKernel]:
    program, options = cl._cl._Program(context, source), build_options(device)
    # NVIDIA's driver writes bad PTX to describe the parameters of a kernel that has none, as for empty arrays.
    if not _WITHOUT_PARAMETERS.search(source):
        options = [*options, "-cl-kernel-arg-info"]
    try:
        program._build(options=" ".join(options).encode(), devices=[device])
    except cl.Error as error:
        if is_out_of_memory(error):
            raise
        log = program.get_build_info(device, cl.program_build_info.LOG).strip()
        raise CompileError(
            f"OpenCL could not build {', '.join(names)} for {device.name.strip()}:\n{log or error}"
        ) from None
    built = [OpenCLKernel(program, device, name) for name in names]
    _alive.update({(device.int_ptr, source, kernel.name): kernel for kernel in built})
    return built


def already_built(device: cl.Device, source: str, names: Sequence[str]) -> list[OpenCLKernel]:
    """These kernels, if all are still in use; else none."""
    found = [kernel for name in names if (kernel := _alive.get((device.int_ptr, source, name)))]
    return found if len(found) == len(names) else []

"""The kind `remote`: a back end whose device is a worker process, with memory of its own."""

import threading

import genericfunc
import targets
from genericfunc import GenericFunc, Target
from remote_backend.compiler import RemoteCompiler
from remote_backend.device import RemoteDevice
from schedules import te

genericfunc.register_kind("remote")

_devices: dict[int, RemoteDevice] = {}
_starting = threading.Lock()


@targets.get_compiler.register("remote")
def remote_compiler(target: Target) -> targets.Compiler:
    return RemoteCompiler()


@targets.get_device.register("remote")
def remote_device(target: Target) -> targets.Device:
    index = target.index or 0
    with _starting:
        if index not in _devices:
            _devices[index] = RemoteDevice(index)
    return _devices[index]


@GenericFunc.get("schedule_injective_from_existing").register("remote")
def schedule_for_remote(s: te.Schedule, out: te.Tensor) -> te.Schedule:
    """One parallel loop over all the elements, whose trips the worker takes many at a time."""
    s[out].parallel(s[out].fuse(*s[out].op.axis))
    return s

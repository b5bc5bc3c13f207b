"""Finds the OpenCL devices that work on this machine, and puts them in the order that ``-index`` counts."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

import attrs

from genericfunc import Error, Target, UnavailableError
from targets import Facts
from targets.gpu import facts_for

if TYPE_CHECKING:
    import pyopencl as cl

WITHOUT_WORKAROUND = {
    "pocl": "a driver other than PoCL for CPUs",
    "rusticl": "a driver other than Rusticl",
    "intel_cpu": "a driver other than Intel's for CPUs",
}
"""For each feature that makes us print around a driver's faults, what source that is printed without it requires."""
INSTALL_DRIVER = (
    "Install your GPU vendor's OpenCL driver or, to run on the CPU, PoCL "
    "(on Debian and Ubuntu: apt install pocl-opencl-icd)."
)
_LEAST_PARAMETER_BYTES = 1024  # What OpenCL guarantees.


@attrs.frozen
class Hardware:
    """A `pyopencl.Device`, with what is known of it. Reading these fields never calls the driver."""

    handle: cl.Device
    description: str
    facts: Facts


_lock = threading.Lock()
_found: tuple[Hardware, ...] = ()
_started = False
_forked = False


def _after_fork() -> None:
    global _forked, _lock
    _forked = _started
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_after_fork() -> None:
    """A driver's threads do not survive a fork, so a child that queued work would wait for ever."""
    if _forked:
        raise UnavailableError(
            "OpenCL was started before this process was forked, and its drivers do not survive a fork. "
            "Start workers with multiprocessing.get_context('spawn'), or first use OpenCL after the fork."
        )


def working_hardware() -> tuple[Hardware, ...]:
    """GPUs, then accelerators, then CPUs, then the simulator. Never empty: it raises instead."""
    global _found
    with _lock:
        _found = _found or _discover()
        return _found


def hardware_at(index: int) -> Hardware:
    found = working_hardware()
    if not 0 <= index < len(found):
        choices = "".join(f"\n  -index={at}: {hardware.description}" for at, hardware in enumerate(found))
        raise UnavailableError(f"There is no OpenCL device with -index={index}. The devices are:{choices}")
    return found[index]


def index_of(handle: cl.Device) -> int:
    """The ``-index`` of a `pyopencl.Device`, or of the one that it is a partition of."""
    for index, hardware in enumerate(working_hardware()):
        if hardware.handle == handle:
            return index
    if handle.parent_device is not None:
        return index_of(handle.parent_device)
    raise UnavailableError(f"The OpenCL device {_describe(handle)} cannot build kernels. {INSTALL_DRIVER}")


def facts(target: Target) -> Facts:
    try:
        measured = hardware_at(target.index or 0).facts
    except UnavailableError:
        measured = None
    return facts_for(target, measured, frozenset({"fp64"}), max_parameter_bytes=_LEAST_PARAMETER_BYTES)


def probe(handle: cl.Device) -> int:
    """The most threads that a trivial kernel may have in a block, which can be fewer than its device claims.

    It fails on a device that can build nothing, as when its LLVM does not know this CPU.
    """
    import pyopencl as cl

    from targets.opencl.kernels import build

    source = "kernel void probe(global int *x) { *x = 1; }"
    return build(cl.Context([handle]), handle, source, ["probe"])[0].max_threads


def _discover() -> tuple[Hardware, ...]:
    refuse_after_fork()
    listed = sorted(_listed_devices(), key=_rank)

    import pyopencl as cl

    working, causes = [], ""
    for handle in listed:
        try:
            working.append(Hardware(handle, _describe(handle), _measure(handle, probe(handle))))
        except (cl.Error, Error) as error:
            causes += f"\n{error}"
    if not working:
        raise UnavailableError(f"No OpenCL device here can build a kernel. {INSTALL_DRIVER}{causes}")
    return tuple(working)


def _listed_devices() -> list[cl.Device]:
    global _started
    try:
        import pyopencl as cl
    except ImportError as error:
        raise UnavailableError(
            f"The opencl target needs PyOpenCL, which did not load ({error}). "
            "Run `pip install 'pyopencl>=2025.1'`."
        ) from error
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise UnavailableError(f"No OpenCL driver was found ({error}). {INSTALL_DRIVER}") from error
    # Merely listing its devices starts a driver's threads.
    _started = True
    listed, faults = [], ""
    for platform in platforms:
        try:
            listed += platform.get_devices()
        except cl.Error as error:
            faults += f"\n{platform.name}: {error}"
    if not listed:
        raise UnavailableError(f"No OpenCL driver here has a device. {INSTALL_DRIVER}{faults}")
    return listed


def _rank(handle: cl.Device) -> int:
    import pyopencl as cl

    # The simulator claims to be of every type.
    if "oclgrind" in handle.platform.name.lower():
        return 3
    if handle.type & cl.device_type.GPU:
        return 0
    return 1 if handle.type & cl.device_type.ACCELERATOR else 2


def _describe(handle: cl.Device) -> str:
    return f"{handle.name.strip()} ({handle.platform.name.strip()})"


def workarounds(handle: cl.Device) -> set[str]:
    """Those of `WITHOUT_WORKAROUND` that this device's driver needs."""
    platform = handle.platform.name.strip()
    if platform == "Portable Computing Language" and _rank(handle) == 2:
        return {"pocl"}
    if platform == "Intel(R) OpenCL" and _rank(handle) == 2:
        return {"intel_cpu"}
    return {"rusticl"} if platform == "rusticl" else set()


def _measure(handle: cl.Device, most_threads: int) -> Facts:
    import pyopencl as cl

    extensions = handle.extensions.split()
    warp_size = 1
    if "cl_nv_device_attribute_query" in extensions:
        warp_size = handle.warp_size_nv
    elif "cl_amd_device_attribute_query" in extensions and _rank(handle) == 0:
        warp_size = handle.wavefront_width_amd
    features = workarounds(handle) | ({"fp64"} if "cl_khr_fp64" in extensions else set())
    return Facts(
        model=handle.name.strip(),
        cores=handle.max_compute_units,
        cache_bytes=(handle.global_mem_cache_size,) if handle.global_mem_cache_size else (),
        features=frozenset(features),
        max_num_threads=min(most_threads, handle.max_work_group_size, handle.max_work_item_sizes[0]),
        thread_warp_size=warp_size,
        # Rusticl counts each of a kernel's shared arrays twice.
        max_shared_memory_per_block=handle.local_mem_size // (2 if "rusticl" in features else 1),
        # An argument counts for 8 bytes, and OpenCL allows no more than 255 of them.
        max_parameter_bytes=min(handle.max_parameter_size, 255 * 8),
        keeps_denormals=bool(handle.single_fp_config & cl.device_fp_config.DENORM),
        rounds_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )

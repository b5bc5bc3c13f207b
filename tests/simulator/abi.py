"""Makes C functions of Python ones, and puts them where CuPy looks for CUDA's."""

import atexit
import contextlib
import ctypes
import enum
import functools
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from tests.simulator.building import build


class Status(enum.IntEnum):
    """The runtime and the driver have the same numbers for these."""

    INVALID_VALUE = 1
    NO_MEMORY = 2
    NOT_INITIALISED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    UNKNOWN = 999


class CudaError(Exception):
    """Ends a call with its status."""


FUNCTIONS: dict[str, Callable[..., None]] = {}
"""By CUDA's names. A test may replace one, to watch its calls or to fail them."""
_KEPT_REAL = {"cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion", "getLocalRuntimeVersion"}
_MOST_PARAMETERS = 11
_lock = threading.RLock()
_callbacks = []


def export(function):
    """Its parameters are annotated with the types of `ctypes` that CUDA's function has."""
    FUNCTIONS[function.__name__] = function
    return function


def say(message: str) -> None:
    print(f"CUDA simulator: {message}", file=sys.stderr)


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """One thread at a time, and no collection, whose destructors would call in halfway through."""
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _answer(name: str, *arguments: object) -> int:
    if name not in FUNCTIONS:
        say(f"{name} is not simulated.")
        return Status.NOT_SUPPORTED
    try:
        with exclusively():
            FUNCTIONS[name](*arguments)
    except CudaError as error:
        return error.args[0]
    except BaseException:  # It cannot pass through C.
        traceback.print_exc()
        return Status.UNKNOWN
    return 0


def _callback(name: str, *types: type) -> int:
    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(functools.partial(_answer, name)))
    return ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


@functools.cache
def _library() -> ctypes.CDLL:
    """Stands where NVIDIA's driver would. Once Python is ending, its functions do nothing."""
    names = [f"a{at}" for at in range(_MOST_PARAMETERS)]
    declared = ", ".join(f"long {name}" for name in names)
    source = f"int (*answers[{len(FUNCTIONS)}])({declared});\n"
    for at, name in enumerate(FUNCTIONS):
        source += (
            f"int {name}({declared}) {{ return answers[{at}] ? answers[{at}]({', '.join(names)}) : 0; }}\n"
        )
    library = ctypes.CDLL(build(source, "-Wl,-soname,libcuda.so.1"))
    answers = (ctypes.c_void_p * len(FUNCTIONS)).in_dll(library, "answers")
    for at, (name, function) in enumerate(FUNCTIONS.items()):
        types = [annotation for key, annotation in function.__annotations__.items() if key != "return"]
        answers[at] = _callback(name, *types)
    atexit.register(ctypes.memset, answers, 0, ctypes.sizeof(answers))
    return library


def redirect(bindings) -> None:
    """CuPy calls CUDA through the pointers that this Cython module exports, each in a capsule named for its type."""
    pointer, thing = ctypes.c_void_p, ctypes.py_object
    name_of = ctypes.PYFUNCTYPE(pointer, thing)(("PyCapsule_GetName", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(thing, pointer, pointer, pointer)(("PyCapsule_New", ctypes.pythonapi))
    exported = bindings.__pyx_capi__
    for name in exported.keys() - _KEPT_REAL:
        address = ctypes.cast(_library()[name], pointer) if name in FUNCTIONS else _callback(name)
        exported[name] = capsule(address, name_of(exported[name]), None)

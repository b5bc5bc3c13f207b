"""Patches a few modules of CuPy and of cuda-bindings, each as soon as it has loaded and before anything uses it."""

import importlib
import importlib.machinery
import sys

_PATCHES = {
    "cuda.bindings.cyruntime": "api:redirect",
    "cuda.bindings.cydriver": "api:redirect",
    "cupy_backends.cuda.libs.nvrtc": "kernels:keep_ptx",
    "cupy_backends.cuda.libs": "libraries:replace_cublas",
    "cupy.cuda.thrust": "libraries:replace_thrust",
    "cupyx": "libraries:replace_cusparse",
    "cupy": "pool:watch",
}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _PATCHES or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        load, (part, function) = spec.loader.exec_module, _PATCHES[name].split(":")

        def load_and_patch(module):
            load(module)
            getattr(importlib.import_module(f"tests.simulator.{part}"), function)(module)

        spec.loader.exec_module = load_and_patch
        return spec


def install() -> None:
    if _Finder not in sys.meta_path:
        assert not _PATCHES.keys() & sys.modules.keys(), "CuPy was imported before the simulator."
        sys.meta_path.insert(0, _Finder)

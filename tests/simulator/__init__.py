"""A CUDA simulator: the real CuPy finds two cards, and kernels run on the CPU from the PTX that NVRTC made of them.

It is built to make mistakes show. Work runs only when something waits for it, new memory is full of NaNs, and every
access is checked against the bounds of the live arrays. docs/hardware.md says how to use it, and what it cannot see.

| Part | Job |
| --- | --- |
| `hooks`, `site/` | put it under CuPy as that is imported, in this process and its children |
| `api`, `abi` | CUDA's C functions, and their way from C into Python |
| `cards`, `memory`, `streams` | the state behind those |
| `kernels`, `ptx/`, `*.c` | load a module, translate it to C, and run its threads |
| `counting` | a call's launches, and the sectors and bank conflicts of a block of each |
| `libraries` | NumPy in place of cuBLAS and Thrust, which come with no PTX |
"""

# Every process that a test starts imports this, and some tests count what is imported. So the rest is imported late.
import os
import sys

FOLDER_SETTING = "CUDA_SIMULATOR_DIR"


def is_on() -> bool:
    return FOLDER_SETTING in os.environ


def has_a_driver() -> bool:
    """Whether NVIDIA's own is installed."""
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def obstacle() -> str | None:
    """What keeps it from working here."""
    import importlib.metadata
    import shutil

    if sys.platform != "linux" or not shutil.which("cc"):
        return "The CUDA simulator needs Linux and a C compiler."
    try:
        version = tuple(map(int, importlib.metadata.version("cupy-cuda13x").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        version = ()
    # Earlier ones have CUDA's runtime linked into them, where it cannot be replaced.
    return (
        None if version >= (14, 3) else "The CUDA simulator needs the extra cuda13, with CuPy 14.3 or later."
    )


def settings(folder: str) -> dict[str, str]:
    """The environment in which a new process has the simulator. It keeps what it compiles in `folder`."""
    path = [os.path.join(os.path.dirname(__file__), "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        FOLDER_SETTING: folder,
        "PYTHONPATH": os.pathsep.join(path),
        # Its cubins have their PTX added, so they must not mix with a card's.
        "CUPY_CACHE_DIR": os.path.join(folder, "cupy"),
        "GENERICFUNC_CACHE_DIR": os.path.join(folder, "genericfunc"),
        "CUPY_ACCELERATORS": "",  # CUB comes with no PTX.
    }

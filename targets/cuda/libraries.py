"""Calls of NVIDIA's libraries through CuPy, with their failures as our errors."""

import contextlib
from collections.abc import Iterator

import cupy

from genericfunc import UnavailableError
from targets import DeviceError, OutOfMemoryError
from targets.cuda.captures import is_capturing


def can_be_called() -> bool:
    """Not while the current stream is being captured into a graph: CuPy refuses, or the library spoils the capture."""
    return not is_capturing(cupy.cuda.get_current_stream())


@contextlib.contextmanager
def calling(library: str) -> Iterator[None]:
    if not can_be_called():
        raise DeviceError(
            f"{library} cannot run while its stream is being captured into a graph. "
            "Make this call before the capture or after it."
        )
    try:
        yield
    except ImportError as error:  # CuPy loads a library at its first use.
        raise UnavailableError(
            f"{library} did not load ({error}). Run `pip install 'cupy-cuda13x[ctk]'`, "
            "or 'cupy-cuda12x[ctk]' if that is your CuPy."
        ) from error
    except MemoryError as error:
        raise OutOfMemoryError(f"The card has no room for the work of {library}. {error}") from error
    except RuntimeError as error:
        raise DeviceError(f"{library} failed: {error}") from error

"""The environment variables that the library reads, each at the moment when it is asked for."""

import contextlib
import functools
import math
import os
import shlex
from pathlib import Path

from genericfunc import Error

MAX_THREADS = 1024
"""The most threads that the CPU's pool has room for."""


class SettingError(Error, ValueError):
    """An environment variable holds something that cannot be used."""


def cache_dir() -> Path:
    """``GENERICFUNC_CACHE_DIR``, else the platform's cache folder for this user."""
    if text := os.environ.get("GENERICFUNC_CACHE_DIR"):
        return Path(os.path.expanduser(text)).absolute()
    return _in_the_home("user_cache_path")


def tuning_dir() -> Path:
    """``GENERICFUNC_TUNING_DIR``, else a folder among this user's data: records are dear, unlike cached kernels."""
    if text := os.environ.get("GENERICFUNC_TUNING_DIR"):
        return Path(os.path.expanduser(text)).absolute()
    return _data_dir()


@functools.cache
def _data_dir() -> Path:
    return _in_the_home("user_data_path") / "tuning"


def _in_the_home(place: str) -> Path:
    """For a user with no home, as in some containers, a folder that cannot be made. That costs a warning."""
    import platformdirs  # Slow to import, and only these defaults need it.

    with contextlib.suppress(RuntimeError):
        folder: Path = getattr(platformdirs, place)("genericfunc", appauthor=False)
        if not str(folder).startswith("~"):
            return folder
    return Path(os.devnull, "no-home")


def tuning_seconds() -> float:
    """``GENERICFUNC_AUTOTUNE``; 0 if it is unset or blank."""
    text = os.environ.get("GENERICFUNC_AUTOTUNE", "").strip()
    try:
        seconds = float(text or 0)
    except ValueError:
        seconds = -1
    if not 0 <= seconds < math.inf:
        raise SettingError(
            f"GENERICFUNC_AUTOTUNE is {text!r}. Set it to the seconds for which to tune each new call, "
            "such as 5, or unset it."
        )
    return seconds


def num_threads() -> int | None:
    """``GENERICFUNC_NUM_THREADS``; None if it is unset or blank."""
    text = os.environ.get("GENERICFUNC_NUM_THREADS", "").strip()
    if not text:
        return None
    try:
        count = int(text)
    except ValueError:
        count = 0
    if not 1 <= count <= MAX_THREADS:
        raise SettingError(
            f"GENERICFUNC_NUM_THREADS is {text!r}. Set it to a whole number from 1 to {MAX_THREADS}, "
            "or unset it to use every core that this process may."
        )
    return count


def c_compiler() -> tuple[str, ...]:
    """``CC`` as a program and its arguments; empty if it is unset or blank."""
    text = os.environ.get("CC", "")
    if os.sep in text and os.path.isfile(text):  # A path with spaces needs no quotes.
        return (text,)
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise SettingError(
            f"CC is {text!r}, which cannot be split into words ({error}). "
            "Set it to a C compiler and any arguments, such as 'clang' or 'ccache gcc', or unset it."
        ) from None

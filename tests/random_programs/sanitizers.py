"""How to start a Python whose compiled code ends the process at a sanitizer's first finding."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import require

needs_gcc = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("gcc"), reason="No GNU C here."
)
RUNTIMES = {"address": "libasan.so", "undefined": "libubsan.so", "thread": "libtsan.so"}


def settings_for(sanitizers, level=2):
    """The environment for a list such as ``address,undefined``, which kernels are then built with too.

    Optimising a large kernel with the checks in it takes minutes, which ``level=0`` saves.
    """
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={RUNTIMES[each]}"], text=True).strip()
        for each in sanitizers.split(",")
    ]
    require(
        None if all(Path(each).is_absolute() for each in libraries) else "gcc has no sanitizers.", in_ci=True
    )
    return {
        "CC": f"""env -u LD_PRELOAD sh -c 'exec gcc "$@" -O{level}' gcc -fsanitize={sanitizers}""",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "UBSAN_OPTIONS": "halt_on_error=1",
        "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",
        "OPENBLAS_NUM_THREADS": "1",
    }

"""Compiles the simulator's C into shared libraries, once for all the processes that share its folder."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.simulator import FOLDER_SETTING

HERE = Path(__file__).parent
# Read now, as tests change the environment to see how the product copes.
_FOLDER, _COMPILER, _ENVIRONMENT = (
    Path(os.environ.get(FOLDER_SETTING, "")),
    shutil.which("cc"),
    dict(os.environ),
)
# Integers wrap, memory has no type, and nothing is fused that the PTX does not fuse. A fortified _longjmp would
# refuse to change stacks.
_FLAGS = "-fwrapv -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE"
_FLAGS += " -shared -fPIC -pipe -w -march=native -fno-math-errno"


def build(source: str, *flags: str) -> str:
    path = _FOLDER / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        part = path.with_suffix(f".{os.getpid()}")
        command = [_COMPILER, *_FLAGS.split(), *flags, f"-I{HERE}", "-xc", "-", "-lm", "-o", part]
        subprocess.run(command, input=source.encode(), check=True, env=_ENVIRONMENT)
        part.replace(path)
    return str(path)

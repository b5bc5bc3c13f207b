"""Really installs the example plugins, each into a folder of its own."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """`installed(name)` installs `examples/<name>`, once a process, and returns the folder for PYTHONPATH."""

    @functools.cache
    def install(name):
        folder = tmp_path_factory.mktemp(name)
        # From a copy, since a build leaves files beside its sources.
        leftovers = shutil.ignore_patterns("build", "*.egg-info", "*.so", "__pycache__")
        source = shutil.copytree(EXAMPLES / name, folder / "source", ignore=leftovers)
        options = ["--no-build-isolation", "--no-deps", "--no-index", "--disable-pip-version-check"]
        command = [sys.executable, "-m", "pip", "install", *options, "--target", folder / "site", source]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return str(folder / "site")

    return install

"""Random attention, convolutions, and quantised, sparse and gathered products, against `reference`."""

import os
import platform
from pathlib import Path

import pytest

from tests.conftest import GPUS
from tests.random_programs.layers import FAMILIES
from tests.random_programs.routes import check_layer
from tests.random_programs.sanitizers import needs_gcc, settings_for

IS_LONG = bool(os.environ.get("STRESS"))
FIRST, COUNT = int(os.environ.get("RANDOM_LAYERS_FROM", "0")), 12 if IS_LONG else 1
ROOT = Path(__file__).parents[2]
CPUS = ["cpu", "cpu -mcpu=x86-64", "cpu", "cpu -mcpu=haswell"] if platform.machine() == "x86_64" else ["cpu"]
SCRIPT = "from tests.random_programs.routes import check_layer\ncheck_layer({!r}, {}, {!r})"

long_only = pytest.mark.skipif(not IS_LONG, reason="STRESS=1 runs it.")


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(family, seed):
    check_layer(family, seed, CPUS[seed % len(CPUS)], export=seed % 11 == 10)


@pytest.mark.opencl
def test_a_product_of_symbolic_depth_keeps_its_sums_on_opencl():
    check_layer("dense", 100, "opencl")  # PoCL gets it wrong if a barrier follows the loop over the depth.


@long_only
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", GPUS)
def test_on_a_device(family, kind):
    check_layer(family, FIRST + 100, kind)


@long_only
@needs_gcc
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sanitizers_find_no_stray_access_and_nothing_undefined(python, family):
    python(
        SCRIPT.format(family, FIRST + 200, "cpu"),
        PYTHONPATH=str(ROOT),
        **settings_for("address,undefined", level=0),
    )


@long_only
@pytest.mark.opencl
@pytest.mark.parametrize("family", ["int8", "gather", "sparse"])  # Attention takes it minutes.
def test_the_simulator_finds_no_stray_access_and_no_race(oclgrind, family):
    assert oclgrind(SCRIPT.format(family, FIRST + 300, "opencl")) == ""

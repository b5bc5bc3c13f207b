"""Runs the `opencl` tests on one driver, and fails if another would run them.

    python tools/opencl_drivers.py rusticl --sample
    python tools/opencl_drivers.py intel --prefix .venv/intel -x tests/targets/opencl

Other arguments go to pytest. PoCL is Debian's `pocl-opencl-icd`, and Rusticl its `mesa-opencl-icd`. Intel's runtime
for CPUs comes from `pip install --prefix FOLDER intel-opencl-rt intel-cmplr-lib-rt`.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import attrs
import pytest

from schedules import ScheduleError
from targets import UnsupportedError
from targets.backend import facts
from targets.machine import why_unavailable
from targets.opencl.drivers import working_hardware
from topi.errors import FallbackWarning

ROOT = Path(__file__).resolve().parents[1]


@attrs.frozen
class Driver:
    platform: str
    """The name that it reports."""
    library: str
    """What the loader opens, where ``{prefix}`` is the folder that pip installed into."""


DRIVERS = {
    "pocl": Driver("Portable Computing Language", "libpocl.so.2"),
    "rusticl": Driver("rusticl", "libRusticlOpenCL.so.1"),
    "intel": Driver("Intel(R) OpenCL", "{prefix}/lib/libintelocl.so"),
}
SAMPLE = (
    "tests/targets/opencl",
    "tests/targets/test_numbers.py",
    "tests/schedules/generic/test_by_structure.py",
    "tests/schedules/schedule/test_results.py",
    "tests/topi/ops/test_table.py",
    "tests/topi/dispatch/test_shortcuts.py",
    "tests/topi/graph/test_delegates.py",
)
SCHEDULED_BY_HAND = ("tests/schedules/schedule/", "tests/random_programs/")


class OnlyTheDriver:
    """A pytest plugin that leaves out what does not depend on the driver, and what its device rightly refuses."""

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items[:] = [each for each in items if "oclgrind" not in each.fixturenames]
        for each in items:  # Else it would pass by running on the CPU.
            each.add_marker(pytest.mark.filterwarnings("error:.*needs float64"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            return (yield)
        except (UnsupportedError, FallbackWarning, ScheduleError, AssertionError) as error:
            if (
                "needs float64, which this device lacks" in str(error)
                and "fp64" not in facts("opencl").features
            ):
                pytest.skip("The device has no float64.")
            if "threads in a block" in str(error) and item.nodeid.startswith(SCHEDULED_BY_HAND):
                pytest.skip("The device allows fewer threads than this test binds.")
            raise


def obstacle(driver: Driver) -> str | None:
    """Why the target `opencl` is not that driver, in working order."""
    if (problem := why_unavailable("opencl")) is not None:
        return str(problem)
    first = working_hardware()[0]
    print(f"The target opencl is {first.description}, version {first.handle.driver_version}.", flush=True)
    return None if first.handle.platform.name.strip() == driver.platform else "Another driver came first."


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("driver", choices=DRIVERS)
    parser.add_argument("--sample", action="store_true", help="only a quick, fixed part of the tests")
    parser.add_argument("--prefix", type=Path, default=Path(sys.prefix), help="where pip put Intel's runtime")
    options, for_pytest = parser.parse_known_args()
    driver = DRIVERS[options.driver]
    library = driver.library.format(prefix=options.prefix.resolve())
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="opencl-vendors-") as vendors:
        Path(vendors, f"{options.driver}.icd").write_text(f"{library}\n")
        os.environ.pop("OCL_ICD_FILENAMES", None)
        os.environ.update(OCL_ICD_VENDORS=vendors, RUSTICL_ENABLE="llvmpipe")
        if (problem := obstacle(driver)) is not None:
            sys.exit(f"The tests cannot run on {options.driver} ({library}). {problem}")
        arguments = ["-q", "-m", "opencl", *(SAMPLE if options.sample else ()), *for_pytest]
        return pytest.main(arguments, plugins=[OnlyTheDriver()])


if __name__ == "__main__":
    sys.exit(main())

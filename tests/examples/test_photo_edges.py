"""The demo really runs."""

import re
from pathlib import Path

import pytest

import targets
from tests.conftest import GPUS

DEMO = Path(__file__).parents[2] / "examples" / "photo_edges.py"


@pytest.mark.parametrize("kind", GPUS)
def test_the_demo_agrees_with_numpy_on_every_target_and_times_no_simulator(python, tmp_path, kind):
    picture = tmp_path / "edges.png"
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["--out", {str(picture)!r}]
        runpy.run_path({str(DEMO)!r}, run_name="__main__")
    """
    printed = python(script, GENERICFUNC_PLUGINS="-opencl" if kind == "cuda" else "-cuda")
    rows = re.findall(r"== (\w+): (.*), largest difference (\S+)", "\n".join(printed))
    assert {"cpu", kind, "reference"} <= {name for name, _, _ in rows}
    for name, speed, difference in rows:
        assert float(difference) < 1e-5
        assert (" ms" in speed) != ("Simulator" in targets.facts(name).model)
    assert picture.read_bytes().startswith(b"\x89PNG")

"""The demo's operator, and the demo itself on CUDA."""

import re
from pathlib import Path

import numpy as np
import pytest

skimage = pytest.importorskip("skimage")
DEMO = Path(__file__).parents[2] / "examples" / "photo_edges.py"


def test_the_edges_agree_with_numpys(target):
    from examples.photo_edges import edges, edges_in_numpy

    photo = skimage.data.astronaut()[100:163, 180:281]
    np.testing.assert_allclose(edges(photo), edges_in_numpy(photo), atol=1e-5)


@pytest.mark.cuda
def test_the_demo_finds_the_whole_photographs_edges_on_cuda_and_times_no_simulator(python, tmp_path):
    import targets

    script = f"""
        import runpy, sys
        sys.argv[1:] = ["--out", {str(tmp_path / "edges.png")!r}]
        runpy.run_path({str(DEMO)!r}, run_name="__main__")
    """
    (line,) = (each for each in python(script) if each.startswith("== cuda"))
    assert float(re.search(r"largest difference (\S+)", line)[1]) < 1e-5
    assert (" ms" in line) != ("Simulator" in targets.facts("cuda").model)

"""The examples of the manual, and the demo, really run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(python, page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert python("\n".join([*blocks, "print('done')"]))[-1] == "done"


@pytest.mark.opencl
def test_the_demo_agrees_with_numpy_on_every_target(python, tmp_path):
    picture = tmp_path / "edges.png"
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["--out", {str(picture)!r}]
        runpy.run_path({str(ROOT / "examples" / "photo_edges.py")!r}, run_name="__main__")
    """
    differences = dict(re.findall(r"== (\w+): .* largest difference (\S+)", "\n".join(python(script))))
    assert {"cpu", "opencl", "reference"} <= differences.keys()
    assert max(map(float, differences.values())) < 1e-5
    assert picture.read_bytes().startswith(b"\x89PNG")

import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "dispatch.md"


def test_the_examples_of_the_manual_run_in_order(python):
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    assert any(line.startswith("runs") for line in python("\n".join(blocks)))

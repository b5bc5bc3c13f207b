"""A seeded sample of ONNX's own cases. `make onnx` runs them all."""

import random
import re
from pathlib import Path

from tools.onnx_cases import cases, outcome

SAMPLE = {"reference": 150, "cpu": 40, "opencl": 12, "cuda": 150}


def test_a_sample_passes_or_is_refused_and_most_of_it_passes(target):
    kind = target.kind.name
    names = random.Random(kind).sample(sorted(cases()), SAMPLE[kind])
    results = {name: outcome(name, kind) for name in names}
    assert {name: cause for name, (result, cause) in results.items() if result == "failed"} == {}
    assert sum(result != "refused" for result, _ in results.values()) >= 0.7 * len(names)


def test_the_table_of_operators_lists_every_converter():
    from topi.onnx.table import converted, newest_opset

    page = (Path(__file__).parents[3] / "docs" / "onnx-operators.md").read_text()
    listed = set(re.findall(r"^\| (\S+) \| a converter", page, re.MULTILINE))
    assert listed == {f"{domain}.{name}".lstrip(".") for domain, name in converted() if newest_opset(domain)}

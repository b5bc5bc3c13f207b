"""A seeded sample of ONNX's own cases. `make onnx` runs them all."""

import re
import unittest
from pathlib import Path
from unittest import mock

import onnx.defs
import pytest

from tools.onnx_cases import cases, held_to_the_list, outcome, pinned_refusals, sample

SAMPLE = {"reference": 150, "cpu": 40, "opencl": 12, "cuda": 12}


@pytest.mark.long
def test_a_sample_passes_but_for_the_cases_that_are_listed_as_refused(target):
    kind = target.kind.name
    results = {
        name: held_to_the_list(name, *outcome(name, kind)) for name in sample(cases(), SAMPLE[kind], kind)
    }
    assert {name: cause for name, (result, cause) in results.items() if result == "failed"} == {}


@pytest.mark.long
def test_an_operator_that_is_lost_fails_its_cases(monkeypatch):
    monkeypatch.setattr("topi.onnx.backend.prepare", mock.Mock(side_effect=unittest.SkipTest("no Abs")))
    kind, cause = held_to_the_list("test_abs", *outcome("test_abs", "reference"))
    assert kind == "failed" and "no Abs" in cause


def test_a_listed_case_that_passes_must_leave_the_list():
    kind, cause = held_to_the_list(min(pinned_refusals()), "passed", "")
    assert kind == "failed" and "no longer refused" in cause


def test_the_table_of_operators_lists_every_converter():
    from topi.onnx.registry import converted

    page = (Path(__file__).parents[3] / "docs" / "onnx-operators.md").read_text()
    listed = set(re.findall(r"^\| (\S+) \| a converter", page, re.MULTILINE))
    standard = [(domain, name) for domain, name in converted() if onnx.defs.has(name, domain)]
    assert listed == {f"{domain}.{name}".lstrip(".") for domain, name in standard}

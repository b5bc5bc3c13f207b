import re
import sys

import numpy as np
import pytest

from topi.cli import main

MODULE = """
import numpy as np, topi
from schedules import te

@topi.operator
def twice(x):
    return te.compute(x.shape, lambda *at: x[at] * 2)

twice.register_kernel("reference", lambda x: x * 3, name="thrice", priority=3)
twice.register_kernel("reference", lambda x: 1 / 0, name="broken", priority=2)
twice.register_kernel("reference", lambda x: x + x, name="for_integers", dtype="int32", priority=1)
twice.register_kernel("reference", lambda x: twice(x), name="handing_on")
"""


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Gives its status, the cells of each row, and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words):
        status = main(["bench", *words, "--seconds=0"])
        out, err = capsys.readouterr()
        return status, [re.split(r"  +", line) for line in out.split("\n\n")[0].splitlines()[1:]], out + err

    return run


def test_each_target_has_a_time_an_error_and_a_path(bench):
    status, rows, text = bench("softmax", "float32[4,33]", "axis=0", "--target=cpu", "--target=reference")
    assert status == 0 and [row[:2] for row in rows] == [["cpu", "definition"], ["reference", "definition"]]
    assert all(re.fullmatch(r"[\d.]+ [µm]?s", row[2]) and float(row[3]) < 1e-6 for row in rows)
    assert "schedule_auto" in rows[0][4] and "median" in text


def test_each_implementation_that_applies_has_a_row(bench, tmp_path):
    (tmp_path / "benched.py").write_text(MODULE)
    status, rows, _ = bench("benched:twice", "float32[9]", "--target=reference", "--implementations")
    assert [row[1].split()[0] for row in rows] == ["thrice", "broken", "handing_on", "definition"]
    assert [float(rows[at][3]) for at in (0, 2, 3)] == [0.5, 0, 0] and "benched.py:9" in rows[0][4]
    assert status == 1 and rows[1][2] == "failed" and "ZeroDivisionError" in rows[1][3]


@pytest.mark.opencl
def test_copies_count_only_when_asked_for(bench):
    _, rows, text = bench("negative", "float32[9]", "--target=opencl")
    assert "copies" not in rows[0][4] and "on the device already" in text
    _, rows, text = bench("negative", "float32[9]", "--target=opencl", "--copies")
    assert "2 copies" in rows[0][4] and "back count" in text


def test_indices_are_valid_and_a_file_keeps_its_values(bench):
    assert bench("take", "float32[3]", "int64[50]", "--target=reference")[0] == 0
    np.save("far.npy", np.array([7]))
    status, _, text = bench("take", "float32[3]", "far.npy", "--target=reference")
    assert status == 2 and "outside" in text

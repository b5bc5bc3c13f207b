"""Whatever is typed gives a result or an error of ours."""

import json
import pickle
import sys

import numpy as np
import pytest

import topi
from genericfunc import Error, Target
from schedules import te
from tests.stress.mutating import VALUES, changed_data, changed_text, fuzz
from topi.cli import main

TARGETS = [
    "cuda -arch=sm_90 -libs=cublas,cudnn -max_num_threads=512 -index=1",
    "llvm -mcpu=haswell -mattr=+avx2,-fma -num-cores 4 -mtriple=x86_64-linux-gnu",
    "opencl -keys=mali,gpu -device=mali -model='a b' -host='cpu -mcpu=znver3'",
    "nvidia/nvidia-a100 -tag=x",
    "reference",
    '{"kind": "cuda", "libs": ["cublas"], "host": {"kind": "cpu", "num-cores": 2}}',
]
CONFIGS = [
    {"kind": "cuda", "arch": "sm_80", "libs": ["cublas"], "index": 0, "keys": ["a", "gpu"], "model": "m"},
    {"kind": "cpu", "mattr": ["+avx2"], "num-cores": 2, "device": "d", "host": {"kind": "c", "tag": "t"}},
    {"tag": "nvidia/nvidia-a100", "max_num_threads": 64, "host": "cpu"},
]
OBJECTS = [b"cpu", 1j, np.int64(3), np.float32("nan"), np.ones(2), np.str_("a"), {1: 2}, {"a"}, int]


def read_target(spec):
    target = Target(spec)
    assert Target(str(target)) == target == pickle.loads(pickle.dumps(target))


def test_a_target_string_reads_back_or_is_refused():
    fuzz(lambda numbers: changed_text(numbers, TARGETS), read_target, quick=500, long=10_000)


@pytest.mark.parametrize(("form", "values"), [(dict, VALUES + OBJECTS), (json.dumps, VALUES)])
def test_a_target_as_data_reads_back_or_is_refused(form, values):
    def draw(numbers):
        return form(changed_data(numbers, numbers.choice(CONFIGS), values))

    fuzz(draw, read_target, quick=300, long=4000)


def test_a_shape_specification_is_applied_or_refused():
    samples = ["n d, d", "... n d, d", "*batch 3, _", "*b d, *c", "2 3, 3", "n _, ..."]
    x, w = te.placeholder((2, 3)), te.placeholder((3,))

    def read(text):
        @topi.operator(shapes=text)
        def scaled(x, w):
            return te.compute(x.shape, lambda i, j: x[i, j] * w[j])

        assert scaled(x, w).shape == (2, 3)

    fuzz(lambda numbers: changed_text(numbers, samples), read, quick=200, long=3000)


def test_einsum_accepts_what_numpy_does_and_agrees_with_it():
    samples = [
        "ij,jk->ik",
        "ii,i",
        "...j,jk",
        "i...,...->...i",
        "ij,Jk->",
        "ij,ij,jk->k",
        "ji",
        "...,...i->i...",
    ]

    def draw(numbers):
        text = changed_text(numbers, samples)
        ranks = [
            numbers.choice([len(each.replace("...", "a")), 2]) for each in text.split("->")[0].split(",")
        ]
        return text, [[numbers.choice([2, 2, 2, 2, 1, 0]) for _ in range(min(rank, 5))] for rank in ranks]

    def read(given):
        text, shapes = given
        operands = [np.arange(1, 1 + np.prod(each, dtype=int)).reshape(each) for each in shapes]
        try:
            expected = np.einsum(text, *operands)
        except ValueError:
            expected = None
        try:
            with Target("reference"):
                result = topi.einsum(text, *operands)
        except Error as error:
            assert expected is None or "\0" in text, error  # NumPy stops reading at a null.
            raise
        if expected is None:
            assert " " in text  # Which NumPy forbids inside an arrow or an ellipsis.
        else:
            np.testing.assert_array_equal(result, expected, strict=True)

    fuzz(draw, read, quick=300, long=5000)


COMMANDS = [
    ["explain", "matmul", "float32[4,8]", "float32[8,2]"],
    ["explain", "topi.sum", "x.npy", "axis=(0,1)", "keepdims=True", "--loops"],
    ["explain", "concat", "[int8[2,3],int8[1,3]]", "axis=0"],
    ["explain", "einsum", "'ij->i'", "float64[2,3]"],
    ["compile", "topi:softmax", "float32[n,3]", "axis=-1", "--size", "n=2", "--report"],
    ["run", "topi:add", "x.npy", "1.5"],
    ["run", "topi:tanh", "inputs.npz", "--profile"],
]


def test_a_command_line_ends_with_a_status(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    np.save("x.npy", np.ones((2, 3), "float32"))
    np.savez("inputs.npz", x=np.ones(3))

    def draw(numbers):
        words = [*numbers.choice(COMMANDS)]
        at = numbers.randrange(1, len(words))
        # No shell can pass a null.
        words[at] = changed_text(numbers, [words[at]]).replace("\0", "")
        return [*words, "--target", "reference"]

    def read(words):
        try:
            status = main(words)
        except SystemExit as leaving:
            status = leaving.code
        assert (status, bool(capsys.readouterr().err)) in ((0, False), (2, True))
        return status == 0

    fuzz(draw, read, quick=100, long=2000)

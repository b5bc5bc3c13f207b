"""Holds real models against ONNX Runtime. The status is 1 if one differs by more than the tolerance."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

import topi

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.zoo import MODELS, UNTRAINED

KNOWN = MODELS | UNTRAINED


def error_of(name, target):
    model = KNOWN[name]
    path, start = model.path(), time.perf_counter()
    with topi.fallback("raise"):
        module = topi.compile(topi.onnx.load(path), target)
    seconds, session, errors = time.perf_counter() - start, onnxruntime.InferenceSession(path), []
    for batch in (1, 2):
        inputs = model.inputs(batch)
        theirs = session.run(None, inputs)[0]
        errors.append(np.abs(module(**inputs) - theirs).max() / np.abs(theirs).max())
    print(
        f"{name:24}{target:8}error {max(errors):.1e}, {len(module.report().kernels)} kernels, built in {seconds:.0f} s",
        flush=True,
    )
    return max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(KNOWN))
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    return int(not all([error_of(name, options.target) <= KNOWN[name].tolerance for name in options.names]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())

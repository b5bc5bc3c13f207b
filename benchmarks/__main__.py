"""``python -m benchmarks [SUITE[:WORD] ...]`` prints our time, each peer's, and how many times ours that is."""

import importlib
import sys

import targets
from benchmarks.harness import report

SUITES = (
    "dispatch",
    "start",
    "plugins",
    "eager",
    "injective",
    "images",
    "reductions",
    "contractions",
    "spellings",
    "convolutions",
    "layers",
    "weights",
    "sorting",
    "random_numbers",
    "scans",
    "sparse",
    "graphs",
    "control",
    "training",
    "models",
    "decoders",
    "speech",
    "tuning",
    "scaling",
    "cluster",
    "launches",
    "gpu",
    "gpu_models",
)


def main() -> None:
    facts = targets.facts("cpu")
    print(f"{facts.model}, {facts.cores} cores, {8 * facts.vector_bytes}-bit vectors")
    for wanted in sys.argv[1:] or SUITES:
        suite, _, word = wanted.partition(":")
        if suite not in SUITES:
            raise SystemExit(f"There is no suite {suite!r}. The suites are {', '.join(SUITES)}.")
        print(f"\n{suite}", flush=True)
        module = importlib.import_module(f"benchmarks.{suite}")
        if suite == "launches":  # It counts, in a process that has the simulator.
            module.main([word])
        else:
            report(case for case in module.cases() if word in case.name)


main()

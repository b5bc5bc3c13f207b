"""Holds random programs against `reference`. The status is 1 if any of them fails."""

import argparse
import random
import sys

from tests.random_programs.fuzzing import CPUS, FUZZERS, fuzz

parser = argparse.ArgumentParser("python -m tests.random_programs", description=__doc__)
parser.add_argument("--from", dest="first", type=int, help="the first seed; by default a random one")
parser.add_argument("--count", type=int, default=1000, help="how many programs")
parser.add_argument("--kind", action="append", choices=FUZZERS, help="only these fuzzers")
parser.add_argument(
    "--target", action="append", help="by default this CPU and its narrower sets; 'qemu' is Arm"
)
parser.add_argument("--patience", type=float, default=300, help="the seconds after which a program has hung")
options = parser.parse_args()

first = random.randrange(10**9) if options.first is None else options.first
if first < 0 or options.count < 1 or options.patience <= 0:
    parser.error("--from cannot be negative, and --count and --patience must be positive")
seeds = range(first, first + options.count)
print(f"Seeds {seeds[0]} to {seeds[-1]}", flush=True)
sys.exit(bool(fuzz(seeds, options.kind or list(FUZZERS), options.target or CPUS, options.patience)))

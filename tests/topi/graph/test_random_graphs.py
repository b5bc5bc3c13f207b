"""Random graphs, fused and delegated, against eager calls on `reference`.

``STRESS=1`` tries more seeds, and ``RANDOM_GRAPHS=500`` so many.
"""

import os

import pytest

import topi
from tests.conftest import GPUS
from tests.random_programs.graphs import BATCH, Program, agree, captured, check_fused, check_jitted

FIRST = int(os.environ.get("RANDOM_GRAPHS_FROM", "0"))
COUNT = int(os.environ.get("RANDOM_GRAPHS", "60" if os.environ.get("STRESS") else "8"))
SEEDS = range(FIRST, FIRST + COUNT)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fused_graph_agrees(seed):
    check_fused(seed, "cpu")


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_jitted_function_agrees_as_its_sizes_change(seed):
    check_jitted(seed, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", [check_fused, check_jitted])
def test_a_graph_agrees_on_cuda(check, seed):
    check(seed, "cuda")


@pytest.mark.parametrize("kind", GPUS)
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_graph_that_is_split_at_random_agrees(seed, kind):
    program, is_symbolic = Program(seed + 200_000), seed % 8 >= 4
    graph = captured(program, is_symbolic=is_symbolic)
    pin = {node.name: program.choose.choice([kind, kind, "cpu"]) for node in graph.nodes}
    module = topi.compile(graph, "cpu", delegates=[kind], pin=pin)
    for batch in (BATCH, 2) if is_symbolic else (BATCH,):
        agree(program, module, batch)

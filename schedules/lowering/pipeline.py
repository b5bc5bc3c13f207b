"""Lowering, as a list of passes."""

import functools
from collections.abc import Callable, Sequence

import attrs

from schedules.ir.expr import BY_AGE, Var, variables_in
from schedules.ir.loops import Kernel, free_names
from schedules.ir.program import Program
from schedules.lowering.cooperation import cooperate
from schedules.lowering.hoist import hoist_scalars
from schedules.lowering.loop_peeling import peel_loops
from schedules.lowering.program import build_program
from schedules.lowering.simplify import simplify
from schedules.lowering.strip_mine import strip_mine
from schedules.lowering.tensorize import tensorize
from schedules.lowering.unswitch import unswitch_loops
from schedules.lowering.written import assign_tasks
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import Tensor


def lower(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    name: str = "main",
    *,
    vector_bytes: int | None = None,
    warp_size: int = 1,
    block_threads: int | None = None,
    simple_mode: bool = False,
) -> Program:
    """The loops that `schedule` stands for; print the result to see them.

    With `vector_bytes`, vectorized loops are cut to that width. With `warp_size`, so many threads exchange values
    without shared memory. `block_threads` is the most in a GPU's block. `simple_mode` is TVM's, and changes nothing.
    """
    passes: list[Callable[[Kernel], Kernel]] = [
        functools.partial(assign_tasks, block_threads=block_threads),
        # Early, since simplifying takes guards for granted, and this lifts some statements out of theirs.
        functools.partial(cooperate, warp_size=warp_size),
        tensorize,  # Before loops of one trip are dropped.
        simplify,  # Fused axes cancel before anything looks at indices.
    ]
    if vector_bytes is not None:
        # Cutting adds guards, which loop peeling has to see.
        passes += [unswitch_loops, functools.partial(strip_mine, vector_bytes=vector_bytes), simplify]
    passes += [peel_loops, simplify, hoist_scalars, _with_parameters]
    program = build_program(schedule, args, str(name))
    for loop_pass in passes:
        program = program.map_kernels(loop_pass)
    return program


def _with_parameters(kernel: Kernel) -> Kernel:
    grid = sorted(variables_in(*kernel.threads.values()), key=BY_AGE)
    return attrs.evolve(kernel, parameters=tuple(dict.fromkeys([*free_names(kernel.body), *grid])))

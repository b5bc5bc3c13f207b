"""Lowering, as a list of passes."""

import functools
from collections.abc import Callable, Sequence

import attrs

from schedules.ir.expr import Var
from schedules.lowering.hoisting import hoist_scalars
from schedules.lowering.loops import Kernel, Program, free_names
from schedules.lowering.partition import partition
from schedules.lowering.program import build_program
from schedules.lowering.simplification import simplify
from schedules.lowering.stripping import strip_vectors
from schedules.schedule.schedule import Schedule
from schedules.te.tensor import Tensor


def lower(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    name: str = "main",
    *,
    vector_bytes: int | None = None,
    simple_mode: bool = False,
) -> Program:
    """The loops that `schedule` stands for; print the result to see them.

    With `vector_bytes`, vectorized loops are cut to that width. `simple_mode` is TVM's, and changes nothing.
    """
    # Fused axes cancel before anything looks at indices.
    passes: list[Callable[[Kernel], Kernel]] = [simplify]
    if vector_bytes is not None:
        # Cutting adds guards, which partitioning has to see.
        passes += [functools.partial(strip_vectors, vector_bytes=vector_bytes), simplify]
    passes += [partition, simplify, hoist_scalars, _with_parameters]
    program = build_program(schedule, args, str(name))
    for each in passes:
        program = program.map_kernels(each)
    return program


def _with_parameters(kernel: Kernel) -> Kernel:
    grid = sorted(
        {each for size in kernel.threads.values() for each in size.variables}, key=lambda v: v.serial
    )
    return attrs.evolve(kernel, parameters=tuple(dict.fromkeys([*free_names(kernel.body), *grid])))

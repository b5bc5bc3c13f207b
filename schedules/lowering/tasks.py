"""Lowers an extern that writes its own kernels, and gives their tasks to the target's threads."""

from collections.abc import Iterator, Sequence

import attrs

from schedules.ir.builder import TASKS, Builder
from schedules.ir.expr import ZERO, Var, variables_in
from schedules.ir.loops import Buffer, For, If, Kernel, replace
from schedules.ir.program import Repeat, Step
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.lowering.work import cycles
from schedules.te.tensor import ExternOp

_BLOCK = 32  # Tasks are long and few, so small blocks spread them over more of a GPU.


def written_steps(
    op: ExternOp, buffers: Sequence[Buffer], known: Ranges, numbers: Iterator[int], temporaries: list[Buffer]
) -> list[Step]:
    """The steps of `op` on its inputs and outputs. It adds to `temporaries`, and `numbers` tell kernels apart."""
    assert op.kernels is not None
    builder, sizes = Builder(), variables_in(*(size for buffer in buffers for size in buffer.shape))
    op.kernels(builder, *map(builder.array, buffers))
    temporaries += builder.temporaries

    def finished(kernel: Kernel, ranges: Ranges) -> Kernel:
        (loop,) = kernel.body
        assert isinstance(loop, For)
        body = (attrs.evolve(loop, work=cycles(loop.body, sizes)),)
        name, ranges = f"kernel_{op.name}_{kernel.label}_{next(numbers)}", ranges.assuming(loop.stop > 0)
        return attrs.evolve(kernel, name=name, body=body, known=ranges, work=cycles(body, sizes))

    def finished_step(step: Kernel | Repeat) -> Step:
        if isinstance(step, Kernel):
            return finished(step, known)
        ranges = known.within(step.variable, step.start, step.stop)
        return attrs.evolve(step, kernels=tuple(finished(kernel, ranges) for kernel in step.kernels))

    return list(map(finished_step, builder.steps))


def assign_tasks(kernel: Kernel, block_threads: int | None) -> Kernel:
    """Makes a loop of tasks parallel, or binds it to a grid of blocks with at most so many threads."""
    match kernel.body:
        case (For(task, _, count, body) as loop,) if loop.kind == TASKS:
            if block_threads is None:
                return attrs.evolve(kernel, body=(attrs.evolve(loop, kind="parallel"),))
            block, thread, width = Var("block"), Var("thread"), convert(min(_BLOCK, block_threads))
            threads = {"blockIdx.x": (count + width - 1) // width, "threadIdx.x": width}
            own = If(block * width + thread < count, replace(body, {task: block * width + thread}))
            inner = For(thread, ZERO, width, (own,), "threadIdx.x")
            grid = For(block, ZERO, threads["blockIdx.x"], (inner,), "blockIdx.x")
            return attrs.evolve(kernel, body=(grid,), threads=threads)
    return kernel

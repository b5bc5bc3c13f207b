"""Lowers the stages and externs whose kernels are written with a `Builder`, and gives tasks to the target's threads."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import attrs

from genericfunc import Target
from schedules.ir.builder import TASKS, Builder
from schedules.ir.expr import TRUE, ZERO, Combiner, Expr, Read, Var, rewrite, substitute, substituter
from schedules.ir.loops import Buffer, For, If, Kernel, Load, free_names, replace
from schedules.ir.program import Repeat, Step
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.lowering.accumulation import add_compensated, joined
from schedules.lowering.bounds import loop_axes, within_axes
from schedules.lowering.elements import ReadLowering, inside
from schedules.lowering.storage import store
from schedules.lowering.work import cycles
from schedules.schedule.stage import Stage
from schedules.te.tensor import ExternOp, Tensor, WriteOp

_BLOCK = 32  # Tasks are long and few, so small blocks spread them over more of a GPU.


class StageBuilder(Builder):
    """What `Stage.write_kernels` gives its writer. A *point* maps each of a stage's axes to an index."""

    def __init__(self, stage: Stage, elements: ReadLowering, known: Ranges) -> None:
        super().__init__()
        self.stage = stage
        """The stage that the kernels are to compute."""
        self._elements, self._known = elements, known

    def evaluate(
        self,
        stage: Stage,
        values: Sequence[Expr],
        point: Mapping[Expr, Expr],
        *,
        where: Expr = TRUE,
        held: Mapping[Tensor, Expr] | None = None,
    ) -> list[Expr]:
        """Parts of the body of `stage` at a point, in terms of loads. It adds the checks of indices from data.

        The point must be within the stage's ranges wherever `where` holds. Elsewhere every load gives zero. `held`
        has the element to take for any read of a tensor that is not stored.
        """
        axes = (*loop_axes(stage.op), *stage.op.reduce_axis)
        simplify = Simplifier(within_axes(self._known, [x for x in axes if not (x.start + x.extent).reads]))
        placed, given = substituter(point), held or {}

        def masked(node: Expr) -> Expr:
            return Load(node.buffer, node.index, node.mask & where) if isinstance(node, Load) else node

        def resolved(node: Expr) -> Expr:
            return given[node.tensor] if isinstance(node, Read) and node.tensor in given else node

        def finish(value: Expr) -> Expr:
            return rewrite(placed(rewrite(simplify(value), masked)), resolved)

        checks, found = self._elements.load(self._elements.mark(stage, values), finish)
        for check in checks:
            self.add(If(where, (check,)))
        return found

    def accumulate(self, totals: Sequence[Load], combiner: Combiner, values: Sequence[Expr]) -> None:
        """Joins `values` to these local elements."""
        for statement in joined(combiner, totals, values):
            self.add(statement)

    def add_compensated(self, total: Load, lost: Load, term: Expr) -> None:
        """Adds `term` to a local total by Kahan's method. `lost` starts at zero."""
        for statement in add_compensated(total, lost, term):
            self.add(statement)

    def store(self, values: Sequence[Expr], point: Mapping[Expr, Expr]) -> None:
        """Writes the stage's results at a point. Of a scan's steps, it leaves out those that nothing later reads."""
        op, tensors = self.stage.op, self.stage.destinations
        places = op.places if isinstance(op, WriteOp) else [op.indices] * len(tensors)
        for tensor, place, value in zip(tensors, places, values, strict=True):
            write = store(self.element(tensor, [substitute(index, point) for index in place]), value)
            if op.time not in point or (ring := self._elements.rings.get(tensor)) is None:
                self.add(write)
            elif ring.last:
                self.add(If(point[op.time] >= op.time.start + op.time.extent - ring.last, (write,)))

    def element(self, tensor: Tensor, indices: Sequence[Expr]) -> Load:
        """Where an element of a stored tensor lies. Nothing checks the indices."""
        return self._elements.element(tensor, indices)

    def locate(self, point: Mapping[Expr, Expr], *, where: Expr = TRUE) -> tuple[list[Expr], Expr]:
        """The indices at which a scatter writes a point, and whether it may. It adds the report of a bad one."""
        op, elements = self.stage.op, self._elements
        place = Read(self.stage.destinations[0], op.indices)
        if place not in elements.checked_reads[self.stage]:
            return self.evaluate(self.stage, op.indices, point, where=where), where
        allowed, *indices = self.evaluate(self.stage, [inside(place), *op.indices], point, where=where)
        self.add(If(where & ~allowed, elements.report(elements.fault(op.name, place))))
        return indices, where & allowed

    def write(self, numbered: Callable[[str], str]) -> list[Step]:
        """Internal: runs the writer, and gives its steps."""
        assert self.stage.writer is not None
        writer, target = self.stage.writer
        with Target.current() or target or contextlib.nullcontext():
            writer(self)
        extents = tuple(axis.extent for axis in self.stage.op.axis)
        return _finished(self, self.stage.op.name, self._known, extents, numbered)


def extern_steps(
    op: ExternOp,
    buffers: Sequence[Buffer],
    known: Ranges,
    numbered: Callable[[str], str],
    temporaries: list[Buffer],
) -> list[Step]:
    """The steps of `op` on its inputs and outputs. It adds to `temporaries`, and `numbered` names each kernel."""
    assert op.kernels is not None
    builder = Builder()
    op.kernels(builder, *map(builder.array, buffers))
    temporaries += builder.temporaries
    return _finished(builder, op.name, known, (), numbered)


def _finished(
    builder: Builder, owner: str, known: Ranges, extents: tuple[Expr, ...], numbered: Callable[[str], str]
) -> list[Step]:
    """No kernel is launched unless all `extents` are positive."""
    known = known.assuming(*builder.bounds, *(extent > 0 for extent in extents))

    def finished(kernel: Kernel, ranges: Ranges, trip: Var | None = None) -> Kernel:
        (loop,) = kernel.body
        assert isinstance(loop, For)
        sizes = {name for name in free_names(kernel.body) if type(name) is Var and name is not trip}
        return attrs.evolve(
            kernel,
            name=numbered(f"{owner} {kernel.label}"),
            label=f"{owner}.{kernel.label}",
            body=(attrs.evolve(loop, work=cycles(loop.body, sizes)),) if loop.kind == TASKS else (loop,),
            extents=(*kernel.extents, *extents),
            known=ranges.assuming(loop.stop > 0),
            work=builder.written_out(cycles(kernel.body, sizes)),
        )

    def finished_step(step: Kernel | Repeat) -> Step:
        if isinstance(step, Kernel):
            return finished(step, known)
        ranges = known.within(step.variable, step.start, step.stop)
        return attrs.evolve(
            step, kernels=tuple(finished(each, ranges, step.variable) for each in step.kernels)
        )

    return [
        finished_step(step)
        for step in builder.steps
        if isinstance(step, Repeat) or step.extents[0] is not ZERO
    ]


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
            return attrs.evolve(
                kernel,
                body=(grid,),
                threads={tag: substitute(x, kernel.derived) for tag, x in threads.items()},
            )
    return kernel

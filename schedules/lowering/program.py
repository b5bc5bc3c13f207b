"""Builds a whole program from a schedule: its buffers, and a kernel or a library call for each stored stage."""

import itertools
import re
from collections.abc import Sequence

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import ONE, ZERO, Axis, Expr, Var, axes_in, variables_in, varies
from schedules.ir.loops import Block, Buffer, For, If, Kernel, find
from schedules.ir.operations import conjunction
from schedules.ir.program import Extern, Program, Repeat, Step
from schedules.ir.promotion import apply, convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import guards
from schedules.ir.wrapping import assumed_to_fit
from schedules.lowering.alternatives import with_conditions
from schedules.lowering.bounds import Access, from_data, unproved_accesses, within_axes
from schedules.lowering.donation import donations
from schedules.lowering.elements import ReadLowering
from schedules.lowering.folding import Ring, grouped_tensors, rings_of
from schedules.lowering.nest import Nest
from schedules.lowering.placement import check_attachments
from schedules.lowering.storage import KernelContext, Loop, LoopContext
from schedules.lowering.work import cycles
from schedules.lowering.written import StageBuilder, extern_steps
from schedules.schedule.nested import flattened
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage, with_producers
from schedules.schedule.time_loops import group_of, holds_its_time, time_loops
from schedules.te.tensor import ComputeOp, ExternOp, PlaceholderOp, Tensor


def check_arguments(schedule: Schedule, args: Sequence[Tensor | Var]) -> None:
    """Refuses a list of arguments with which the schedule cannot run."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"Expected a schedule, from te.create_schedule, not {schedule!r}.")
    if not isinstance(args, tuple | list) or not all(isinstance(argument, Tensor | Var) for argument in args):
        raise ScheduleError(f"The arguments must be a list of tensors and te.var variables, not {args!r}.")
    for axis in (argument for argument in args if isinstance(argument, Axis)):
        raise ScheduleError(f"The argument {axis.name!r} is an axis. A scalar argument is a te.var.")
    listed = set(args)
    if len(listed) != len(args):
        raise ScheduleError(f"An argument is listed twice: {list(args)}.")
    written = {tensor for stage in schedule.stages for tensor in stage.destinations}
    for tensor in (tensor for stage in schedule.stages for tensor in stage.op.input_tensors):
        if tensor not in written and tensor not in listed:
            raise ScheduleError(f"The input {tensor.name!r} is read, but is not among the arguments.")
    for tensor in (argument for argument in args if isinstance(argument, Tensor)):
        if (
            tensor not in written
            and tensor not in schedule.given
            and not isinstance(tensor.op, PlaceholderOp)
        ):
            raise ScheduleError(f"The argument {tensor.name!r} is not computed by this schedule.")
    for op in schedule.outputs:
        if listed.isdisjoint(op.outputs):
            raise ScheduleError(f"The output {op.name!r} is not among the arguments.")


def buffer_for(tensor: Tensor) -> Buffer:
    """A new buffer with the name, dtype, shape and strides of `tensor`."""
    strides = None if tensor.op.strides is None else tuple(map(convert, tensor.op.strides))
    return Buffer(tensor.name, str(tensor.dtype), tuple(map(convert, tensor.shape)), strides)


def build_program(schedule: Schedule, args: Sequence[Tensor | Var], name: str) -> Program:
    check_arguments(schedule, args)
    listed = {argument: buffer_for(argument) for argument in args if isinstance(argument, Tensor)}
    all_stages, aliases = flattened(schedule)
    needed_whole = {x for stage in all_stages if isinstance(stage.op, ExternOp) for x in stage.op.inputs}
    needed_whole.update(listed, aliases.values())
    rings = rings_of(all_stages, needed_whole | aliases.keys())
    stored = [stage for stage in all_stages if _is_stored(stage, needed_whole)]
    check_attachments(all_stages)
    virtual = {tensor for stage in set(all_stages).difference(stored) for tensor in stage.destinations}
    for copy, base in donations(all_stages, needed_whole | virtual | aliases.keys()).items():
        if copy.destinations[0] not in rings:
            aliases[base] = aliases.get(copy.destinations[0], copy.destinations[0])
            stored.remove(copy)
    destinations = (aliases.get(tensor, tensor) for stage in stored for tensor in stage.destinations)
    groups = grouped_tensors(all_stages)
    inner = {
        own: _temporary(own, rings.get(own), groups.get(own)) for own in destinations if own not in listed
    }
    buffers = listed | inner
    buffers |= {alias: buffers[tensor] for alias, tensor in aliases.items()}
    replaced = [stage.replaced for stage in all_stages if stage.replaced is not None]
    parameters = tuple(listed[argument] if isinstance(argument, Tensor) else argument for argument in args)
    elements = ReadLowering(buffers, parameters, Buffer("status", "int32", (ONE,)), rings, groups)
    tensors = [*listed, *(tensor for stage in all_stages for tensor in stage.destinations)]
    sizes = dict.fromkeys(convert(size) for tensor in tensors for size in tensor.shape)
    known = Ranges().assuming(*(size >= 0 for size in sizes), *guards())
    order = {stage: place for place, stage in enumerate(all_stages)}
    temporaries = list(inner.values())
    accesses: list[Access] = []
    steps: list[Step] = []
    conditions: dict[Step, Expr] = {}
    numbers = itertools.count()

    for original in replaced:
        _settle(original, known, accesses)

    def numbered(label: str) -> str:
        return f"{_identifier(f'{name} {label}')}_{next(numbers)}"

    def written_kernels(stage: Stage, time: Axis | None) -> list[Step]:
        builder = StageBuilder(stage, elements, within_axes(known, [] if time is None else [time]))
        made = builder.write(numbered)
        temporaries.extend(builder.temporaries)
        return made

    def kernel(stage: Stage, time: Axis | None, group: Axis | None) -> Kernel:
        """`time` and `group` are the loops that will stand around it."""
        around = [axis for axis in (group, time) if axis is not None]
        extents = tuple(axis.extent for axis in stage.op.axis)
        ranges = within_axes(known, around).assuming(*(extent > 0 for extent in extents))
        family = with_producers(stage)
        bound = [(mark, leaf) for member in family for leaf, mark in member.marks.items() if "Idx." in mark]
        loops = ((*member.op.axis, *member.op.reduce_axis, *member.leaf_iter_vars) for member in family)
        lengths = [axis.extent for axes in loops for axis in axes]
        fixed = variables_in(*lengths).difference(axes_in(*lengths))
        tags: dict[str, Loop] = {}
        threaded = (binding for binding in bound if binding[0].startswith("thread"))
        for tag, leaf in sorted(threaded, key=lambda binding: binding[0]):
            longest = apply("maximum", leaf.extent, tags[tag].extent) if tag in tags else leaf.extent
            tags[tag] = Loop(Var(tag.replace("Idx", "")), longest, tag)
        space = KernelContext(elements, order, fixed, tags, bool(bound))
        tasks = () if group is None else (Loop(group, group.extent, "parallel"),)
        body = Nest(stage, space, LoopContext(ranges, tasks), with_time=time is None).body
        temporaries.extend(space.temporaries)
        symbol = numbered(stage.op.name) if len(stored) > 1 else _identifier(name)
        threads = _threads(stage, body, ranges)
        for tag, loop in tags.items() if space.temporaries else ():
            body = (For(loop.variable, ZERO, threads.setdefault(tag, ONE), body, tag),)
        return Kernel(symbol, stage.op.name, body, (), extents, threads, ranges, cycles(body, fixed))

    is_stored = set(stored).__contains__
    for time, stages in time_loops(all_stages):
        repeated = None if time is None or holds_its_time(stages, all_stages) else time
        group = None if repeated is None else group_of(stages)
        made: list[Step] = []
        for stage in stages:
            op = stage.op
            if isinstance(op, ExternOp):
                inputs, outputs = (
                    tuple(map(buffers.__getitem__, side)) for side in (op.inputs, stage.destinations)
                )
                if op.kernels is None:
                    made.append(Extern(op.name, op.function, inputs, outputs))
                else:
                    made += extern_steps(op, [*inputs, *outputs], known, numbered, temporaries)
                continue
            elements.checked_reads[stage] = set() if stage.is_derived else _settle(op, known, accesses)
            if stage.writer is not None and (when := stage.written_when) is not None:
                made += (first := written_kernels(stage, repeated))
                made.append(kernel(stage, repeated, group))
                conditions |= {**dict.fromkeys(first, when), made[-1]: ~when}
            elif stage.writer is not None:
                made += written_kernels(stage, repeated)
            elif is_stored(stage):
                made.append(kernel(stage, repeated, group))
            elif stage.is_inlined:
                for tensor, value in zip(stage.destinations, elements.mark(stage, op.body), strict=True):
                    elements.inlined[tensor] = op.indices, value
        kernels = [step for step in made if isinstance(step, Kernel)]
        steps += made if repeated is None else [_repeating(kernels, repeated, group, known)]

    steps = with_conditions(steps, conditions, temporaries) if conditions else steps
    declared = [*replaced, *(stage.op for stage in all_stages if not stage.is_derived)]
    written = (value for op in declared if isinstance(op, ComputeOp) for value in op.expressions)
    faults, limits = tuple(elements.faults), tuple(assumed_to_fit(written))
    return Program(
        name, parameters, tuple(temporaries), tuple(steps), elements.status, faults, tuple(accesses), limits
    )


def _identifier(text: str) -> str:
    return "_".join(["kernel", *re.findall(r"[A-Za-z0-9]+", text)])[:80]


def _temporary(tensor: Tensor, ring: Ring | None, group: Axis | None) -> Buffer:
    buffer = buffer_for(tensor)
    if group is not None:
        return attrs.evolve(buffer, shape=(group.extent, *buffer.shape), strides=None)
    if ring is None:
        return buffer
    shape = (*buffer.shape[: ring.axis], convert(ring.length), *buffer.shape[ring.axis + 1 :])
    return attrs.evolve(buffer, shape=shape)


def _repeating(kernels: Sequence[Kernel], time: Axis, group: Axis | None, known: Ranges) -> Step:
    """Runs the kernels at each time. A GPU's blocks can wait for each other only between launches."""
    start, stop = time.start, time.start + time.extent
    if any(kernel.threads for kernel in kernels):
        return Repeat(time, start, stop, tuple(kernels))
    step = tuple(If(conjunction(extent > 0 for extent in kernel.extents), kernel.body) for kernel in kernels)
    work = sum((kernel.work for kernel in kernels), start=ZERO) * time.extent
    loop, last = For(time, start, stop, step), kernels[-1]
    if group is not None:
        loop, work = For(group, ZERO, group.extent, (loop,), "parallel", work), work * group.extent
    # It is launched even if some stage is empty. Time is no loop that a GPU's threads could have taken.
    extents = tuple(apply("maximum", extent, 1) for kernel in kernels for extent in kernel.extents)
    return Kernel(last.name, last.label, (loop,), extents=extents, known=known, work=work)


def _is_stored(stage: Stage, needed_whole: set[Tensor]) -> bool:
    if not stage.is_inlined and stage.attachment is None:
        return True
    for tensor in (tensor for tensor in stage.destinations if tensor in needed_whole):
        raise ScheduleError(
            f"{tensor.name!r} is {'inlined' if stage.is_inlined else 'attached'}, but an argument or the input of "
            "an extern must be stored. Call compute_root() on its stage, or list it among the schedule's outputs."
        )
    return False


def _threads(stage: Stage, body: Block, ranges: Ranges) -> dict[str, Expr]:
    """For each tag, the longest of the loops that are bound to it."""
    threads = {mark: leaf.extent for leaf, mark in stage.marks.items() if "Idx." in mark}
    for loop in find(For, body) if stage.producers else ():
        if loop.is_bound:
            longest = apply("maximum", threads.get(loop.kind, loop.stop), loop.stop)
            threads[loop.kind] = Simplifier(ranges)(longest)
    for tag, extent in threads.items():
        if varies(extent):
            raise ScheduleError(
                f"In {stage.op.name!r}, {tag} is bound to a loop whose length varies. Split it first."
            )
    return threads


def _settle(op: ComputeOp, known: Ranges, pending: list[Access]) -> set[Expr]:
    """Checks `op`'s reads now, or adds them to `pending`; gives those that the kernel must check."""
    checked_reads: set[Expr] = set()
    for access in unproved_accesses(op, known):
        if from_data(access.read.operands[access.dimension]):
            checked_reads.add(access.read)
        elif access.sizes:
            pending.append(access)
        else:
            access.verify({}, corners_only=access.is_vast)
            checked_reads.update([access.read] if access.is_vast else [])
    return checked_reads

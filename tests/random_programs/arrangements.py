"""Seeded random legal schedules, and the check of one against `reference`."""

import random

import numpy as np

import targets
from genericfunc import Target
from schedules import ScheduleError, lower, schedule_auto, te
from schedules.analysis.reduction import readers_of
from schedules.ir import dtypes
from schedules.ir.expr import Const, evaluate
from schedules.te.tensor import WriteOp, operations_behind
from tests.random_programs.definitions import Definition

MOST_CYCLES = 20_000_000


def check(seed, spec, most_cycles=MOST_CYCLES, kind=Definition):
    definition, target = kind(seed), Target(spec)
    with target:
        schedule = affordable_schedule(definition.output, random.Random(seed), definition.sizes, most_cycles)
    expected, _ = run(definition, te.create_schedule(definition.output), "reference")
    try:
        found, kernel = run(definition, schedule, target)
    except ScheduleError as error:
        if not is_too_large(error):
            raise
        with target:
            found, kernel = run(definition, schedule_auto(definition.output), target)
    assert np.array_equal(found, expected), f"seed {seed} on {spec}:\n{found}\n{expected}\n{kernel.source}"


def is_too_large(error):
    """Only a back end can tell that a region does not fit, so a legal schedule may still be refused for that."""
    return " bytes of " in str(error)


def run(definition, schedule, target):
    output = definition.output
    kernel = targets.build(schedule, [*definition.inputs, output, *definition.sizes], target)
    shape = definition.concrete(output.shape)
    room = np.full(int(np.prod(shape)) + 160, 77, dtypes.to_numpy(output.dtype))
    kernel(*definition.arrays, room[80:-80].reshape(shape), *definition.sizes.values())
    assert (room[:80] == room[0]).all() and (room[-80:] == room[0]).all() and room[0] in (77, True)
    return room[80:-80].reshape(shape), kernel


def affordable_schedule(output, chance, sizes, most_cycles=MOST_CYCLES):
    """A random one for the current target, unless that would recompute without end."""
    schedule = random_schedule(output, chance, is_gpu="gpu" in Target.current().keys)
    inputs = [op.output(0) for op in operations_behind([output.op]) if isinstance(op, te.PlaceholderOp)]
    kernels = lower(schedule, [*inputs, output]).kernels
    is_endless = sum(evaluate(each.work, sizes) for each in kernels) > most_cycles
    return schedule_auto(output) if is_endless else schedule


def random_schedule(output, chance, *, is_gpu):
    if chance.random() < 0.35:
        return schedule_auto(output)
    schedule = te.create_schedule(output)
    for stage in list(schedule.stages):
        if stage.inlining_obstacle() is None and chance.random() < 0.3:
            stage.compute_inline()
        else:
            add_stages(schedule, stage, chance)
    for stage in (each for each in reversed(schedule.stages) if not each.is_inlined):
        places = [] if stage.is_output or isinstance(stage.op, WriteOp) else legal_places(schedule, stage)
        if places and chance.random() < 0.8:
            stage.compute_at(*chance.choice(places))
        if stage.attachment is None or chance.random() < 0.6:
            reshape_loops(stage, chance)
        if stage.attachment is None:
            mark_loops(stage, chance, is_gpu=is_gpu)
        else:
            mark_attached(schedule, stage, chance, is_gpu=is_gpu)
        share_reduction(stage, chance, is_gpu=is_gpu)
    return schedule


def add_stages(schedule, stage, chance):
    if isinstance(stage.op, WriteOp):
        return
    out = stage.destinations[0]
    if stage.op.input_tensors and chance.random() < 0.4:
        schedule.cache_read(chance.choice(stage.op.input_tensors), chance.choice(("shared", "global")), [out])
    if chance.random() < 0.25:
        schedule.cache_write(out, "global")
    elif stage.op.reduce_axis and chance.random() < 0.25:
        inner = stage.split(stage.op.reduce_axis[-1], chance.choice((2, 4, 16)))[chance.random() < 0.7]
        schedule.rfactor(out, inner, chance.choice((0, -1)))


def around(stage):
    """The loops that enclose a stage's body, from the outermost in."""
    own = [(stage, leaf) for leaf in stage.leaf_iter_vars]
    if stage.attachment is None:
        return own
    outer = around(stage.attachment[0])
    return outer[: [id(leaf) for _, leaf in outer].index(id(stage.attachment[1])) + 1] + own


def legal_places(schedule, stage):
    loops = [around(reader) for reader, _ in readers_of(schedule)[stage]]
    ids = [{id(leaf) for _, leaf in each} for each in loops]
    common = [spot for spot in (loops[0] if loops else ()) if all(id(spot[1]) in each for each in ids)]
    ahead = {id(each.attachment[1]) for each in schedule.stages if each.is_double_buffered}
    return [(host, leaf) for host, leaf in common if id(leaf) not in ahead]


def mark_attached(schedule, stage, chance, *, is_gpu):
    host, loop = stage.attachment
    spatial = [axis for axis in stage.leaf_iter_vars if axis.kind == "spatial"]
    is_alone = len(host.producers) == 1
    if is_alone and loop not in host.marks and chance.random() < 0.3:
        stage.double_buffer()
    if stage.op.axis and chance.random() < 0.2:
        stage.storage_align(stage.op.axis[0], 4, 1)
    if is_gpu and stage.scope == "shared" and spatial and chance.random() < 0.8:
        stage.bind(
            stage.split(chance.choice(spatial), chance.choice((2, 5, 8)))[1],
            te.thread_axis(f"threadIdx.{chance.choice('xy')}"),
        )
    elif spatial and chance.random() < 0.6:
        stage.vectorize(spatial[-1])


def share_reduction(stage, chance, *, is_gpu):
    loops = [axis for axis in stage.leaf_iter_vars if axis.kind == "reduce" and axis not in stage.marks]
    if not loops or stage.op.reduction is None or chance.random() < 0.5:
        return
    free = [tag for tag in ("threadIdx.x", "threadIdx.y") if tag not in stage.marks.values()]
    if is_gpu and free:
        stage.bind(
            stage.split(chance.choice(loops), chance.choice((2, 3, 8, 11)))[1],
            te.thread_axis(chance.choice(free)),
        )
    elif not is_gpu and loops[-1] is stage.leaf_iter_vars[-1]:
        stage.spread(stage.split(loops[-1], chance.choice((2, 5, 16, 32)))[1])


def reshape_loops(stage, chance):
    for _ in range(chance.randint(0, 4)):
        if not (loops := list(stage.leaf_iter_vars)):
            return
        place = chance.randrange(len(loops))
        match chance.choice(("split", "split", "parts", "fuse", "reorder")):
            case "split":
                stage.split(loops[place], chance.choice((1, 2, 3, 4, 8, 16, 32)))
            case "parts":
                stage.split(loops[place], nparts=chance.choice((1, 2, 3)))
            case "fuse" if place and loops[place - 1].kind == loops[place].kind:
                stage.fuse(loops[place - 1], loops[place])
            case "reorder":
                order = chance.sample(loops, len(loops))
                if stage.op.reduction is None:  # A scatter's writes keep their order.
                    ordered = (axis for axis in loops if axis.kind == "reduce")
                    order = [next(ordered) if axis.kind == "reduce" else axis for axis in order]
                stage.reorder(*order)


def mark_loops(stage, chance, *, is_gpu):
    spatial = [axis for axis in stage.leaf_iter_vars if axis.kind == "spatial"]
    if is_gpu and spatial:
        stage.bind(spatial.pop(0), te.thread_axis(f"blockIdx.{chance.choice('xyz')}"))
        for tag in "xy":
            if short := [axis for axis in spatial if is_within(axis, 16) and axis not in stage.marks]:
                stage.bind(chance.choice(short), te.thread_axis(f"threadIdx.{tag}"))
    elif spatial and chance.random() < 0.5:
        stage.parallel(chance.choice((spatial[0], *spatial)))
    if (free := [axis for axis in spatial if axis not in stage.marks]) and chance.random() < 0.8:
        stage.vectorize(chance.choice((free[-1], *free)))
    if (
        short := [axis for axis in stage.leaf_iter_vars if is_within(axis, 4) and axis not in stage.marks]
    ) and chance.random() < 0.4:
        stage.unroll(chance.choice(short))


def is_within(axis, most):
    return isinstance(axis.extent, Const) and axis.extent.value <= most

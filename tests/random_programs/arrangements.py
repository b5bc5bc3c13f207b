"""Seeded random legal schedules, and the check of one against `reference`."""

import random

import numpy as np

import targets
from genericfunc import Target
from schedules import schedule_auto, te
from schedules.ir import dtypes
from schedules.ir.expr import Const
from tests.random_programs.definitions import Definition


def check(seed, spec):
    definition, target = Definition(seed), Target(spec)
    with target:
        schedule = random_schedule(definition.output, random.Random(seed), is_gpu="gpu" in target.keys)
    expected, _ = run(definition, te.create_schedule(definition.output), "reference")
    found, kernel = run(definition, schedule, target)
    assert np.array_equal(found, expected), f"seed {seed} on {spec}:\n{found}\n{expected}\n{kernel.source}"


def run(definition, schedule, target):
    output = definition.output
    kernel = targets.build(schedule, [*definition.inputs, output, *definition.sizes], target)
    shape = definition.concrete(output.shape)
    room = np.full(int(np.prod(shape)) + 160, 77, dtypes.to_numpy(output.dtype))
    kernel(*definition.arrays, room[80:-80].reshape(shape), *definition.sizes.values())
    assert (room[:80] == room[0]).all() and (room[-80:] == room[0]).all() and room[0] in (77, True)
    return room[80:-80].reshape(shape), kernel


def random_schedule(output, chance, *, is_gpu):
    if chance.random() < 0.3:
        return schedule_auto(output)
    schedule = te.create_schedule(output)
    for stage in list(schedule.stages):
        if stage.inlining_obstacle() is None and chance.random() < 0.5:
            stage.compute_inline()
            continue
        stages = [stage]
        if stage.op.reduce_axis and chance.random() < 0.2:
            inner = stage.split(stage.op.reduce_axis[-1], chance.choice((2, 4, 16)))[chance.random() < 0.7]
            stages.append(schedule[schedule.rfactor(stage.op.output(0), inner, chance.choice((0, -1)))])
        for each in stages:
            reshape_loops(each, chance)
            mark_loops(each, chance, is_gpu=is_gpu)
    return schedule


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
                stage.reorder(*chance.sample(loops, len(loops)))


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

"""Random nests of loops, branches and barriers, which are what a driver for CPUs finds hardest to compile."""

import os
import random

import numpy as np
import pytest

from genericfunc import Target
from schedules.ir.expr import ONE, ZERO, Const, Var, evaluate, substitute, walk
from schedules.ir.loops import BARRIER, Allocate, Buffer, For, If, Kernel, Load, Store
from schedules.ir.program import Program
from schedules.ir.promotion import convert
from targets.backend import ask, get_compiler, get_device
from targets.runtime import memory

pytestmark = pytest.mark.opencl

COUNT = 300 if os.environ.get("STRESS") else 0
HARD = 2, 4, 15, 22  # Seeds on which PoCL 3.1 aborts, unless the kernel is printed in the form for it.
N, THREAD = Var("n"), Var("thread")


class Nest:
    """Each thread keeps a number, which every step changes in a way that shows the order of the steps."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.threads = self.chance.choice((2, 2, 3, 8))
        self.own = Buffer("own", "int64", (ONE,), scope="local")
        self.slots = Buffer("slots", "int64", (convert(self.threads),), scope="shared")
        self.out = Buffer("out", "int64", (convert(self.threads),))
        start = [Store(*place, THREAD.astype("int64")) for place in ((self.own, ZERO), (self.slots, THREAD))]
        end = Store(self.out, THREAD, Load(self.own, ZERO))
        self.steps = (*start, *self.together(3, [N]), *self.together(2, [N]), *self.apart(2, [N]), end)

    def kernel(self):
        extent = convert(self.threads)
        body = For(
            THREAD, ZERO, extent, (Allocate(self.slots), Allocate(self.own), *self.steps), "threadIdx.x"
        )
        return Kernel("kernel_nest", "nest", (body,), (self.out, N), threads={"threadIdx.x": extent})

    def add(self, value):
        return Store(self.own, ZERO, (Load(self.own, ZERO) * 3 + value) & 0xFFFFF)

    def exchange(self, guarded=()):
        publish = Store(self.slots, THREAD, Load(self.own, ZERO))
        publish = (If(THREAD < 1, (publish,)), *guarded) if guarded else (publish,)
        return BARRIER, *publish, BARRIER, self.add(Load(self.slots, self.threads - 1 - THREAD))

    def together(self, depth, uniform):
        """Steps that all threads reach."""
        chance, steps = self.chance, ()
        for _ in range(chance.randint(1, 2)):
            match chance.choice(("loop", "branch", "exchange", "apart") if depth else ("exchange", "apart")):
                case "loop":
                    trip, stop = Var("trip"), chance.choice((convert(2), N))
                    steps += (For(trip, ZERO, stop, self.together(depth - 1, [*uniform, trip])),)
                case "branch":
                    steps += (
                        If(chance.choice(uniform) < chance.randint(1, 2), self.together(depth - 1, uniform)),
                    )
                case "exchange":
                    steps += self.exchange(self.apart(2, uniform) if chance.random() < 0.5 else ())
                case "apart":
                    steps += self.apart(3, uniform)
        return steps

    def apart(self, depth, variables):
        """Steps with no barrier, which only some threads may take."""
        chance = self.chance
        match chance.choice(("loop", "branch", "branch") if depth else ("add",)):
            case "loop":
                trip, stop = Var("trip"), chance.choice((convert(3), N, N - THREAD))
                return (For(trip, ZERO, stop, self.apart(depth - 1, [*variables, trip])),)
            case "branch":
                tested = chance.choice((THREAD, THREAD + chance.choice(variables), chance.choice(variables)))
                return (If(tested < chance.randint(1, 2), self.apart(depth - 1, variables)),)
        return (self.add(chance.choice(variables) + 1),)

    def expected(self, n):
        shared = {self.slots: {}, self.out: {}}
        threads = [
            run(self.steps, {N: n, THREAD: at}, {**shared, self.own: {}}) for at in range(self.threads)
        ]
        for _ in zip(*threads, strict=True):
            pass
        return [shared[self.out][at] for at in range(self.threads)]


def run(block, values, buffers):
    """One thread's work. It yields at each barrier."""

    def value_of(expr):
        loads = {
            load: buffers[load.buffer][evaluate(load.index, values)]
            for load in walk(expr)
            if isinstance(load, Load)
        }
        return evaluate(
            substitute(expr, {load: Const(found, "int64") for load, found in loads.items()}), values
        )

    for statement in block:
        match statement:
            case Store(buffer, index, value):
                buffers[buffer][value_of(index)] = value_of(value)
            case If(condition, then) if value_of(condition):
                yield from run(then, values, buffers)
            case For(variable, start, stop, body):
                for trip in range(value_of(start), value_of(stop)):
                    yield from run(body, {**values, variable: trip}, buffers)
            case _ if statement is BARRIER:
                yield


def check(nest):
    target = Target("opencl")
    compiler, device = ask(get_compiler, target), ask(get_device, target)
    source = compiler.generate(Program("nest", (), (), (nest.kernel(),), nest.out))
    with device.ordered([]):
        (kernel,) = device.load(compiler.compile(source), ["kernel_nest"])
        out = memory.empty(device, (nest.threads,), np.dtype("int64"))
        for n in (0, 1, 3):
            device.launch(kernel, [out, np.int64(n)], block=(nest.threads, 1, 1))
            assert device.wrap(out).get().tolist() == nest.expected(n), source


def test_two_copies_of_a_loop_may_share_their_variable():
    nest, trip = Nest(0), Var("trip")
    *steps, end = nest.steps
    copies = For(trip, ZERO, N, nest.exchange()), For(trip, N, N + 2, (nest.add(trip),))
    nest.steps = (*steps, *copies, end)
    check(nest)


@pytest.mark.parametrize("seed", sorted({*range(COUNT), *HARD}))
def test_each_thread_takes_its_own_branches_between_barriers(seed):
    check(Nest(seed))

"""Seeded random definitions with scans and scatters among their stages."""

import math

from schedules import te
from schedules.te.recurrence import OrderedOp
from schedules.te.tensor import operations_behind
from tests.random_programs.definitions import TYPES, Definition

MOST_POINTS = 20_000
"""Of a scatter, whose sums then stay exact in float32."""


class Recurrence(Definition):
    """Its output depends on at least one scan or scatter."""

    def __init__(self, seed):
        self.cell, self.time_axis = [], None
        super().__init__(seed)
        if not any(isinstance(op, OrderedOp) for op in operations_behind([self.output.op])):
            self.output = self.ordered("last")

    def stage(self, name):
        return self.ordered(name) if self.random.random() < 0.4 else super().stage(name)

    def ordered(self, name):
        return self.random.choice((self.scan, self.scatter))(name)

    def modest_shape(self):
        while math.prod(self.concrete(shape := self.shape())) > MOST_POINTS:
            pass
        return shape

    def filled(self, shape, dtype, name, depth=1):
        return te.compute(shape, lambda *axes: self.small(self.value(axes, depth)).astype(dtype), name)

    def scan(self, name):
        """One or two states, which start with one or two steps. A step may have stages of its own."""
        shape = self.modest_shape() or (self.random.choice(self.pool),)
        axis, first = self.random.randrange(len(shape)), self.random.choice((1, 1, 1, 2))
        names = [f"{name}.state{number}" for number in range(self.random.choice((1, 1, 2)))]
        states = [te.placeholder(shape, self.random.choice(TYPES), each) for each in names]
        started = (*shape[:axis], first, *shape[axis + 1 :])
        inits = [self.filled(started, each.dtype, f"{each.name}.init") for each in states]
        self.cell = [(each, lag + 1) for each in states for lag in range(first)]
        self.time_axis = axis
        for number in range(self.random.choice((0, 0, 1, 2))):
            dtype = self.random.choice(("float32", "int32"))
            self.cell.append((self.step(shape, dtype, f"{name}.part{number}"), 0))
        updates = [self.step(shape, each.dtype, f"{each.name}.update") for each in states]
        self.cell = []
        results = te.scan(inits, updates, states, name=name, axis=axis)
        *others, last = results if len(states) > 1 else [results]
        self.tensors += others
        return last

    def step(self, shape, dtype, name):
        def term(axes, depth):
            # Modulo, or the state would soon rest at a limit, where a step out of turn changes nothing.
            return (self.earlier(axes).astype("int32") + self.small(self.value(axes, depth))) % 47

        if dtype in ("float32", "int32") and self.random.random() < 0.3:
            k = te.reduce_axis((0, self.random.choice((*self.pool, 3))), "k")
            reducer = self.random.choice((te.sum, te.max))
            return te.compute(shape, lambda *axes: reducer(term((*axes, k), 0).astype(dtype), k), name)
        return te.compute(shape, lambda *axes: term(axes, 2).astype(dtype), name)

    def earlier(self, axes):
        """An element of a state before this step, or of a stage within it."""
        tensor, lag = self.random.choice((self.cell[-1], *self.cell))
        return self.element(tensor, axes, {self.time_axis: axes[self.time_axis] - lag})

    def read(self, axes):
        return self.earlier(axes) if self.cell and self.random.random() < 0.3 else super().read(axes)

    def scatter(self, name):
        """Each index is one of the points' axes unchanged, which may run in parallel, or one where points meet."""
        base = self.random.choice(self.tensors)
        if not base.ndim or self.random.random() < 0.5:
            base = self.filled(self.modest_shape(), self.random.choice(TYPES), f"{name}.base")
        shape = self.modest_shape()
        if self.random.random() < 0.5 and math.prod(self.concrete(base.shape)) <= MOST_POINTS:
            shape = self.random.sample(base.shape, base.ndim)

        def write(*axes):
            place = []
            for size in base.shape:
                fitting = [axis for axis in axes if axis.extent is te.const(size)]
                if fitting and self.random.random() < 0.5:
                    place.append(self.random.choice(fitting))
                else:
                    index = self.index(axes)
                    place.append(
                        self.random.choice((index % size, te.maximum(te.minimum(index, size - 1), 0)))
                    )
            return place, self.small(self.value(axes, 2)).astype(base.dtype)

        combine = self.random.choice((None, None, te.max, te.min, *[te.sum] * 2 * (base.dtype != "bool")))
        return te.scatter(base, shape, write, combine, name)

"""Seeded random definitions, whose results every target must give exactly.

Floats hold small whole numbers and halves, and each operation keeps them so: rounding cannot hide a fault.
"""

import random

import numpy as np

from schedules import te
from schedules.ir import dtypes

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 70)
TYPES = ("float32",) * 5 + (
    "float64",
    "int32",
    "int32",
    "int64",
    "uint8",
    "int8",
    "int16",
    "uint32",
    "bool",
    "float16",
    "bfloat16",
)


class Definition:
    """`inputs` and `output` are tensors; `arrays` holds data for the inputs, and `sizes` that of each variable."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.data = np.random.default_rng(seed)
        self.sizes, self.inputs, self.arrays, self.tensors = {}, [], [], []
        self.pool = [self.size() for _ in range(3)]
        for _ in range(self.random.randint(1, 3)):
            self.tensors.append(self.placeholder(self.shape()))
        for number in range(self.random.randint(1, 3)):
            self.tensors.append(self.stage(f"stage{number}"))
        self.output = self.tensors[-1]

    def size(self):
        value = self.random.choice(SIZES)
        if self.random.random() < 0.3:
            variable = te.var(f"n{len(self.sizes)}")
            self.sizes[variable] = value
            return variable
        return value

    def shape(self):
        return tuple(self.random.choice(self.pool) for _ in range(self.random.choice((0, 1, 1, 2, 2, 2, 3))))

    def concrete(self, shape):
        return tuple(self.sizes.get(size, size) for size in shape)

    def placeholder(self, shape):
        tensor = te.placeholder(shape, self.random.choice(TYPES), f"x{len(self.inputs)}")
        self.inputs.append(tensor)
        values = self.data.integers(-9, 10, self.concrete(tensor.shape))
        self.arrays.append(
            np.asarray(values > 0 if tensor.dtype == "bool" else values).astype(dtypes.to_numpy(tensor.dtype))
        )
        return tensor

    def stage(self, name):
        shape, dtype = self.shape(), self.random.choice(TYPES)
        if (kind := self.random.random()) < 0.15:
            return self.contraction(name)
        if kind < 0.25:
            return self.normalised(name)
        if kind < 0.65:
            return te.compute(shape, lambda *axes: self.small(self.value(axes, 3)).astype(dtype), name)
        reduced = [
            te.reduce_axis((0, self.random.choice((*self.pool, 3, 150))), f"k{n}")
            for n in range(self.random.choice((1, 1, 2)))
        ]
        if (
            np.prod(self.concrete([*shape, *(self.sizes.get(k.extent) or int(k.extent) for k in reduced)]))
            > 300_000
        ):
            return self.stage(name)
        dtype = self.random.choice(("float32", "float32", "int32", "float64"))

        def body(*axes):
            every = (*axes, *reduced)
            where = self.condition(every, 1) if self.random.random() < 0.25 else None
            reducer = self.random.choice((te.sum, te.sum, te.max, te.min))
            return reducer(self.small(self.value(every, 2)).astype(dtype), reduced, where, init=1)

        return te.compute(shape, body, name)

    def contraction(self, name):
        shape = tuple(self.random.choice((*self.pool, 40)) for _ in range(self.random.choice((2, 2, 3))))
        if np.prod(self.concrete(shape)) > 10_000:
            shape = shape[:2]
        reduced = [
            te.reduce_axis((0, size), "k")
            for size in self.random.choice(([self.random.choice(self.pool)], [3, 2], [37]))
        ]
        dtype = self.random.choice(("float32", "float32", "int32", "float64"))

        def body(*axes):
            first, second, *batch = self.random.sample(axes, len(axes))
            a, b = (
                self.operand([own, *reduced, *batch[: self.random.randrange(2)]]).astype(dtype)
                for own in (first, second)
            )
            reducer, term = self.random.choice(((te.sum, a * b), (te.min, a + b), (te.sum, abs(a - b))))
            return reducer(term, reduced)

        return te.compute(shape, body, name)

    def operand(self, axes):
        if self.random.random() < 0.3:
            return self.small(self.value(axes, 1))
        axes = self.random.sample(axes, len(axes))
        return self.small(
            self.placeholder([axis.extent if axis.extent.variables else int(axis.extent) for axis in axes])(
                *axes
            )
        )

    def normalised(self, name):
        x = self.tensors[-1]
        if not x.ndim:
            return self.stage(name)
        place = self.random.randrange(x.ndim)
        for step, reducer in enumerate((te.max, te.sum)):

            def row(*at, x=x, reducer=reducer):
                k = te.reduce_axis((0, x.shape[place]))
                return reducer(self.small(x(*at[:place], k, *at[place:])).astype("float32"), k)

            total = te.compute(x.shape[:place] + x.shape[place + 1 :], row, f"{name}.row{step}")
            x = te.compute(
                x.shape,
                lambda *at, x=x, total=total: self.small(
                    total(*at[:place], *at[place + 1 :]) - self.small(x(*at))
                ),
                name,
            )
        return x

    def small(self, value):
        return te.minimum(te.maximum(value.astype("float32") if value.dtype == "bool" else value, 0), 50)

    def read(self, axes):
        tensor = self.tensors[-1] if self.random.random() < 0.4 else self.random.choice(self.tensors)
        return self.element(tensor, axes)

    def element(self, tensor, axes, fixed=()):
        """`fixed` has the indices that are not to be drawn, by their place."""
        indices, guards = [], []
        for place, size in enumerate(tensor.shape):
            if place in fixed:
                indices.append(fixed[place])
                continue
            fitting = [axis for axis in axes if axis.extent is te.const(size)]
            if fitting and self.random.random() < 0.6:
                indices.append(fitting[-1] if place == tensor.ndim - 1 else self.random.choice(fitting))
                continue
            index = self.index(axes)
            match self.random.choice(("clamp", "wrap", "guard")):
                case "clamp":
                    index = te.maximum(te.minimum(index, size - 1), 0)
                case "wrap":
                    index = index % size
                case "guard":
                    guards.append(te.all(index >= 0, index < size))
            indices.append(index)
        value = te.if_then_else(te.all(*guards), tensor(*indices), te.const(1, tensor.dtype))
        return value if tensor in set(self.inputs) else self.small(value)

    def index(self, axes):
        if not axes:
            return te.const(self.random.randint(-1, 3))
        axis = self.random.choice((axes[-1], *axes))
        match self.random.randrange(8):
            case 0:
                return axis // self.random.choice((2, 3))
            case 1:
                return axis + self.random.choice(axes) - 1
            case 2:
                source = self.random.choice(self.inputs)
                return source(*(axis % size for size in source.shape)).astype("int32") + axis
            case 3:
                return axis * self.random.choice((-1, 2, 3, 4, 5)) + self.random.randint(0, 40)
        return axis + self.random.randint(-2, 2)

    def condition(self, axes, depth):
        match self.random.randrange(5 if depth else 3):
            case 0:
                return self.index(axes) < self.random.choice((*self.pool, 4))
            case 1:
                return self.index(axes) % 3 == 1
            case 2:
                return self.read(axes) > self.random.randint(0, 3)
            case 3:
                return ~self.condition(axes, depth - 1)
        a, b = self.condition(axes, depth - 1), self.condition(axes, depth - 1)
        return self.random.choice((a & b, a | b, a ^ b, a == b))

    def value(self, axes, depth):
        choice = self.random.randrange(12) if depth else self.random.choice((0, 0, 0, 1))
        if choice < 2:
            value = (
                self.read(axes) if choice == 0 else (self.index(axes) % 7).astype(self.random.choice(TYPES))
            )
            return value.astype("int8") if value.dtype == "bool" else value
        a, b = (self.value(axes, depth - 1) for _ in range(2))
        if dtypes.promote(a.dtype, b.dtype) in dtypes.HALVES:
            a = a.astype("float32")  # A half may be rounded when it is stored, or not when it is inlined.
        is_whole = dtypes.is_integer(dtypes.promote(a.dtype, b.dtype))
        match choice:
            case 2 | 3:
                return a + b
            case 4:
                return a - b
            case 5:
                return self.small(a) * self.small(b)
            case 6:
                return self.random.choice((te.minimum, te.maximum))(a, b)
            case 7 | 8:
                return te.if_then_else(self.condition(axes, 1), a, b)
            case 9:
                divisor = self.random.choice((2, 3, 4, b if is_whole else 2))
                return self.random.choice((te.floordiv, te.floormod, te.truncdiv, te.truncmod))(a, divisor)
            case 10 if is_whole:
                return self.random.choice((a & b, a | b, a ^ b, ~a, a << 1, a >> 2, a >> b, a << (b & 3)))
        return self.small(abs(a)).astype(self.random.choice(TYPES[:-3]))

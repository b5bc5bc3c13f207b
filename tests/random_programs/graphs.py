"""Seeded random graphs of built-in operators, and their checks against eager calls on `reference`."""

import functools
import math
import random

import numpy as np

import topi
from genericfunc import Target
from schedules import te

BATCH = 7  # No other axis has this size, so a step can tell the one that may be symbolic.


class Program:
    """Calls that hold for any batch size. Each is chosen on an example, and takes the arrays made so far."""

    def __init__(self, seed):
        self.choose, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.choose.choice(["float32", "float32", "float64", "int32", "int64"])
        self.is_float = self.dtype.startswith("float")
        tail = [self.choose.choice([1, 2, 3, 4, 8, 16, 17]) for _ in range(self.choose.choice([1, 2, 3, 3]))]
        self.shapes = [(BATCH, *tail), self.choose.choice([(BATCH, *tail), tuple(tail), (tail[-1],)])]
        self.steps, made = [], self.inputs(BATCH)
        kinds = [self.unary, self.binary, self.binary, self.view, self.view, self.reduction, self.product]
        kinds += [self.window, self.window, self.joined, self.row]
        length = self.choose.randint(3, 12)
        while len(self.steps) < length:
            at = self.choose.choice([len(made) - 1] * 2 + [self.choose.randrange(len(made))])
            if (step := self.choose.choice(kinds)(made[at], made)) is not None:
                with Target("reference"):
                    result = np.asarray(step(made[at], made))
                if 0 < result.size < 20_000 and abs(result).max() < 1000:
                    made.append(result)
                    self.steps.append((at, step))
        self.outputs = [len(made) - 1, *self.choose.choices(range(len(made)), k=self.choose.randrange(3))]

    def __call__(self, x, y):
        made = [x, y]
        for at, step in self.steps:
            made.append(step(made[at], made))
        return tuple(made[at] for at in self.outputs)

    def array(self, *shape):
        values = self.numbers.uniform(-1, 1, shape) if self.is_float else self.numbers.integers(-3, 4, shape)
        return np.asarray(values, self.dtype)

    def inputs(self, batch):
        return [self.array(*(batch if size == BATCH else size for size in each)) for each in self.shapes]

    def axis(self, x):
        return self.choose.choice([axis for axis, size in enumerate(x.shape) if size != BATCH] or [None])

    def unary(self, x, made):
        exact = [topi.negative, topi.abs, topi.relu, lambda x: x * 2 + 1, lambda x: topi.clip(x, -1, 1)]
        own = [topi.tanh, topi.gelu, topi.sigmoid] if self.is_float else [lambda x: x // -2, lambda x: x % 3]
        function = self.choose.choice(exact + own)
        return lambda x, made: function(x)

    def binary(self, x, made):
        function = self.choose.choice([topi.add, topi.subtract, topi.multiply, topi.maximum])
        if self.choose.random() < 0.3:
            constant = self.array(*(1 if size == BATCH else size for size in x.shape[1:]))
            return lambda x, made: function(topi.negative(constant), x)
        other = self.choose.choice(
            [
                at
                for at, each in enumerate(made)
                if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], each.shape[::-1], strict=False))
            ]
        )
        if x.shape.count(BATCH) and np.broadcast_shapes(x.shape, made[other].shape).count(BATCH) > 1:
            return None
        return lambda x, made: function(x, made[other])

    def view(self, x, made):
        order, axis = self.choose.sample(range(x.ndim), x.ndim), self.axis(x)
        options = [lambda x, made: topi.permute_dims(x, order)]
        if x.ndim < 4:
            options += [lambda x, made: x[None], lambda x, made: topi.broadcast_to(x, (2, *x.shape))]
        if x.ndim:
            options.append(lambda x, made: topi.flip(x, axis=order[0]))
        if axis is not None:
            key = (slice(None),) * axis + (self.choose.choice([0, -1, slice(1, None), slice(None, None, 2)]),)
            if x[key].shape.count(BATCH) == x.shape.count(BATCH):
                options.append(lambda x, made: x[key])
            if x.shape[axis] % 2 == 0 and x.shape[axis] != 2 * BATCH:
                options.append(lambda x, made: topi.subtract(*topi.split(x, 2, axis=axis)))
        if x.ndim > 1 and BATCH not in x.shape[-2:]:
            options += [lambda x, made: topi.reshape(x, (*x.shape[:-2], math.prod(x.shape[-2:])))] * 2
        return self.choose.choice(options)

    def reduction(self, x, made):
        if not x.ndim:
            return None
        axis, keep = self.choose.randrange(x.ndim), self.choose.random() < 0.7
        functions = [functools.partial(topi.sum, dtype=self.dtype), topi.max, topi.min]
        function = self.choose.choice(functions + [topi.mean, topi.var] * self.is_float)
        if keep and self.choose.random() < 0.6:
            return lambda x, made: x - function(x, axis=axis, keepdims=True)
        return lambda x, made: function(x, axis=axis, keepdims=keep)

    def row(self, x, made):
        if (axis := self.axis(x)) is None:
            return None
        picks = self.numbers.integers(-x.shape[axis], x.shape[axis], 3)
        options = [
            lambda x, made: topi.cumulative_sum(x, axis=axis, dtype=self.dtype),
            lambda x, made: topi.take(x, picks, axis=axis),
            lambda x, made: topi.sort(x, axis=axis),
        ]
        return self.choose.choice(options + [lambda x, made: topi.softmax(x, axis=axis)] * self.is_float)

    def product(self, x, made):
        if x.ndim < 2 or x.shape[-1] > 300:
            return None
        if x.shape[-1] == BATCH or (x.shape[-2] != BATCH and self.choose.random() < 0.3):
            return lambda x, made: x @ topi.matrix_transpose(x)
        width = self.choose.choice([1, 3, 16, 33])
        weight, bias = self.array(width, x.shape[-1]), self.array(width)
        return self.choose.choice(
            [lambda x, made: x @ weight.T, lambda x, made: topi.linear(x, weight, bias)]
        )

    def window(self, x, made):
        if x.ndim not in (3, 4) or BATCH in x.shape[1:] or not self.is_float:
            return None
        channels, size = self.choose.choice([2, 5, 16]), self.choose.choice([1, 3])
        groups = self.choose.choice([1, 1, x.shape[1]])
        channels, stride = (channels if groups == 1 else groups), self.choose.choice([1, 1, 2])
        weight = self.array(channels, x.shape[1] // groups, *[size] * (x.ndim - 2))
        mean, scale, variance = self.array(channels), self.array(channels), self.array(channels) + 2
        conv, pool = (topi.conv1d, topi.max_pool1d) if x.ndim == 3 else (topi.conv2d, topi.avg_pool2d)
        if any((each - 1) // stride + 1 == BATCH for each in x.shape[2:]):
            return None

        def convolved(x, made):
            return conv(x, weight, stride=stride, padding=size // 2, groups=groups)

        return self.choose.choice(
            [
                convolved,
                lambda x, made: topi.relu(topi.batch_norm(convolved(x, made), mean, variance, scale, mean)),
                lambda x, made: pool(x, 3, stride, 1),
            ]
        )

    def joined(self, x, made):
        if (axis := self.axis(x)) is None or x.shape[axis] + 3 == BATCH:
            return None
        widths = [(1, 2) if each == axis else (0, 0) for each in range(x.ndim)]
        return self.choose.choice(
            [lambda x, made: topi.concat([x, -x], axis=axis), lambda x, made: topi.pad(x, widths)]
        )


def agree(program, function, batch):
    inputs = program.inputs(batch)
    before = [each.copy() for each in inputs]
    with Target("reference"):
        expected = program(*inputs)
    for _ in range(2):
        for result, wanted in zip(function(*inputs), expected, strict=True):
            tolerance = {"float32": 2e-4, "float64": 1e-11}.get(program.dtype, 0)
            scale = max(1, abs(wanted).max(initial=0))
            np.testing.assert_allclose(result, wanted, 0, tolerance * scale, strict=True)
    assert all(map(np.array_equal, inputs, before))


def captured(program, *, is_symbolic):
    batch = te.var("batch") if is_symbolic else BATCH
    shapes = [[batch if size == BATCH else size for size in each] for each in program.shapes]
    return topi.capture(program, *(te.placeholder(each, program.dtype) for each in shapes))


def check_fused(seed, spec):
    program = Program(seed)
    module, recalled = (topi.compile(captured(program, is_symbolic=seed % 2), spec) for _ in range(2))
    for batch in (BATCH, 1, 20) if seed % 2 else (BATCH,):
        agree(program, module, batch)
        agree(program, recalled, batch)


def check_jitted(seed, spec):
    program = Program(seed + 100_000)
    function = topi.jit(program)
    with Target(spec):
        for batch in (BATCH, 5, 1, 20):
            agree(program, function, batch)

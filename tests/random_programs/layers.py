"""Seeded random layers of the kinds that have schedules or passes of their own.

A layer's sizes have names. Some are symbols in the graph, and take other values in later calls.
"""

import itertools
import math
import random

import numpy as np

import topi
from schedules import te

SIZES = (1, 1, 2, 3, 5, 7, 8, 16, 17, 24, 33, 64, 65, 130)
FEW = (1, 1, 2, 3, 5)
FAMILIES = ("pair", "attention", "winograd", "dense", "int8", "grouped", "gather", "sparse")


class Layer:
    """`function` takes an array for each of `operands`, whose shapes hold numbers and the names in `sizes`."""

    def __init__(self, family, seed):
        self.choose, self.numbers = random.Random(f"{family} {seed}"), np.random.default_rng(seed)
        self.dtype = self.pick("float32", "float32", "float32", "float32", "float64", "float16")
        self.sizes, self.free, self.operands = {}, {}, []
        self.is_symbolic = self.maybe(0.4)
        self.function = getattr(self, family)()

    def pick(self, *options):
        return self.choose.choice(options)

    def maybe(self, chance=0.5):
        return self.choose.random() < chance

    def size(self, options=SIZES, *, may_vary=True, least=0):
        """A number, or the name of a size that varies."""
        value = least if self.maybe(0.03) else max(least, self.pick(*options))
        if not (may_vary and self.is_symbolic and self.maybe(0.6)):
            return value
        name = f"n{len(self.sizes)}"
        self.sizes[name], self.free[name] = value, [max(least, each) for each in (0, *options)]
        return name

    def array(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "iu":
            return self.numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        values = self.numbers.uniform(-1, 1, shape)
        return np.asarray(values > -0.4 if dtype.kind == "b" else values, dtype)

    def operand(self, *shape, dtype=None, constant=0.0, make=None):
        """Gives a function from the inputs to this one, which may be a constant, or be stored in another order."""
        dtype, place = dtype or self.dtype, len(self.operands)
        make = make or (lambda shape, sizes: self.array(*shape, dtype=dtype))
        if self.maybe(constant) and not any(isinstance(size, str) for size in shape):
            value = self.scattered(make(shape, self.sizes))
            return lambda inputs: value
        order = list(range(len(shape)))
        if self.maybe(0.3):
            self.choose.shuffle(order)
        self.operands.append(([shape[axis] for axis in order], dtype, make))
        back = np.argsort(order).tolist()
        return lambda inputs: (
            inputs[place] if order == sorted(order) else topi.permute_dims(inputs[place], back)
        )

    def scattered(self, array):
        """The same elements, perhaps with other strides."""
        match self.choose.randrange(10) if array.ndim else None:
            case 0:
                return np.asfortranarray(array)
            case 1:
                return np.repeat(array, 2, -1)[..., ::2]
            case 2:
                return np.flip(np.flip(array, 0).copy(), 0)
        return array

    def inputs(self):
        shapes = ([self.sizes.get(size, size) for size in shape] for shape, _, _ in self.operands)
        return [
            self.scattered(each[2](shape, self.sizes))
            for shape, each in zip(shapes, self.operands, strict=True)
        ]

    def resize(self):
        self.sizes = {name: self.pick(*options) for name, options in self.free.items()}

    def used_sizes(self):
        return {
            size: self.sizes[size] for shape, _, _ in self.operands for size in shape if size in self.sizes
        }

    def graph(self):
        symbols = {name: te.var(name) for name in self.sizes}
        shapes = [([symbols.get(size, size) for size in shape], dtype) for shape, dtype, _ in self.operands]
        return topi.capture(self.function, *(te.placeholder(*each) for each in shapes))

    def broadcast(self, *shape, chance=0.2):
        return [1 if self.maybe(chance) else size for size in shape]

    def epilogue(self, *shape, dtype=None):
        """Gives a function of a result of this shape and the inputs."""
        kind = self.choose.randrange(10)
        if kind < 3:
            other = self.operand(*self.broadcast(*shape, chance=0.4), dtype=dtype, constant=0.4)
            return lambda y, inputs: topi.relu(y + other(inputs)) if kind else y * other(inputs)
        order = self.choose.sample(range(len(shape)), len(shape))
        return self.pick(
            lambda y, inputs: y,
            lambda y, inputs: y,
            lambda y, inputs: topi.permute_dims(y, order) * 2,
            lambda y, inputs: topi.reshape(y, (*y.shape[:-2], math.prod(y.shape[-2:]))) + 1,
            lambda y, inputs: (y, topi.maximum(y, 0)),
            lambda y, inputs: topi.flip(y, axis=order[0]) - y,
            lambda y, inputs: topi.sum(topi.abs(y), axis=order[0]),
        )

    def heads(self, batch, length, features):
        """An operand of attention, perhaps cut from rows that hold every head."""
        if len(batch) < 2 or isinstance(batch[-1], str) or isinstance(features, str) or self.maybe(0.6):
            return self.operand(*batch, length, features, constant=0.05)
        rows = self.operand(*batch[:-1], length, batch[-1] * features)
        return lambda inputs: topi.moveaxis(
            topi.reshape(x := rows(inputs), (*x.shape[:-1], batch[-1], features)), -2, -3
        )

    def pair(self):
        batch = [self.size(FEW) for _ in range(self.pick(1, 2, 2, 3))]
        rows, terms, depth, columns = self.size(), self.size(least=1), self.size(), self.size()
        if self.maybe(0.3):
            rows = terms
        q, k = self.heads(batch, rows, depth), self.heads(self.broadcast(*batch), terms, depth)
        v = self.heads(self.broadcast(*batch), terms, columns)
        masking = self.pick(None, None, "bool", self.dtype, "causal")
        if masking not in (None, "causal"):
            shape = self.broadcast(*batch, rows, terms, chance=0.3)[self.pick(0, 0, len(batch)) :]
            mask = self.operand(*shape, dtype=masking, constant=0.3)
        between = self.pick(
            *[topi.softmax] * 4,
            topi.log_softmax,
            lambda s: topi.softmax(s, axis=-2) if rows and not isinstance(rows, str) else topi.softmax(s),
            lambda s: s - topi.max(s, axis=-1, keepdims=True),
            lambda s: topi.relu(s) / (topi.sum(topi.abs(s), axis=-1, keepdims=True) + 1),
            lambda s: topi.flip(topi.softmax(s), axis=-1),
            lambda s: topi.softmax(topi.softmax(s) * 3 + s),
            lambda s: (
                topi.astype(topi.softmax(topi.astype(s, "float32")), self.dtype)
                if self.dtype != "float64"
                else topi.tanh(s)
            ),
        )
        finish, is_kept, is_turned = self.epilogue(*batch, rows, columns), self.maybe(0.1), self.maybe(0.1)

        def function(*inputs):
            scores = topi.matmul(q(inputs), topi.matrix_transpose(k(inputs))) * 0.25
            if masking == "causal":
                scores = topi.tril(scores)
            elif masking is not None:
                scores = (
                    topi.where(mask(inputs), scores, -4.0) if masking == "bool" else scores + mask(inputs)
                )
            weights, turn = between(scores), topi.matrix_transpose
            y = (
                turn(topi.matmul(turn(v(inputs)), turn(weights)))
                if is_turned
                else topi.matmul(weights, v(inputs))
            )
            return (y, weights) if is_kept else finish(y, inputs)

        return function

    def attention(self):
        batch = [self.size(FEW) for _ in range(self.pick(0, 1, 1, 2))]
        heads, sharing = self.size(FEW, may_vary=False, least=1), self.pick(1, 1, 2, 3)
        rows, terms, depth, columns = self.size(), self.size(), self.size(least=1), self.size()
        q = self.heads([*batch, heads * sharing], rows, depth)
        k, v = (self.heads([*self.broadcast(*batch), heads], terms, each) for each in (depth, columns))
        masking, scale = self.pick(None, "bool", self.dtype, "causal"), self.pick(None, 0.5)
        mask = lambda inputs: None  # noqa: E731
        if masking not in (None, "causal"):
            shape = self.broadcast(*batch, heads * sharing, rows, terms, chance=0.35)
            mask = self.operand(*shape[self.pick(0, len(batch) + 1) :], dtype=masking, constant=0.3)
        finish = self.epilogue(*batch, heads * sharing, rows, columns)
        options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": sharing > 1}
        return lambda *inputs: finish(
            topi.scaled_dot_product_attention(q(inputs), k(inputs), v(inputs), mask(inputs), **options),
            inputs,
        )

    def winograd(self):
        self.dtype = "float32"
        batch, widths = self.size((1, 1, 2, 3)), [self.pick(16, 17, 24, 32, 33, 48, 70) for _ in range(3)]
        x = self.operand(batch, widths[0], *(self.pick(5, 8, 13, 14, 20, 27, 30) for _ in range(2)))
        steps = [
            (
                self.scattered(self.array(filters, channels, 3, 3) / 8),
                self.pick(lambda inputs: None, self.operand(filters, constant=0.7)),
                self.pick(0, 1, 1, 2, "same", "valid", (1, 0), ((0, 2), (3, 1))),
                self.pick(topi.relu, topi.relu, topi.tanh, topi.positive, lambda y: topi.relu(y) + y),
            )
            for channels, filters in itertools.pairwise(widths[: self.pick(2, 3)])
        ]
        finish = self.epilogue(batch, len(steps[-1][0]), 1, 1)

        def function(*inputs):
            y = x(inputs)
            for weight, bias, padding, activation in steps:
                y = activation(topi.conv2d(y, weight, bias(inputs), padding=padding))
            return finish(y, inputs)

        return function

    def dense(self):
        sizes = (*SIZES, 200, 515, 1100)
        batch = [*(self.size(FEW) for _ in range(self.pick(0, 0, 1))), self.size()]
        terms, columns = (self.size(sizes, may_vary=self.maybe(0.2)) for _ in range(2))
        x, weight = self.operand(*batch, terms), self.operand(columns, terms, constant=0.9)
        bias, finish = self.operand(columns, constant=0.7), self.epilogue(*batch, columns)
        turn = topi.matrix_transpose
        product = self.pick(topi.linear, lambda x, w, b: turn(topi.matmul(w, turn(x))) + b)
        return lambda *inputs: finish(product(x(inputs), weight(inputs), bias(inputs)), inputs)

    def quantisation(self, first, second, columns):
        """Gives the options of a product of two (name, dtype), and the result's dtype."""
        options, ending = {}, self.pick("int32", "float32", "float32")
        for (name, dtype), shape in ((first, ()), (second, self.pick((), (columns,)))):
            if self.maybe():
                options[f"{name}_zero_point"] = self.array(*shape, dtype=dtype)
            if ending != "int32":  # Powers of two, so that no rounding decides a quantised result.
                options[f"{name}_scale"] = np.asarray(2.0 ** self.numbers.integers(-8, -5, shape), "float32")
        if ending != "int32":
            options["activation"] = self.pick(None, "relu")
            if self.maybe():
                ending = self.pick("int8", "uint8")
                options |= {"out_scale": np.float32(0.125), "out_zero_point": self.array(dtype=ending)}
        if self.maybe():
            options["bias"] = self.array(columns, dtype="int16").astype("int32")
        return options, ending

    def int8(self):
        self.dtype = "float32"
        batch = [self.size(FEW) for _ in range(self.pick(0, 0, 1, 2))]
        rows, terms, columns = self.size(), self.size((*SIZES, 4, 259)), self.size(may_vary=False)
        first, second = (self.pick("int8", "uint8") for _ in range(2))
        a = self.operand(*batch, rows, terms, dtype=first)
        b = self.operand(*self.pick([], self.broadcast(*batch)), terms, columns, dtype=second, constant=0.6)
        options, ending = self.quantisation(("a", first), ("b", second), columns)
        finish = self.epilogue(*batch, rows, columns, dtype=ending)
        return lambda *inputs: finish(topi.quantized_matmul(a(inputs), b(inputs), **options), inputs)

    def grouped(self):
        rank, groups, is_quantised = self.pick(1, 2, 2), self.pick(1, 2, 3, 4, 8, 17, 32), self.maybe(0.4)
        channels, filters = (self.pick(1, 1, 2, 3, 4, 8, *(16, 19) * (groups < 9)) for _ in range(2))
        window, dilation = [self.pick(1, 2, 3, 3) for _ in range(rank)], self.pick(1, 1, 1, 2)
        batch = self.size((1, 1, 2, 3))
        space = [self.size((1, 4, 7, 9, 14, 18), least=(each - 1) * dilation + 1) for each in window]
        first, second = (self.pick("int8", "uint8") if is_quantised else self.dtype for _ in range(2))
        x = self.operand(batch, groups * channels, *space, dtype=first)
        weight = self.operand(groups * filters, channels, *window, dtype=second, constant=0.7)
        options, ending = {"bias": self.pick(None, self.array(groups * filters))}, self.dtype
        if is_quantised:
            options, ending = self.quantisation(("input", first), ("weight", second), groups * filters)
        options |= {"stride": self.pick(1, 1, 2), "padding": self.pick(0, 1, 1, 2), "dilation": dilation}
        convolve = getattr(topi, f"{'quantized_' * is_quantised}conv{rank}d")
        finish = self.epilogue(batch, groups * filters, *[1] * rank, dtype=ending)
        return lambda *inputs: finish(convolve(x(inputs), weight(inputs), groups=groups, **options), inputs)

    def gather(self):
        rows, count, features = self.size(least=1), self.size(), self.size()
        kind = self.pick("int32", "int64")

        def indices(shape, sizes):
            return self.numbers.integers(0, sizes.get(rows, rows), shape, kind)

        table = self.operand(rows, features, constant=0.3)
        picks = self.operand(count, dtype=kind, make=indices)
        each = self.operand(count, features, dtype=kind, make=indices)
        take = self.pick(
            lambda inputs: topi.embedding(picks(inputs), table(inputs)),
            lambda inputs: topi.take(topi.tanh(table(inputs)), -1 - picks(inputs), axis=0),
            lambda inputs: topi.take(topi.matrix_transpose(table(inputs)), picks(inputs), axis=1).mT,
            lambda inputs: topi.take_along_axis(table(inputs), each(inputs), axis=0),
        )
        columns = self.size() if self.maybe(0.4) else None
        weight = None if columns is None else self.operand(features, columns, constant=0.6)
        finish = self.epilogue(count, features if columns is None else columns)
        return lambda *inputs: finish(take(inputs) @ weight(inputs) if weight else take(inputs), inputs)

    def sparse(self):
        rows, terms, columns = self.size(may_vary=False), self.size(may_vary=False), self.size()
        density = self.numbers.random((rows, 1)) ** self.pick(0, 1, 4, 40)
        kind, (lines, places) = (
            self.pick("int32", "int64"),
            np.nonzero(self.numbers.random((rows, terms)) < density),
        )
        structure = (
            places.astype(kind),
            np.searchsorted(lines, np.arange(rows + 1)).astype(kind),
            (rows, terms),
        )
        values, batch = self.operand(len(places), constant=0.4), self.pick([], [], [self.size(FEW)])
        match self.choose.randrange(5):
            case 0:
                x, shape, product = self.operand(terms), [rows], topi.matmul
            case 1:
                x, shape, product = self.operand(*batch, terms, columns), [*batch, rows, columns], topi.matmul
            case 2:
                x, shape = self.operand(*batch, columns, rows), [*batch, columns, terms]
                product = lambda a, x: topi.matmul(x, a)  # noqa: E731
            case 3:
                x, shape = self.operand(*batch, columns, terms), [*batch, columns, rows]
                product = lambda a, x: topi.linear(x, a)  # noqa: E731
            case _:
                x, right = self.operand(rows, columns), self.operand(columns, terms)
                return lambda *inputs: topi.sparse.sampled_matmul(
                    topi.sparse.CSR(values(inputs), *structure), x(inputs), right(inputs)
                )
        finish = self.epilogue(*shape)
        return lambda *inputs: finish(product(topi.sparse.CSR(values(inputs), *structure), x(inputs)), inputs)

"""RNN, GRU and LSTM. The input's share of the gates is one product for all times, and only the rest is a scan.

Step 0 of a state is its start, and step ``t`` follows the input ``t - 1``.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.te.tensor import Size
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, check_shape, check_shapes, ops, wide
from topi.onnx.registry import Outputs, register
from topi.ops.declaring import internal
from topi.ops.parameters import one_of, real_as
from topi.ops.stages import made

Formula = Callable[..., te.Expr]
Activation = tuple[str, tuple[float, ...]]
"""A name, and its parameters."""

_ACTIVATIONS: dict[str, tuple[Formula, tuple[float, ...]]] = {
    "relu": (lambda x: te.maximum(x, 0), ()),
    "tanh": (te.tanh, ()),
    "sigmoid": (te.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: te.if_then_else(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: te.if_then_else(x >= a, x, 0), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * te.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: te.minimum(te.maximum(a * x + b, 0), 1), (0.2, 0.5)),
    "elu": (lambda x, a: te.if_then_else(x < 0, a * te.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + te.abs(x)), ()),
    "softplus": (lambda x: te.maximum(x, 0) + te.log1p(te.exp(-te.abs(x))), ()),
}
"""Each formula, and the defaults of the alpha and the beta that it takes."""
_LAYERS = {"RNN": (1, ("Tanh",)), "GRU": (3, ("Sigmoid", "Tanh")), "LSTM": (4, ("Sigmoid", "Tanh", "Tanh"))}
"""The number of gates, and the default activations."""
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activated(activation: Activation, clip: float | None, x: te.Expr) -> te.Expr:
    name, parameters = activation
    if clip is not None:
        x = te.minimum(te.maximum(x, -real_as(clip, "clip", x.dtype)), real_as(clip, "clip", x.dtype))
    return _ACTIVATIONS[name][0](x, *(real_as(parameter, "alpha", x.dtype) for parameter in parameters))


class _Direction:
    """One direction of a layer. `driven` is the input's share of the gates: (time, batch, gates * hidden)."""

    def __init__(self, driven: te.Tensor, r: te.Tensor, lengths: te.Tensor | None, backward: bool) -> None:
        self._driven, self._r, self._backward, self.lengths = driven, r, backward, lengths
        self.steps, batch, self.hidden = *driven.shape[:2], r.shape[1]
        self.shape = self.steps + 1, batch, self.hidden
        self.h, self.c = (te.placeholder(self.shape, driven.dtype, name) for name in "hc")
        if lengths is not None:  # As an index, a length that the sequence cannot have is an error.
            legal = te.compute((self.steps + 1,), lambda count: count, "sequence_lens")
            self.lengths = te.compute((batch,), lambda b: legal(lengths(b)), "lengths")

    def _time(self, step: te.Expr) -> te.Expr:
        return self.steps - step if self._backward else step - 1

    def driven(self, gate: int, t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        return self._driven(self._time(t), b, gate * self.hidden + j)

    def fed_back(self, gates: int, first: int = 0, source: te.Tensor | None = None) -> te.Tensor:
        """The recurrent weights of some gates times `source`, which is by default the previous hidden state."""

        def product(t: te.Expr, b: te.Expr, gate: te.Expr, j: te.Expr) -> te.Expr:
            k = te.reduce_axis((0, self.hidden), "k")
            value = self.h(t - 1, b, k) if source is None else source(t, b, k)
            return te.sum(value * self._r((first + gate) * self.hidden + j, k), axis=k)

        return made("fed" if source is None else "recalled", (*self.shape[:2], gates, self.hidden), product)

    def update(self, state: te.Tensor, formula: Formula) -> te.Tensor:
        """Past a sample's length its state stands still, so a backward pass starts at the sample's own end."""

        def following(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
            if self.lengths is None:
                return formula(t, b, j)
            return te.if_then_else(self._time(t) < self.lengths(b), formula(t, b, j), state(t - 1, b, j))

        return made(f"new_{state.name}", self.shape, following)

    def output(self, states: te.Tensor, step: Size, time: Size, b: te.Expr, j: te.Expr) -> te.Expr:
        """A state at `step`, or zero if the sample's sequence ends before `time`."""
        value = states(step, b, j)
        return value if self.lengths is None else te.if_then_else(time < self.lengths(b), value, 0)


def _rnn(run: _Direction, f: Formula) -> list[te.Tensor]:
    fed = run.fed_back(1)
    return [run.update(run.h, lambda t, b, j: f(run.driven(0, t, b, j) + fed(t, b, 0, j)))]


def _gru(run: _Direction, f: Formula, g: Formula, late_bias: te.Tensor | None = None) -> list[te.Tensor]:
    """With a `late_bias`, the reset gate scales the recurrent product and that bias, and not the state."""
    fed = run.fed_back(2 if late_bias is None else 3)

    def gate(number: int, t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        return f(run.driven(number, t, b, j) + fed(t, b, number, j))

    def following(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        if late_bias is None:
            reset = made("reset", run.shape, lambda t, b, j: gate(1, t, b, j) * run.h(t - 1, b, j))
            past = run.fed_back(1, 2, reset)(t, b, 0, j)
        else:
            past = gate(1, t, b, j) * (fed(t, b, 2, j) + late_bias(j))
        kept = gate(0, t, b, j)
        return (1 - kept) * g(run.driven(2, t, b, j) + past) + kept * run.h(t - 1, b, j)

    return [run.update(run.h, following)]


def _lstm(
    run: _Direction, f: Formula, g: Formula, h: Formula, peepholes: te.Tensor | None, is_coupled: bool
) -> list[te.Tensor]:
    """The gates are in the order input, output, forget, cell."""
    fed = run.fed_back(4)

    def gate(number: int, seen: te.Expr, t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        total = run.driven(number, t, b, j) + fed(t, b, number, j)
        return f(total if peepholes is None else total + peepholes(number * run.hidden + j) * seen)

    def next_cell(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        old = run.c(t - 1, b, j)
        taken = gate(0, old, t, b, j)
        kept = 1 - taken if is_coupled else gate(2, old, t, b, j)
        return kept * old + taken * g(run.driven(3, t, b, j) + fed(t, b, 3, j))

    cell = run.update(run.c, next_cell)
    return [run.update(run.h, lambda *at: gate(1, cell(*at), *at) * h(cell(*at))), cell]


_CELLS: dict[str, Callable[..., list[te.Tensor]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


@internal
def _recurrence(
    op_type: str,
    inputs: tuple[te.Tensor, te.Tensor, te.Tensor | None, bool],
    starts: Sequence[te.Tensor],
    activations: Sequence[Activation],
    clip: float | None,
    *extras: object,
) -> tuple[te.Tensor, ...]:
    """The hidden state at every time, and each state's last value. `inputs` makes the `_Direction`."""
    run, backward = _Direction(*inputs), inputs[-1]
    # As in ONNX Runtime, only the gates are clipped, and not the third activation of an LSTM.
    formulas = [
        functools.partial(_activated, *pair) for pair in zip(activations, (clip, clip, None), strict=False)
    ]
    updates = _CELLS[op_type](run, *formulas, *extras)
    scanned = te.scan(list(map(first_step, starts)), updates, [run.h, run.c][: len(starts)])
    scanned = scanned if len(starts) > 1 else [scanned]

    def hidden(time: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        return run.output(scanned[0], run.steps - time if backward else time + 1, time, b, j)

    def last(states: te.Tensor) -> te.Tensor:
        """A sequence of no length ends in zeros, as in ONNX Runtime."""
        return made("last", run.shape[1:], lambda b, j: run.output(states, run.steps, 0, b, j))

    return made("hidden", (run.steps, *run.shape[1:]), hidden), *map(last, scanned)


def first_step(start: te.Tensor) -> te.Tensor:
    return made("start", (1, *start.shape), lambda _, *at: start(*at))


def _activations(names: Sequence[str], *supplies: Iterator[float]) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    for name in names:
        name = one_of(name.lower(), tuple(_ACTIVATIONS), "activations")
        yield name, tuple(map(next, supplies, _ACTIVATIONS[name][1]))


def _layer(
    op_type: str,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Outputs:
    """The schema has refused the inputs and attributes that belong to another of the three."""
    if layout not in (0, 1) or (clip is not None and clip < 0):
        raise InvalidValueError(f"'layout' is 0 or 1 and 'clip' is not negative, not {layout} and {clip}.")
    (gates, usual), backward = _LAYERS[op_type], _BACKWARD[one_of(direction, tuple(_BACKWARD), "direction")]
    check_shapes("_ _ _, _ _ _", X=x, R=r)
    x = ops.permute_dims(x, (1, 0, 2)) if layout else x
    hidden = r.shape[2] if hidden_size is None else hidden_size
    count, batch, width = len(backward), x.shape[1], gates * hidden
    check_shape(w, (count, width, x.shape[2]), "W")
    check_shape(r, (count, width, hidden), "R")
    check_shape(b, (count, 2 * width), "B")
    check_shape(lengths, (batch,), "sequence_lens")
    check_shape(peepholes, (count, 3 * hidden), "P")
    names = activations or usual * count
    if len(names) not in (len(usual) * count, 2 * len(usual)):  # RNN's own default has two for any direction.
        raise InvalidValueError(f"'activations' takes {len(usual)} for each direction, not {list(names)}.")
    functions = tuple(_activations(names, iter(activation_alpha), iter(activation_beta)))

    def start(given: Value | None, side: int, name: str) -> Value:
        if given is None:
            return wide(ops.zeros((batch, hidden), x.dtype))
        check_shape(given, (batch, count, hidden) if layout else (count, batch, hidden), name)
        return wide(given[:, side] if layout else given[side])

    def one_way(side: int) -> tuple[Value, ...]:
        starts, extras = [start(h, side, "initial_h")], list[object]()
        driven = wide(x) @ wide(w[side]).T
        if linear_before_reset:
            own, fed = topi.split(wide(ops.zeros((2 * width,), x.dtype) if b is None else b[side]), (width,))
            early = ops.concat([own[: 2 * hidden] + fed[: 2 * hidden], own[2 * hidden :]], 0)
            driven, extras = driven if b is None else driven + early, [fed[2 * hidden :]]
        elif b is not None:
            driven = driven + ops.add(*topi.split(wide(b[side]), (width,)))
        if op_type == "LSTM":
            starts.append(start(c, side, "initial_c"))
            extras = [None if peepholes is None else wide(peepholes[side]), bool(input_forget)]
        inputs, chosen = (driven, wide(r[side]), lengths, backward[side]), functions[side * len(usual) :]
        return tuple(_recurrence(op_type, inputs, starts, chosen[: len(usual)], clip, *extras))

    every, *lasts = zip(*map(one_way, range(count)), strict=True)
    y = ops.permute_dims(ops.stack(every, 1), (2, 0, 1, 3)) if layout else ops.stack(every, 1)
    return [as_dtype(output, x.dtype) for output in (y, *(ops.stack(states, layout) for states in lasts))]


for _name in _LAYERS:
    register(_name)(functools.partial(_layer, _name))

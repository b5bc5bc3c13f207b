"""RNN, GRU and LSTM. The input's share of the gates is one product for all times, and only the rest is a scan.

A state's axes are the step, the direction, the batch and the unit. Step 0 is its start, and step ``t`` follows the
input ``t - 1``, which a backward direction counts from the end. So one scan serves both directions.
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
from topi.ops import scales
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


def _activated(activations: Sequence[Activation], clip: float | None, x: te.Expr, side: te.Expr) -> te.Expr:
    """`activations` has one for each direction."""
    if clip is not None:
        x = te.minimum(te.maximum(x, -real_as(clip, "clip", x.dtype)), real_as(clip, "clip", x.dtype))
    first, *second = (
        _ACTIVATIONS[name][0](x, *(real_as(parameter, "alpha", x.dtype) for parameter in parameters))
        for name, parameters in dict.fromkeys(activations)
    )
    return te.if_then_else(side == 0, first, *second) if second else first


class _Layer:
    """`driven` is the input's share of the gates: (time, batch, directions * gates * hidden)."""

    def __init__(
        self, driven: te.Tensor, r: te.Tensor, lengths: te.Tensor | None, backward: Sequence[bool]
    ) -> None:
        self._driven, self._r, self._backward, self.lengths = driven, r, backward, lengths
        self.steps, batch, self.hidden = *driven.shape[:2], r.shape[2]
        self.shape = self.steps + 1, len(backward), batch, self.hidden
        self.h, self.c = (te.placeholder(self.shape, driven.dtype, name) for name in "hc")
        if lengths is not None:  # As an index, a length that the sequence cannot have is an error.
            legal = te.compute((self.steps + 1,), lambda count: count, "sequence_lens")
            self.lengths = te.compute((batch,), lambda b: legal(lengths(b)), "lengths")

    def mirrored(self, time: Size, side: te.Expr) -> Size:
        """`time`, counted from the end if that direction runs backward."""
        is_backward = side if len(self._backward) > 1 else int(self._backward[0])
        return time + is_backward * (self.steps - 1 - 2 * time)

    def driven(self, gate: int, t: te.Expr, side: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        return self._driven(self.mirrored(t - 1, side), b, side * self._r.shape[1] + gate * self.hidden + j)

    def fed_back(self, gates: int, first: int = 0, source: te.Tensor | None = None) -> Formula:
        """The recurrent weights of some gates times `source`, which is by default the previous hidden state."""

        def product(t: te.Expr, side: te.Expr, b: te.Expr, gate: te.Expr, j: te.Expr) -> te.Expr:
            k = te.reduce_axis((0, self.hidden), "k")
            value = self.h(t - 1, side, b, k) if source is None else source(t, side, b, k)
            return te.sum(value * self._r(side, (first + gate) * self.hidden + j, k), axis=k)

        fed = made("fed" if source is None else "recalled", (*self.shape[:3], gates, self.hidden), product)
        return lambda gate, *at: fed(*at[:3], gate, at[3])

    def update(self, state: te.Tensor, formula: Formula) -> te.Tensor:
        """Past a sample's length its state stands still, so a backward pass starts at the sample's own end."""

        def following(t: te.Expr, side: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
            value = formula(t, side, b, j)
            if self.lengths is None:
                return value
            return te.if_then_else(
                self.mirrored(t - 1, side) < self.lengths(b), value, state(t - 1, side, b, j)
            )

        return made(f"new_{state.name}", self.shape, following)

    def output(self, states: te.Tensor, step: Size, time: Size, *at: te.Expr) -> te.Expr:
        """A state at `step`, or zero if the sample's sequence ends before `time`."""
        value = states(step, *at)
        return value if self.lengths is None else te.if_then_else(time < self.lengths(at[1]), value, 0)


def _rnn(layer: _Layer, f: Formula) -> list[te.Tensor]:
    fed = layer.fed_back(1)
    return [layer.update(layer.h, lambda *at: f(layer.driven(0, *at) + fed(0, *at), at[1]))]


def _gru(layer: _Layer, f: Formula, g: Formula, late_bias: te.Tensor | None = None) -> list[te.Tensor]:
    """With a `late_bias`, the reset gate scales the recurrent product and that bias, and not the state."""
    fed = layer.fed_back(2 if late_bias is None else 3)

    def gate(number: int, *at: te.Expr) -> te.Expr:
        return f(layer.driven(number, *at) + fed(number, *at), at[1])

    def before(t: te.Expr, *at: te.Expr) -> te.Expr:
        return layer.h(t - 1, *at)

    def following(*at: te.Expr) -> te.Expr:
        if late_bias is None:
            reset = made("reset", layer.shape, lambda *at: gate(1, *at) * before(*at))
            past = layer.fed_back(1, 2, reset)(0, *at)
        else:
            past = gate(1, *at) * (fed(2, *at) + late_bias(at[1], at[3]))
        kept = gate(0, *at)
        return (1 - kept) * g(layer.driven(2, *at) + past, at[1]) + kept * before(*at)

    return [layer.update(layer.h, following)]


def _in_bytes(layer: _Layer) -> te.Tensor:
    """The previous hidden state, rounded to the 256 levels that span each direction's range and 0."""

    def end(reducer: Formula, t: te.Expr, side: te.Expr) -> te.Expr:
        axes = [te.reduce_axis((0, size), name) for size, name in zip(layer.shape[2:], "bk", strict=True)]
        return reducer(layer.h(t - 1, side, *axes), axis=axes)

    least = made("least", layer.shape[:2], functools.partial(end, te.min))
    most = made("most", layer.shape[:2], functools.partial(end, te.max))

    def rounded(t: te.Expr, side: te.Expr, *at: te.Expr) -> te.Expr:
        step, zero = scales.spanning(te.minimum(least(t, side), 0), te.maximum(most(t, side), 0))
        level = scales.saturated(layer.h(t - 1, side, *at) / step, zero, "uint8", strict=False)
        return (level.astype(step.dtype) - zero.astype(step.dtype)) * step

    return made("rounded", layer.shape, rounded)


def _lstm(
    layer: _Layer,
    f: Formula,
    g: Formula,
    h: Formula,
    peepholes: te.Tensor | None,
    is_coupled: bool,
    is_quantised: bool,
) -> list[te.Tensor]:
    """The gates are in the order input, output, forget, cell."""
    fed = layer.fed_back(4, source=_in_bytes(layer) if is_quantised else None)

    def gate(number: int, seen: te.Expr, *at: te.Expr) -> te.Expr:
        total = layer.driven(number, *at) + fed(number, *at)
        if peepholes is not None:
            total += peepholes(at[1], number * layer.hidden + at[3]) * seen
        return f(total, at[1])

    def next_cell(*at: te.Expr) -> te.Expr:
        old = layer.c(at[0] - 1, *at[1:])
        taken = gate(0, old, *at)
        kept = 1 - taken if is_coupled else gate(2, old, *at)
        return kept * old + taken * g(layer.driven(3, *at) + fed(3, *at), at[1])

    cell = layer.update(layer.c, next_cell)
    return [layer.update(layer.h, lambda *at: gate(1, cell(*at), *at) * h(cell(*at), at[1])), cell]


_CELLS: dict[str, Callable[..., list[te.Tensor]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


@internal
def _recurrence(
    op_type: str,
    inputs: tuple[te.Tensor, te.Tensor, te.Tensor | None, Sequence[bool]],
    starts: Sequence[te.Tensor],
    activations: Sequence[Sequence[Activation]],
    clip: float | None,
    *extras: object,
) -> tuple[te.Tensor, ...]:
    """The hidden state at every time, and each state's last value. `inputs` makes the `_Layer`."""
    layer = _Layer(*inputs)
    # As in ONNX Runtime, only the gates are clipped, and not the third activation of an LSTM.
    formulas = [
        functools.partial(_activated, *pair) for pair in zip(activations, (clip, clip, None), strict=False)
    ]
    updates = _CELLS[op_type](layer, *formulas, *extras)
    scanned = te.scan(list(map(first_step, starts)), updates, [layer.h, layer.c][: len(starts)])
    scanned = scanned if len(starts) > 1 else [scanned]

    def hidden(time: te.Expr, side: te.Expr, *at: te.Expr) -> te.Expr:
        return layer.output(scanned[0], layer.mirrored(time, side) + 1, time, side, *at)

    def last(states: te.Tensor) -> te.Tensor:
        """A sequence of no length ends in zeros, as in ONNX Runtime."""
        return made("last", layer.shape[1:], lambda *at: layer.output(states, layer.steps, 0, *at))

    return made("hidden", (layer.steps, *layer.shape[1:]), hidden), *map(last, scanned)


def first_step(start: te.Tensor) -> te.Tensor:
    return made("start", (1, *start.shape), lambda _, *at: start(*at))


def _activations(names: Sequence[str], *supplies: Iterator[float]) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    for name in names:
        name = one_of(name.lower(), tuple(_ACTIVATIONS), "activations")
        yield name, tuple(map(next, supplies, _ACTIVATIONS[name][1]))


def recurrent_layer(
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
    quantised_share: Value | None = None,
) -> Outputs:
    """The schema has refused the inputs and attributes that belong to another of the three.

    A dynamically quantised LSTM brings the input's share of the gates, and has its state quantised at each step.
    """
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

    def start(given: Value | None, name: str) -> Value:
        if given is None:
            return wide(ops.zeros((count, batch, hidden), x.dtype))
        check_shape(given, (batch, count, hidden) if layout else (count, batch, hidden), name)
        return wide(ops.permute_dims(given, (1, 0, 2)) if layout else given)

    starts, extras = [start(h, "initial_h")], list[object]()
    if (driven := quantised_share) is None:
        driven = wide(x) @ wide(ops.reshape(w, (count * width, x.shape[2]))).T
    if b is not None or linear_before_reset:
        own, fed = topi.split(wide(ops.zeros((count, 2 * width), x.dtype) if b is None else b), (width,), 1)
        early = own + fed
        if linear_before_reset:
            early, extras = (
                ops.concat([early[:, : 2 * hidden], own[:, 2 * hidden :]], 1),
                [fed[:, 2 * hidden :]],
            )
        driven = driven if b is None else driven + ops.reshape(early, (count * width,))
    if op_type == "LSTM":
        starts.append(start(c, "initial_c"))
        extras = [
            None if peepholes is None else wide(peepholes),
            bool(input_forget),
            quantised_share is not None,
        ]
    chosen = [functions[place :: len(usual)][:count] for place in range(len(usual))]
    y, *lasts = _recurrence(op_type, (driven, wide(r), lengths, backward), starts, chosen, clip, *extras)
    if layout:
        y, lasts = ops.permute_dims(y, (2, 0, 1, 3)), [ops.permute_dims(last, (1, 0, 2)) for last in lasts]
    return [as_dtype(output, x.dtype) for output in (y, *lasts)]


for _name in _LAYERS:
    register(_name)(functools.partial(recurrent_layer, _name))

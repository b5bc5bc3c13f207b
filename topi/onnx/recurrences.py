"""Recurrent layers and linear attention, as scans. Step 0 of a state is its start, and step t follows input t - 1."""

from collections.abc import Callable, Sequence
from typing import Any

from schedules import te
from topi.ops.declaring import internal
from topi.ops.parameters import real_as
from topi.ops.views import made

ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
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

Tensors = tuple[te.Tensor, ...]
Activation = tuple[Any, ...]
"""A name, and its parameters."""


def _activation(activation: Activation, clip: float | None) -> Callable[[te.Expr], Any]:
    name, *parameters = activation

    def apply(x: te.Expr) -> te.Expr:
        if clip is not None:
            x = te.minimum(te.maximum(x, -real_as(clip, "clip", x.dtype)), real_as(clip, "clip", x.dtype))
        return ACTIVATIONS[name][0](x, *(real_as(parameter, "alpha", x.dtype) for parameter in parameters))

    return apply


class _Pass:
    """One direction of a layer. `driven` is the input's share of the gates: (time, batch, gates * hidden)."""

    def __init__(
        self,
        driven: te.Tensor,
        r: te.Tensor,
        lengths: te.Tensor | None,
        *,
        backward: bool,
        activations: Sequence[Activation],
        clip: float | None,
    ) -> None:
        # As in ONNX Runtime, only the gates are clipped, and not the third activation of an LSTM.
        self.activations = list(map(_activation, activations, (clip, clip, None)))
        self._driven, self._r, self._backward = driven, r, backward
        self.steps, self.batch, self.hidden = *driven.shape[:2], r.shape[1]
        self.shape = self.steps + 1, self.batch, self.hidden
        self._lengths = lengths
        if lengths is not None:  # As an index, a length that the sequence cannot have is an error.
            legal = te.compute((self.steps + 1,), lambda count: count, "sequence_lens")
            self._lengths = te.compute((self.batch,), lambda b: legal(lengths(b)), "lengths")

    def state(self, name: str) -> te.Tensor:
        return te.placeholder(self.shape, self._driven.dtype, name)

    def _time(self, step: Any) -> Any:
        return self.steps - step if self._backward else step - 1

    def driven(self, gate: int, t: Any, b: Any, j: Any) -> te.Expr:
        return self._driven(self._time(t), b, gate * self.hidden + j)

    def fed_back(self, source: Callable[..., Any], first: int, gates: int, name: str) -> te.Tensor:
        """`source` times the recurrent weights of some gates."""

        def product(t: te.Expr, b: te.Expr, gate: te.Expr, j: te.Expr) -> te.Expr:
            k = te.reduce_axis((0, self.hidden), "k")
            return te.sum(source(t, b, k) * self._r((first + gate) * self.hidden + j, k), axis=k)

        return made(name, (self.steps + 1, self.batch, gates, self.hidden), product)

    def update(self, state: te.Tensor, formula: Callable[..., Any], name: str) -> te.Tensor:
        """Past a sample's length its state stands still, so a backward pass starts at the sample's own end."""

        def following(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
            if self._lengths is None:
                return formula(t, b, j)
            return te.if_then_else(self._time(t) < self._lengths(b), formula(t, b, j), state(t - 1, b, j))

        return made(name, self.shape, following)

    def results(
        self, starts: Sequence[te.Tensor], updates: Sequence[Any], states: Sequence[te.Tensor]
    ) -> Tensors:
        """The first state at every time, and then each state's last value."""
        scanned = te.scan([_first_step(start) for start in starts], list(updates), list(states))
        scanned = scanned if len(states) > 1 else [scanned]

        def output(time: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
            value = scanned[0](self.steps - time if self._backward else time + 1, b, j)
            return value if self._lengths is None else te.if_then_else(time < self._lengths(b), value, 0)

        return te.compute((self.steps, *self.shape[1:]), output, "hidden"), *map(self._last, scanned)

    def _last(self, states: te.Tensor) -> te.Tensor:
        """A sequence of no length ends in zeros, as in ONNX Runtime."""
        if (lengths := self._lengths) is None:
            return _last_step(states)
        return te.compute(
            states.shape[1:],
            lambda b, j: te.if_then_else(lengths(b) > 0, states(self.steps, b, j), 0),
            "last",
        )


def _first_step(start: te.Tensor) -> te.Tensor:
    return te.compute((1, *start.shape), lambda _, *at: start(*at), "start")


def _last_step(states: te.Tensor) -> te.Tensor:
    return te.compute(states.shape[1:], lambda *at: states(states.shape[0] - 1, *at), "last")


@internal
def rnn(
    driven: te.Tensor, r: te.Tensor, lengths: te.Tensor | None, start: te.Tensor, **options: Any
) -> Tensors:
    run = _Pass(driven, r, lengths, **options)
    (f,) = run.activations
    hidden = run.state("h")
    fed = run.fed_back(lambda t, b, k: hidden(t - 1, b, k), 0, 1, "fed")
    new = run.update(hidden, lambda t, b, j: f(run.driven(0, t, b, j) + fed(t, b, 0, j)), "new_h")
    return run.results([start], [new], [hidden])


@internal
def gru(
    driven: te.Tensor,
    r: te.Tensor,
    lengths: te.Tensor | None,
    start: te.Tensor,
    late_bias: te.Tensor | None,
    **options: Any,
) -> Tensors:
    """With a `late_bias`, the reset gate scales the recurrent product and that bias, and not the state."""
    run = _Pass(driven, r, lengths, **options)
    f, g = run.activations
    hidden = run.state("h")
    fed = run.fed_back(lambda t, b, k: hidden(t - 1, b, k), 0, 2 if late_bias is None else 3, "fed")

    def gate(number: int, t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        return f(run.driven(number, t, b, j) + fed(t, b, number, j))

    if late_bias is None:
        reset = te.compute(run.shape, lambda t, b, j: gate(1, t, b, j) * hidden(t - 1, b, j), "reset")
        recalled = run.fed_back(reset, 2, 1, "recalled")

    def following(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        past = (
            recalled(t, b, 0, j) if late_bias is None else gate(1, t, b, j) * (fed(t, b, 2, j) + late_bias(j))
        )
        kept = gate(0, t, b, j)
        return (1 - kept) * g(run.driven(2, t, b, j) + past) + kept * hidden(t - 1, b, j)

    return run.results([start], [run.update(hidden, following, "new_h")], [hidden])


@internal
def lstm(
    driven: te.Tensor,
    r: te.Tensor,
    lengths: te.Tensor | None,
    start: te.Tensor,
    start_cell: te.Tensor,
    peepholes: te.Tensor | None,
    *,
    is_coupled: bool,
    **options: Any,
) -> Tensors:
    """The gates are in the order input, output, forget, cell."""
    run = _Pass(driven, r, lengths, **options)
    f, g, h = run.activations
    hidden, cell = run.state("h"), run.state("c")
    fed = run.fed_back(lambda t, b, k: hidden(t - 1, b, k), 0, 4, "fed")

    def gate(number: int, seen: te.Expr, t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        total = run.driven(number, t, b, j) + fed(t, b, number, j)
        return f(total if peepholes is None else total + peepholes(number * run.hidden + j) * seen)

    def next_cell(t: te.Expr, b: te.Expr, j: te.Expr) -> te.Expr:
        old = cell(t - 1, b, j)
        taken = gate(0, old, t, b, j)
        kept = 1 - taken if is_coupled else gate(2, old, t, b, j)
        return kept * old + taken * g(run.driven(3, t, b, j) + fed(t, b, 3, j))

    new_cell = run.update(cell, next_cell, "new_c")
    new = run.update(hidden, lambda *at: gate(1, new_cell(*at), *at) * h(new_cell(*at)), "new_h")
    return run.results([start, start_cell], [new, new_cell], [hidden, cell])


@internal
def linear_attention_states(
    key: te.Tensor, value: te.Tensor, start: te.Tensor, kept: te.Tensor | None, rate: te.Tensor | None
) -> Any:
    """The state after each token, as (batch, time, heads, keys, values), and the last.

    `key`, `value` and `kept`, the share of each row that survives a step, are (batch, time, heads, features).
    """
    batch, steps, heads, width = key.shape
    state = te.placeholder((steps + 1, *start.shape), start.dtype, "state")

    def decayed(t: te.Expr, b: te.Expr, h: te.Expr, i: te.Expr, j: te.Expr) -> te.Expr:
        old = state(t - 1, b, h, i, j)
        return old if kept is None else old * kept(b, t - 1, h, i)

    def recall(t: te.Expr, b: te.Expr, h: te.Expr, j: te.Expr) -> te.Expr:
        i = te.reduce_axis((0, width), "i")
        return te.sum(decayed(t, b, h, i, j) * key(b, t - 1, h, i), axis=i)

    def following(t: te.Expr, b: te.Expr, h: te.Expr, i: te.Expr, j: te.Expr) -> te.Expr:
        change = value(b, t - 1, h, j)
        if rate is not None:
            change = rate(b, t - 1, h) * (change - recalled(t, b, h, j))
        return decayed(t, b, h, i, j) + key(b, t - 1, h, i) * change

    recalled = te.compute((steps + 1, batch, heads, value.shape[3]), recall, "recalled")
    states = te.scan(_first_step(start), te.compute(state.shape, following, "new_state"), state)
    every = te.compute((batch, steps, *start.shape[1:]), lambda b, t, *at: states(t + 1, b, *at), "states")
    return every, _last_step(states)

"""RNN, GRU and LSTM. The input's share of the gates is one product for all times, and only the rest is a scan."""

from collections.abc import Callable, Sequence
from typing import Any

import topi
from genericfunc import InvalidValueError
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx import recurrences
from topi.onnx.operands import as_dtype, check_shape, wide
from topi.onnx.recurrences import ACTIVATIONS, Activation
from topi.onnx.registry import register
from topi.ops.parameters import one_of

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    supplies, found = (iter(alphas), iter(betas)), []
    for name in names:
        name = one_of(name.lower(), tuple(ACTIVATIONS), "activations")
        found.append(
            (
                name,
                *(
                    next(supply, default)
                    for supply, default in zip(supplies, ACTIVATIONS[name][1], strict=False)
                ),
            )
        )
    return found


class _Layer:
    """The checked inputs and attributes that the three share."""

    def __init__(
        self,
        gates: int,
        usual: tuple[str, ...],
        inputs: Sequence[Any],
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        padded: list[Any] = [*inputs, *[None] * (8 - len(inputs))]
        x, self._w, self._r, self._b, self._lengths, h, c, self.peepholes = padded
        self._starts = {"initial_h": h, "initial_c": c}
        if x.ndim != 3 or self._r.ndim != 3:
            raise ShapeError(f"'X' and 'R' have 3 axes each, not the shapes {x.shape} and {self._r.shape}.")
        if layout not in (0, 1) or (clip is not None and clip < 0):
            raise InvalidValueError(
                f"'layout' is 0 or 1 and 'clip' is not negative, not {layout} and {clip}."
            )
        self._x, self._layout, self._clip = topi.permute_dims(x, (1, 0, 2)) if layout else x, layout, clip
        self._backward = _BACKWARD[one_of(direction, tuple(_BACKWARD), "direction")]
        self.directions = count = len(self._backward)
        self.hidden = self._r.shape[2] if hidden_size is None else hidden_size
        self._width, self._batch = gates * self.hidden, self._x.shape[1]
        check_shape(self._w, (count, self._width, x.shape[2]), "W")
        check_shape(self._r, (count, self._width, self.hidden), "R")
        check_shape(self._b, (count, 2 * self._width), "B")
        check_shape(self._lengths, (self._batch,), "sequence_lens")
        names, per_direction = activations or usual * count, len(usual)
        if len(names) not in (
            per_direction * count,
            2 * per_direction,
        ):  # RNN's own default has two, whatever the direction.
            raise InvalidValueError(
                f"'activations' takes {per_direction} for each direction, not {list(names)}."
            )
        listed = _activations(names, activation_alpha, activation_beta)
        self._activations = tuple(listed[:per_direction]), tuple(listed[per_direction:])

    def start(self, side: int, name: str) -> Value:
        if (given := self._starts[name]) is None:
            return wide(topi.zeros((self._batch, self.hidden), self._x.dtype))
        lead = (self._batch, self.directions) if self._layout else (self.directions, self._batch)
        check_shape(given, (*lead, self.hidden), name)
        return wide(given[:, side] if self._layout else given[side])

    def biases(self, side: int) -> tuple[Any, Any]:
        """The bias of the input, and the bias of the recurrence."""
        both = wide(topi.zeros((2 * self._width,), self._x.dtype) if self._b is None else self._b[side])
        return both[: self._width], both[self._width :]

    def run(
        self, cell: Callable[..., Any], side: int, *inputs: Any, bias: Any = None, **options: Any
    ) -> Sequence[Value]:
        driven = topi.matmul(wide(self._x), topi.permute_dims(wide(self._w[side]), (1, 0)))
        if self._b is not None:
            driven = driven + (topi.add(*self.biases(side)) if bias is None else bias)
        options.update(backward=self._backward[side], activations=self._activations[side], clip=self._clip)
        return cell(driven, wide(self._r[side]), self._lengths, *inputs, **options)

    def outputs(self, one_way: Callable[[int], Any]) -> list[Any]:
        every, *lasts = zip(*map(one_way, range(self.directions)), strict=True)
        y = topi.stack(every, 1)
        found = [topi.permute_dims(y, (2, 0, 1, 3)) if self._layout else y]
        found += [topi.stack(states, self._layout) for states in lasts]
        return [as_dtype(output, self._x.dtype) for output in found]


@register("RNN", since=7)
def rnn(*inputs: Value | None, **shared: Any) -> list[Value]:
    layer = _Layer(1, ("Tanh",), inputs, **shared)
    return layer.outputs(lambda side: layer.run(recurrences.rnn, side, layer.start(side, "initial_h")))


@register("GRU", since=7)
def gru(*inputs: Value | None, linear_before_reset: int = 0, **shared: Any) -> list[Value]:
    layer = _Layer(3, ("Sigmoid", "Tanh"), inputs, **shared)

    def one_way(side: int) -> Sequence[Value]:
        start = layer.start(side, "initial_h")
        if not linear_before_reset:
            return layer.run(recurrences.gru, side, start, None)
        (own, fed), split = layer.biases(side), 2 * layer.hidden
        early = topi.concat([own[:split] + fed[:split], own[split:]], 0)
        return layer.run(recurrences.gru, side, start, fed[split:], bias=early)

    return layer.outputs(one_way)


@register("LSTM", since=7)
def lstm(*inputs: Value | None, input_forget: int = 0, **shared: Any) -> list[Value]:
    layer = _Layer(4, ("Sigmoid", "Tanh", "Tanh"), inputs, **shared)
    check_shape(layer.peepholes, (layer.directions, 3 * layer.hidden), "P")

    def one_way(side: int) -> Sequence[Value]:
        starts = layer.start(side, "initial_h"), layer.start(side, "initial_c")
        peepholes = None if layer.peepholes is None else wide(layer.peepholes[side])
        return layer.run(recurrences.lstm, side, *starts, peepholes, is_coupled=bool(input_forget))

    return layer.outputs(one_way)

"""Arrays like a call's on which candidates run, and what the definition gives for them."""

from collections.abc import Sequence

import attrs
import numpy as np

from schedules import te
from schedules.ir import dtypes
from targets.runtime import memory, transfers
from targets.runtime.device import Device, View
from targets.runtime.host import HOST
from targets.tuning import trials
from targets.tuning.trials import Array, TrialError
from topi.dispatch.select import Candidates
from topi.dispatch.specialize import Specialized
from topi.oracle.compare import DefinitionFacts, Oracle, distance, poison_for
from topi.oracle.rounding import limits_of

_MOST_POINTS = 1 << 20  # Beyond this, NumPy would take much of the budget to evaluate the definition.
_MARGIN = 8


class Scratch:
    def __init__(self, candidates: Candidates, device: Device, given: Sequence[View]) -> None:
        self._candidates, self._device = candidates, device
        request, random = candidates.request, np.random.default_rng(0)
        self._hosted: list[View] = []
        for spec in request.inputs:
            view = View(HOST, None, spec.shape, spec.dtype, spec.steps)
            low, high = view.span
            self._hosted.append(
                attrs.evolve(view, buffer=_drawn(random, max(high - low, 1), spec.dtype), offset=-low)
            )
        arrays = list(map(HOST.wrap, self._hosted))
        self._definition = definition = DefinitionFacts(candidates.operator, request.arguments, arrays)
        # Indices cannot be just anything, and neither, for all we know, can what a library is given.
        is_opaque = any(isinstance(op, te.ExternOp) for op in definition.operations)
        indices = definition.indices()
        for place, (array, view) in enumerate(zip(arrays, given, strict=True)):
            if place in indices or is_opaque:
                values = transfers.to_numpy(view)
                if place in indices or values.any():
                    array[...] = values
            elif array.size and view.device.is_host and transfers.to_numpy(view).min() > 0:
                np.abs(self._hosted[place].buffer, out=self._hosted[place].buffer)
        self._oracle = Oracle(definition, arrays) if definition.points <= _MOST_POINTS else None
        self._expected = self._by_its_kernel() if self._oracle is None else self._oracle.expected
        self._allowed: list[Array] = [self._tolerance(expected) for expected in self._expected]
        self._poison = list(map(poison_for, self._expected))

    def time(self, work: Specialized, patience: float) -> float:
        """Raises `TrialError` unless it gives the definition's results."""
        seconds, results = self._run(work, patience, self._poison)
        for place, (found, expected) in enumerate(zip(results, self._expected, strict=True)):
            wrong = distance(found, expected) > self._allowed[place]
            if wrong.any() and self._oracle is not None:
                wrong, allowed = self._oracle.wrong(place, found)
                self._allowed[place] = np.maximum(self._allowed[place], allowed)
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                raise TrialError(f"it is wrong: at {list(at)} it gives {found[at]!s}, not {expected[at]!s}")
        return seconds

    def _run(self, work: Specialized, patience: float, fill: Sequence[Array]) -> tuple[float, list[Array]]:
        assert work.plan is not None
        device, inputs = self._device, []
        with device.ordered([]):
            work.plan.executable.kernels_on(device)
            for view in self._hosted:
                copy = transfers.moved(transfers.host_view(view.buffer), device)
                offset = copy.offset + view.offset
                inputs.append(attrs.evolve(copy, shape=view.shape, strides=view.strides, offset=offset))
            outputs = [memory.empty(device, *spec) for spec in work.outputs]
            for output, values in zip(outputs, fill, strict=False):
                transfers.copy(output, transfers.host_view(np.asarray(values)))
        return trials.run(work.plan, device, inputs, outputs, patience=patience)

    def _by_its_kernel(self) -> list[Array]:
        candidates = self._candidates
        automatic = candidates.operator.candidates(candidates.target)[1][-1]
        return self._run(candidates.request.alone(candidates.definition, automatic, {}), 3600, ())[1]

    def _tolerance(self, expected: Array) -> Array:
        """Returns the first tolerance. The oracle widens it as far as the definition's roundings account for."""
        definition, name = self._definition, expected.dtype.name
        if self._oracle is not None or not (dtypes.is_float(name) and definition.roundings):
            return np.zeros(())
        sizes = np.abs(expected.astype(np.float64))
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        terms = definition.points / max(expected.size, 1) if definition.accumulates else 0
        drift = float(limits_of(dtypes.widened(name)).eps) * (terms**0.5 + definition.roundings)
        return np.asarray(_MARGIN * (float(limits_of(name).eps) * sizes + drift * sizes.max(initial=0)))


def _drawn(random: np.random.Generator, size: int, dtype: np.dtype[np.generic]) -> Array:
    if dtypes.is_float(dtype.name):
        return random.standard_normal(size).astype(dtype)
    low, high = (0, 2) if dtype.kind == "b" else (0 if dtype.kind == "u" else -8, 9)
    return random.integers(low, high, size).astype(dtype)

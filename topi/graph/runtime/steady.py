"""A session's usual calls on the host. Their cost in Python ignores the count of arrays that change in place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs

from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Var
from targets.runtime import memory, transfers
from targets.runtime.device import Spec, View, has_strides
from targets.runtime.host import HOST, first_element
from topi.errors import ShapeError
from topi.graph.ir.nodes import key_of
from topi.graph.ir.signature import InputSignature
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import check_shape


@attrs.frozen
class _Solved:
    """What follows from the types of a call's arrays."""

    types: object
    run: Callable[[Sequence[int]], object]
    outputs: Sequence[Spec]
    held: list[View]


class SteadyCalls:
    """Runs compiled code on the memory of the last call. One array stands for all that change alike.

    It declines any call that is out of the ordinary, and the session's general path then serves or refuses that.
    """

    def __init__(self, engine: Engine, carry: Mapping[str, str], kept: Mapping[str, str]) -> None:
        """`kept` is the part of `carry` that changes where it lies. Each call makes the rest anew."""
        program = self._program = engine.program
        self._engine, self._kept = engine, kept
        self._growing = {each.input: each for each in program.carries if each.axis is not None}
        kinds: dict[Hashable, str] = {}
        self._like: dict[str, str] = {}
        """For each kept input, the one that stands for it."""
        for output, name in kept.items():
            old, new, growth = program.inputs[name], program.outputs[output], self._growing.get(name)
            key = old.dtype, key_of(old.shape), key_of(new.shape), growth and growth.axis
            self._like[name] = kinds.setdefault(key, name)
        self._kinds = list(kinds.values())
        fresh = {output: name for output, name in carry.items() if output not in kept}
        self._fresh_names = list(fresh.values())
        given = self._given = [
            *(name for name in program.inputs if name not in carry.values()),
            *fresh.values(),
        ]
        others = [*(name for name in program.outputs if name not in carry), *fresh]
        inputs, outputs = list(program.inputs), list(program.outputs)
        self._places = [*map(inputs.index, given), *(len(inputs) + outputs.index(name) for name in others)]
        self._others = [program.outputs[name] for name in others]
        checked = {name: program.inputs[name] for name in (*given, *self._kinds)}
        self._signature = InputSignature(program.name, checked, program.requirements)
        made = {name: program.outputs[output] for output, name in kept.items()}
        self._new_shapes = [evaluator(made[name].shape) for name in self._kinds]
        self._shapes = [evaluator(port.shape) for port in self._others]
        self._memory: dict[str, View] = {}
        self._held: list[View] = []
        """The state of `_kinds` by now."""
        self._fresh: list[View] | None = None
        """The rest of the state. It is None while the session's own record is the one that counts."""
        self._values: dict[Var, Any] = {}
        self._addresses: list[int] = []
        self._last: _Solved | None = None

    @classmethod
    def of(cls, engine: Engine, carry: Mapping[str, str]) -> SteadyCalls | None:
        """None unless a call writes to nothing but the state and plain outputs."""
        program = engine.program
        names = [*program.inputs, *program.outputs]
        kept = {names[at]: names[source] for at, source in program.returned_inputs.items()}
        is_plain = not (program.late_outputs or program.groups or any(port.strides for port in program.ports))
        is_plain = is_plain and all(names[at] in kept.values() for at in program.written_inputs)
        kept |= {each.output: each.input for each in program.carries}
        return cls(engine, carry, kept) if is_plain and kept.items() <= carry.items() else None

    def begin(self, rooms: Mapping[str, View], state: Mapping[str, View]) -> None:
        """Takes over `state`. `rooms` has the memory of each output that is not its input itself."""
        outputs = {output: rooms.get(name) or state[name] for output, name in self._kept.items()}
        views = [*map(state.get, self._program.inputs), *map(outputs.get, self._program.outputs)]
        self._addresses = [first_element(view) if view else 0 for view in views]
        self._values = dict.fromkeys((carry.flag for carry in self._program.carries), 1)
        for name, carry in self._growing.items():
            assert carry.capacity is not None and carry.axis is not None
            self._values[carry.capacity] = rooms[name].shape[carry.axis]
        self._memory, self._last = {name: state[name] for name in self._like}, None
        self._held = [state[name] for name in self._kinds]
        self._fresh = [state[name] for name in self._fresh_names]

    def end(self) -> dict[str, View]:
        """Hands the state back. The result is empty if it has none."""
        state = self.state()
        self._memory, self._held, self._fresh, self._last = {}, [], None, None
        return state

    def state(self) -> dict[str, View]:
        shapes = {name: view.shape for name, view in zip(self._kinds, self._held, strict=False)}
        kept = {
            name: attrs.evolve(view, shape=shapes[self._like[name]]) for name, view in self._memory.items()
        }
        return kept | dict(zip(self._fresh_names, self._fresh or (), strict=False))

    def call(self, given: Sequence[View]) -> list[View] | None:
        """The outputs that are not carried; None if it declines."""
        if self._fresh is None:
            return None
        given = [*given, *self._fresh]
        types, solved = [(view.shape, view.dtype, view.device) for view in given], self._last
        if solved is None or solved.types != types:
            solved = self._solved(given, types)
        if solved is None:
            return None
        views = [view if has_strides(view, None) else transfers.moved(view, HOST) for view in given]
        outputs = [memory.empty(HOST, shape, dtype) for shape, dtype, _ in solved.outputs]
        for at, view in zip(self._places, views + outputs, strict=True):
            self._addresses[at] = first_element(view)
        solved.run(self._addresses)
        self._held, self._last = solved.held, None if self._growing else solved
        count = len(outputs) - len(self._fresh)
        self._fresh = outputs[count:]
        return outputs[:count]

    def _solved(self, given: Sequence[View], types: object) -> _Solved | None:
        if any(view.device is not HOST for view in given):
            return None
        try:
            values = self._values | dict(self._signature.sizes([*given, *self._held]))
        except ShapeError:
            return None
        inputs = self._memory | dict(zip(self._given, given, strict=True))
        if (run := self._engine.host_runner([inputs[name] for name in self._program.inputs], values)) is None:
            return None
        held, outputs = [], []
        for name, view, shape_of in zip(self._kinds, self._held, self._new_shapes, strict=True):
            shape, carry = tuple(shape_of(values)), self._growing.get(name)
            if carry and carry.capacity is not None and shape[carry.axis or 0] > values[carry.capacity]:
                return None
            held.append(View(HOST, view.buffer, shape, view.dtype, view.strides, view.offset, view.owner))
        for port, shape_of in zip(self._others, self._shapes, strict=True):
            check_shape(self._program, port.storage, shape := tuple(shape_of(values)))
            outputs.append(Spec(shape, port.dtype))
        return _Solved(types, run, outputs, held)

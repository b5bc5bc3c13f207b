"""A session's calls while all its state grows in place, whose cost in Python does not depend on the count of arrays."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import attrs

from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Var
from targets.runtime import memory, transfers
from targets.runtime.device import View, has_strides
from targets.runtime.host import HOST, first_element
from topi.errors import ShapeError
from topi.graph.ir.nodes import key_of
from topi.graph.ir.signature import InputSignature
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import check_shape
from topi.graph.runtime.program import Carry


class SteadyCalls:
    """Runs the host function on the rooms of the last call. One array stands for all that grow alike.

    It declines any call that is out of the ordinary, and the session's general path then serves or refuses that.
    """

    def __init__(self, engine: Engine, carries: list[Carry]) -> None:
        self._program, self._function, self._carries = (
            (program := engine.program),
            engine.host_function,
            carries,
        )
        kinds: dict[Hashable, Carry] = {}
        self._like: dict[str, Carry] = {}
        """For each carried input, the carry that stands for it."""
        for carry in carries:
            old, new = program.inputs[carry.input], program.outputs[carry.output]
            key = old.dtype, key_of(old.shape), key_of(new.shape), carry.axis
            self._like[carry.input] = kinds.setdefault(key, carry)
        self._kinds = list(kinds.values())
        self._given = {name: at for at, name in enumerate(program.inputs) if name not in self._like}
        carried, first = {carry.output for carry in carries}, len(program.inputs)
        self._others = {name: at for at, name in enumerate(program.outputs, first) if name not in carried}
        checked = [*self._given, *(carry.input for carry in self._kinds)]
        self._signature = InputSignature(
            program.name, {name: program.inputs[name] for name in checked}, program.requirements
        )
        self._lengths = evaluator(
            [program.outputs[carry.output].shape[carry.axis or 0] for carry in self._kinds]
        )
        self._shapes = [evaluator(program.outputs[name].shape) for name in self._others]
        self._rooms: Mapping[str, View] = {}
        self._held: list[View] = []
        """What the rooms of `_kinds` hold by now. It is empty while the session's own record is the one that counts."""
        self._values: dict[Var, Any] = {}
        self._addresses: list[int] = []

    @classmethod
    def of(cls, engine: Engine, carry: Mapping[str, str]) -> SteadyCalls | None:
        """None unless a call is compiled code that only appends to the state and fills plain outputs."""
        program = engine.program
        growing = [each for each in program.carries if each.axis is not None]
        is_plain = not (program.written_inputs or program.late_outputs or program.returned_inputs)
        is_plain = is_plain and not any(port.strides for port in program.ports)
        is_all = {each.output: each.input for each in growing} == carry and len(carry) == len(program.carries)
        return cls(engine, growing) if carry and is_plain and is_all and engine.host_function else None

    def begin(self, rooms: Mapping[str, View], state: Mapping[str, View]) -> None:
        """Takes over `state`, which lies in `rooms`."""
        self._rooms, outputs = rooms, {carry.output: rooms[carry.input] for carry in self._carries}
        views = [*map(rooms.get, self._program.inputs), *map(outputs.get, self._program.outputs)]
        self._addresses = [first_element(view) if view else 0 for view in views]
        for carry in self._carries:
            assert carry.capacity is not None and carry.axis is not None
            self._values |= {carry.flag: 1, carry.capacity: rooms[carry.input].shape[carry.axis]}
        self._held = [state[carry.input] for carry in self._kinds]

    def end(self) -> dict[str, View]:
        """Hands the state back. The result is empty if it has none."""
        if not self._held:
            return {}
        state = self.state()
        self._rooms, self._held = {}, []
        return state

    def state(self) -> dict[str, View]:
        shapes = {carry.input: view.shape for carry, view in zip(self._kinds, self._held, strict=False)}
        return {
            name: attrs.evolve(room, shape=shapes[self._like[name].input])
            for name, room in self._rooms.items()
        }

    def call(self, given: Mapping[str, View]) -> list[View] | None:
        """The outputs that are not carried; None if it declines."""
        if not self._held or any(view.device is not HOST for view in given.values()):
            return None
        try:
            values = self._values | dict(self._signature.sizes([*given.values(), *self._held]))
        except ShapeError:
            return None
        grown = []
        for carry, view, length in zip(self._kinds, self._held, self._lengths(values), strict=True):
            assert carry.capacity is not None and carry.axis is not None
            if length > values[carry.capacity]:
                return None
            shape = (*view.shape[: carry.axis], length, *view.shape[carry.axis + 1 :])
            grown.append(View(HOST, view.buffer, shape, view.dtype, view.strides, view.offset, view.owner))
        views = [view if has_strides(view, None) else transfers.moved(view, HOST) for view in given.values()]
        for name, shape_of in zip(self._others, self._shapes, strict=True):
            port = self._program.outputs[name]
            check_shape(self._program, port.storage, shape := tuple(shape_of(values)))
            views.append(memory.empty(HOST, shape, port.dtype))
        for at, view in zip((*self._given.values(), *self._others.values()), views, strict=True):
            self._addresses[at] = first_element(view)
        assert self._function is not None
        self._function.run([], values, self._addresses)
        self._held = grown
        return views[len(given) :]

"""`Session`: calls of a module, each of which gets some of its inputs from the outputs of the one before."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError, InvalidValueError, UnknownNameError
from genericfunc.errors import close_names
from schedules.ir.expr import Var, evaluate
from schedules.ir.promotion import convert
from targets.runtime import memory, transfers
from targets.runtime.arrays import common_device, device_for, like
from targets.runtime.device import Device, Spec, View, has_strides
from targets.runtime.host import HOST
from topi.array import Array
from topi.errors import GuardError, ShapeError
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import type_text
from topi.graph.ir.results import packed
from topi.graph.ir.signature import InputSignature, checked_view
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.program import Carry, home_of
from topi.graph.runtime.steady import SteadyCalls
from topi.ops.stages import replaced

_LEAST_CAPACITY = 64
_MOST_SAVED_BYTES = 1 << 16


class Session:
    """Made by `Module.start`. Call it with the inputs that are not carried. A call that fails changes no state."""

    def __init__(
        self,
        body: Engine | Graph,
        run: Callable[..., Any],
        carry: Mapping[str, str],
        first_values: Mapping[str, Any],
    ) -> None:
        """`run` makes a plain call of the module, with whichever variant that needs."""
        self._engine, self._run, self._whole = body if isinstance(body, Engine) else None, run, body.signature
        self._body = body
        self._results, self._carry = body.result_names, _checked(carry, body.signature, body.result_names)
        self._own = InputSignature(self._whole.owner, {}, {})
        self._own.names = tuple(name for name in self._whole.names if name not in self._carry.values())
        self._lock = threading.Lock()
        self._device: Device | None = None
        self._state: dict[str, View] = {}
        """By the input's name."""
        self._rooms: dict[str, View] = {}
        """For some of those, memory in which the output can be made, since it holds the input already."""
        self._is_settled = False
        """Whether the last call changed the state where it lies, with no copy to go back to."""
        self._steady = SteadyCalls.of(self._engine, self._carry) if self._engine else None
        self._carried = frozenset(self._carry.values())
        for name, value in first_values.items():
            if name not in self._carry.values():
                raise UnknownNameError(
                    f"{name!r} is no carried input. {close_names(name, self._carry.values())}"
                )
            self._state[name] = transfers.moved(view := checked_view(name, value), view.device)
        if self._engine:
            for output, name in self._carry.items():
                _check_types(output, self._engine.program.outputs.get(output), name, self._whole)
        # Now, so that the state of another module is refused where it is given.
        typed = {name: self._whole.inputs[name] for name in self._state if name in self._whole.inputs}
        with contextlib.suppress(KeyError):  # A size may be a formula of those that only a call gives.
            InputSignature(self._whole.owner, typed, {}).sizes([self._state[name] for name in typed])

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each carried input that has a value by now. ``module.start(carry, **state)`` goes on from there."""
        with self._lock:
            state = (self._steady and self._steady.state()) or self._state
            return {name: Array(transfers.moved(view, view.device)) for name, view in state.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs and self._carried.intersection(kwargs):
            raise ArgumentError(f"The input {name!r} is carried. Give its first value to start().")
        arrays = self._own.in_order(args, kwargs)
        views = list(map(checked_view, self._own.names, arrays))
        home: Device = HOST
        with self._lock:
            if (others := self._steady_call(views)) is None:
                given = dict(zip(self._own.names, views, strict=True))
                home = common_device(list(given.items())) if given else HOST
                others = self._general_call(given, home)
        if not others:
            return None
        with home.ordered(others):
            results = [like(arrays[0], view) if arrays else HOST.wrap(view) for view in others]
        return packed(results, (), len(results) <= 1)

    def _steady_call(self, views: Sequence[View]) -> list[View] | None:
        if self._steady is None:
            return None
        try:
            return self._steady.call(views)
        except BaseException:
            self._state = self._steady.end() or self._state
            self._forget_written_rooms()
            raise

    def _forget_written_rooms(self) -> None:
        """Unless a call ends well, an output that is written in places may differ from its input."""
        growing = (
            {carry.input for carry in self._engine.program.carries if carry.axis is not None}
            if self._engine
            else ()
        )
        self._rooms = {name: room for name, room in self._rooms.items() if name in growing}

    def _general_call(self, given: Mapping[str, View], home: Device) -> list[View]:
        """Gives the outputs that are not carried, on `home`."""
        self._state = (self._steady and self._steady.end()) or self._state
        device = self._device or self._home(given)
        if len(self._state) < len(self._carry) or self._device is None:
            state = self._first_state(given, device)
        else:
            state = self._state
        views = [given.get(name) or state[name] for name in self._whole.names]
        with device.ordered([view for view in views if view.device is device]):
            outputs = self._step(device, views)
            self._device = device
        if self._steady and device is HOST and self._is_settled:
            self._steady.begin(self._rooms, self._state)
        return [
            view if view.device is home and view.is_contiguous else transfers.moved(view, home)
            for name, view in outputs.items()
            if name not in self._carry
        ]

    def _home(self, given: Mapping[str, View]) -> Device:
        far = [
            (name, view) for name, view in (*self._state.items(), *given.items()) if not view.device.is_host
        ]
        target = self._engine and home_of(self._engine.program.target)
        return device_for(target, far) if target else common_device(far) if far else HOST

    def _first_state(self, given: Mapping[str, View], device: Device) -> dict[str, View]:
        state = {
            name: view if view.device is device else transfers.moved(view, device)
            for name, view in self._state.items()
        }
        sizes = dict.fromkeys(self._whole.variables, 0)
        for name, view in (*given.items(), *state.items()):
            declared = getattr(self._whole.inputs.get(name), "shape", ())
            sizes.update(
                (size, length)
                for size, length in zip(declared, view.shape, strict=False)
                if isinstance(size, Var)
            )
        for name in (name for name in self._carry.values() if name not in state):
            if (typed := self._whole.inputs.get(name)) is None:
                raise ArgumentError(
                    f"The carried input {name!r} has no declared shape, so start() needs its first value."
                )
            zeros = np.zeros([evaluate(convert(size), sizes) for size in typed.shape], typed.dtype)
            state[name] = transfers.moved(transfers.host_view(zeros), device)
        return state

    def _step(self, device: Device, views: Sequence[View]) -> dict[str, View]:
        """Runs one call, and makes its carried outputs the state."""
        outputs, self._is_settled = None, False
        if self._engine and not self._engine.program.groups:
            with contextlib.suppress(
                GuardError
            ):  # A variant may serve it; or else the plain call raises again.
                outputs = self._in_place(self._engine, device, views)
        if outputs is None:
            self._rooms = {}
            results = self._run(*(Array(transfers.moved(view, device)) for view in views))
            listed = results if isinstance(results, tuple) else [results]
            outputs = dict(zip(self._results, map(checked_view, self._results, listed), strict=True))
        self._state = {name: outputs[output] for output, name in self._carry.items()}
        return outputs

    def _in_place(self, engine: Engine, device: Device, views: Sequence[View]) -> dict[str, View]:
        program, places = engine.program, {name: at for at, name in enumerate(self._whole.names)}
        values = engine.with_defaults(engine.signature.sizes(views))
        specs, ports = engine.specs(values), list[Any](views)
        carries = [carry for carry in program.carries if self._carry.get(carry.output) == carry.input]
        carries = [
            carry
            for carry in carries
            if list(program.outputs).index(carry.output) + len(views) not in program.late_outputs
        ]
        unread = {carry.input for carry in carries if carry.axis is not None}
        for name, at in places.items():
            spec = specs[at]
            if (
                name not in unread
                and spec
                and not (views[at].device is device and has_strides(views[at], spec.strides))
            ):
                ports[at] = transfers.moved(views[at], device, spec.strides)
        wanted = dict(zip(program.outputs, specs[len(views) :], strict=True))
        rooms = self._make_room(
            carries, {name: ports[at] for name, at in places.items()}, wanted, values, device
        )
        grown = {carry.output: carry for carry in program.carries if carry.axis is not None}
        for at, (output, spec) in enumerate(wanted.items(), len(views)):
            room = rooms.get(self._carry.get(output, ""))
            if at in program.returned_inputs:
                ports.append(ports[program.returned_inputs[at]])
            elif spec is None:
                ports.append(None)
            else:
                if room is None:
                    carry = grown.get(output)
                    room = memory.empty(
                        device, _with_capacity(spec.shape, carry, values) if carry else spec.shape, spec.dtype
                    )
                ports.append(
                    View(device, room.buffer, spec.shape, spec.dtype, room.strides, room.offset, room.owner)
                )
        small = (
            ports[at]
            for at in program.written_inputs
            if ports[at].size * ports[at].dtype.itemsize <= _MOST_SAVED_BYTES
        )
        saved = [(view, transfers.moved(view, device)) for view in small]
        self._rooms = rooms
        try:
            engine.run_on(ports, values)
        except BaseException:
            for view, copy in saved:
                transfers.copy(view, copy)
            self._forget_written_rooms()
            raise
        outputs = dict(zip(program.outputs, ports[len(views) :], strict=True))
        for carry in (carry for carry in carries if carry.axis is None):  # The input has had the same writes.
            outputs[carry.output] = ports[places[carry.input]]
        self._is_settled = not saved
        for at in program.written_inputs:
            if ports[at] is not views[at] and self._whole.names[at] in self._own.names:
                transfers.copy(views[at], ports[at])
        return outputs

    def _make_room(
        self,
        carries: Sequence[Carry],
        inputs: Mapping[str, View],
        outputs: Mapping[str, Spec | None],
        values: dict[Var, Any],
        device: Device,
    ) -> dict[str, View]:
        """Sets the variables of these carries, and gives the memory of their outputs by their inputs' names."""
        rooms, sized = {}, set[Var]()
        for carry in carries:
            room, old, spec = self._rooms.get(carry.input), inputs[carry.input], outputs[carry.output]
            assert spec is not None
            if carry.capacity is not None and carry.axis is not None and carry.capacity not in sized:
                needed, held = spec.shape[carry.axis], room.shape[carry.axis] if room else 0
                # Powers of two, so that a new conversation can reuse the memory of an old one.
                grown = max(1 << needed.bit_length(), _LEAST_CAPACITY)
                values[carry.capacity] = held if needed <= held else grown
                sized.add(carry.capacity)
            shape = _with_capacity(spec.shape, carry, values)
            if room is None or room.shape != shape:
                room = memory.empty(device, shape, spec.dtype)
                transfers.copy(attrs.evolve(room, shape=old.shape), old)
            rooms[carry.input], values[carry.flag] = room, 1
        return rooms

    def __copy__(self) -> Session:
        """A session that goes on from the same state, by itself."""
        return Session(self._body, self._run, self._carry, self.state)

    def __deepcopy__(self, memo: object) -> Session:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<session of {self._whole.owner}({', '.join(self._own.names)}), carrying {len(self._carry)} arrays>"


def _with_capacity(shape: tuple[int, ...], carry: Carry, values: Mapping[Var, Any]) -> tuple[int, ...]:
    return (
        shape
        if carry.capacity is None or carry.axis is None
        else replaced(shape, carry.axis, values[carry.capacity])
    )


def _checked(carry: object, signature: InputSignature, outputs: Sequence[str]) -> dict[str, str]:
    if not isinstance(carry, Mapping) or not all(
        isinstance(name, str) for pair in carry.items() for name in pair
    ):
        raise ArgumentError("carry= is a dict from the names of outputs to those of inputs.")
    for role, names, known in (("output", carry.keys(), outputs), ("input", carry.values(), signature.names)):
        for name in (name for name in names if name not in known):
            raise UnknownNameError(f"{signature.owner} has no {role} {name!r}. {close_names(name, known)}")
    if len(set(carry.values())) < len(carry):
        raise InvalidValueError("carry= gives two outputs to one input.")
    return dict(carry)


def _check_types(output: str, made: Any, name: str, signature: InputSignature) -> None:
    wanted = signature.inputs[name]
    if made is None:
        raise ArgumentError(f"The output {output!r} is no single array, so it cannot be carried.")
    fixed = zip(map(convert, made.shape), map(convert, wanted.shape), strict=False)
    differs = any(a is not b and not (a.variables or b.variables) for a, b in fixed)
    if made.dtype != wanted.dtype or len(made.shape) != len(wanted.shape) or differs:
        raise ShapeError(
            f"The output {output!r} is {type_text(made.dtype, made.shape)}, so it cannot be carried to the input "
            f"{name!r}, which is {type_text(wanted.dtype, wanted.shape)}."
        )

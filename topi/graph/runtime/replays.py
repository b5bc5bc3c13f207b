"""Queues a run of kernels as one recording, wherever the caller's arrays lie."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from targets.cache import keep
from targets.runtime.device import Device, View
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import Compute, ProgramStep

Action = Callable[[Sequence[View]], None]
"""It takes the call's inputs and outputs."""

_MOST_REPLAYS = 16


class _Movable(NamedTuple):
    """A step that uses the caller's arrays."""

    start: int
    """How many launches come before it."""
    ports: frozenset[int]
    action: Action


class Replayed:
    """An action for steps that only launch kernels on `device`. It records them when it is called a second time.

    A recording holds addresses, so the launches that use the caller's arrays are amended when those move. For a device
    that cannot do that, there is a recording for each set of addresses that comes twice.
    """

    def __init__(self, device: Device, plan: ExecutionPlan, actions: Mapping[ProgramStep, Action]) -> None:
        self._device, self._plan, self._actions = device, plan, actions
        self._uses = {
            step: frozenset(place.base for place in plan.places(step) if isinstance(place.base, int))
            for step in actions
            if isinstance(step, Compute)
        }
        self._ports = sorted(frozenset[int]().union(*self._uses.values()))
        self._replays: dict[tuple[Hashable, ...], Callable[[], None] | None] = {}
        """By the address of each port. There is one entry at most for as long as the device amends."""
        self._amends = True

    def __call__(self, arrays: Sequence[View]) -> None:
        def work() -> None:
            for action in self._actions.values():
                action(arrays)

        device, replays = self._device, self._replays
        key = tuple([(device.locate(arrays[port]), arrays[port].offset) for port in self._ports])
        if self._amends and replays and key not in replays:
            old, replay = replays.popitem()
            moved = {port for port, was, now in zip(self._ports, old, key, strict=True) if was != now}
            self._amends = replay is None or all(
                device.amend(replay, start, functools.partial(action, arrays))
                for start, ports, action in self._movable
                if ports & moved
            )
            if self._amends:
                replays[key] = replay
        if key in replays:
            replays[key] = replays[key] or device.record(work)
        (replays.get(key) or keep(replays, key, None, _MOST_REPLAYS) or work)()

    @functools.cached_property
    def _movable(self) -> list[_Movable]:
        found, start = [], 0
        for step, ports in self._uses.items():
            if ports:
                found.append(_Movable(start, ports, self._actions[step]))
            start += sum(1 for _ in self._plan.plans[step].unrolled())
        return found

"""A module that is all kernels on the host, as one call of C."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from schedules import BoundsError
from targets.runtime.host import HOST, HostKernel, address_of
from topi.dispatch import native
from topi.graph.runtime.plan import ExecutionPlan, Place, Region
from topi.graph.runtime.program import Compute, Storage

_MOST_LAUNCHES = 1 << 17  # A long scan is left to a loop in Python, and not written out.


def launch_of(
    sized: ExecutionPlan, spares: list[Any], order: Sequence[int], *, is_tuple: bool
) -> Callable[..., None] | None:
    """`order` has the place of each input among a call's arrays. None if the module needs Python."""
    count = len(sized.blueprint.inputs)
    steps: list[tuple[HostKernel, tuple[Any, ...]]] = []
    owners: list[Compute] = []

    def based(place: Place) -> tuple[int, int]:
        base, offset, _ = place
        if isinstance(base, Region):
            return native.SCRATCH, offset
        if isinstance(base, Storage):
            return native.ABSOLUTE, address_of(base.data) + offset  # type: ignore[arg-type]
        return native.FIRST_ARRAY + (order[base] if base < count else base), offset

    for step in sized.blueprint.steps:
        if not isinstance(step, Compute) or step.home is not None or sized.has_externs(step):
            return None
        kernels = sized.plans[step].executable.kernels_on(HOST)
        places = [*map(based, sized.places(step)), (native.STATUS, 0)]
        for launch in itertools.islice(sized.launches(step), _MOST_LAUNCHES + 1):
            steps.append((kernels[launch.kernel], native.placed(launch, places)))
            owners.append(step)
        if len(steps) > _MOST_LAUNCHES:
            return None

    def report(launch: int, status: int) -> None:
        raise fault_in(sized, owners[launch], status)

    return native.described(
        steps,
        sized.specs[count:],
        is_tuple=is_tuple,
        cycles=sum(plan.cycles() for plan in sized.plans.values()),
        scratch=sized.regions.get(Region(None), 0),
        report=report,
        spares=spares,
    )


def fault_in(sized: ExecutionPlan, step: Compute, status: int) -> BoundsError:
    return BoundsError(f"In the node {step.name!r}: {sized.plans[step].fault(status)}")

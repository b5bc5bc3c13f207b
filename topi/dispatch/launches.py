"""What `explain` and a module's report tell of the launches on a GPU."""

import itertools
import math
from collections.abc import Iterator

import attrs

from genericfunc import UnavailableError
from schedules.ir.evaluation import evaluator
from schedules.ir.program import Repeat
from targets import CompileError, Occupancy, Resources
from targets.backend import ask, get_compiler
from targets.runtime.executable import Launch, Plan


@attrs.frozen
class LaunchReport:
    """One launch of a kernel on a grid of blocks."""

    kernel: str
    """Its name in the source."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    resources: Resources = attrs.field(factory=Resources)
    occupancy: Occupancy | None = None
    """None if the back end cannot tell."""
    repeats: int = 1
    """The steps of the scan that it is in. The grid is that of the first."""

    def __str__(self) -> str:
        shape = f"grid {_spelled(self.grid)}, block {_spelled(self.block)}"
        shape += f", {self.repeats:,} times" if self.repeats > 1 else ""
        parts = (f"{self.kernel}: {shape}", str(self.resources), str(self.occupancy or ""))
        return "; ".join(filter(None, parts))


def launches_of(plan: Plan | None, *, may_compile: bool) -> tuple[LaunchReport, ...]:
    """Those that the plan's sizes call for. Without `may_compile`, only a cached kernel has its resources."""
    if plan is None:
        return ()
    executable, kernels = plan.executable, plan.executable.program.kernels
    reports = tuple(
        LaunchReport(kernels[launch.kernel].name, launch.grid, launch.block, repeats=repeats)
        for launch, repeats in _launches(plan)
        if kernels[launch.kernel].threads or executable.facts.max_num_threads > 1
    )
    if not reports or not (may_compile or executable.is_cached()):
        return reports
    try:
        compiler = ask(get_compiler, executable.target)
    except (UnavailableError, CompileError):  # A saved module runs where nothing could compile it.
        return reports
    found = compiler.resources(executable.binary(), [report.kernel for report in reports])
    return tuple(
        attrs.evolve(report, resources=needs, occupancy=compiler.occupancy(needs, math.prod(report.block)))
        for report, needs in zip(reports, found, strict=True)
    )


def _launches(plan: Plan) -> Iterator[tuple[Launch, int]]:
    """A scan is not written out, as it may have millions of steps."""
    for step in plan.steps:
        if isinstance(step, Launch):
            yield step, 1
        elif isinstance(step, Repeat):
            start, stop = evaluator([step.start, step.stop])(plan.values)
            first: dict[int, Launch] = {}
            for launch in itertools.islice(plan.executable.repeated(step, plan.values), len(step.kernels)):
                first.setdefault(launch.kernel, launch)
            yield from ((launch, stop - start) for launch in first.values())


def _spelled(sizes: tuple[int, int, int]) -> str:
    return " x ".join(map(str, sizes)).removesuffix(" x 1").removesuffix(" x 1")

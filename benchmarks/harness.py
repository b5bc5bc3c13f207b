"""Times our work beside its peers in the same run, and prints ratios of medians."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import attrs
import numpy as np

ROUNDS = 7
_ROUND_SECONDS = 0.06
_NAP_SECONDS = 0.01


@attrs.frozen
class Case:
    """One call of `ours`, or of a peer, does the work `calls` times."""

    name: str
    ours: Callable[[], object]
    peers: Mapping[str, Callable[[], object]] = attrs.field(factory=dict)
    calls: int = 1
    tolerance: float | None = None
    """If given, each peer's result must be within this of ours, relative to the largest element."""
    peer_work: float = 1
    """How many times our work a peer does."""


@attrs.frozen
class Figure:
    """Something that is measured alone."""

    name: str
    text: str | Callable[[], str]
    """A function, if it is slow to measure and so should be only when it is wanted."""


def medians(functions: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Seconds for a call. The contenders take turns, so that a noisy spell falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            rest()
            function()
            own, end = [], time.perf_counter() + _ROUND_SECONDS
            while not own or time.perf_counter() < end:
                start = time.perf_counter()
                function()
                own.append(time.perf_counter() - start)
            times[name].append(statistics.median(own))
    return {name: statistics.median(each) for name, each in times.items()}


def rest() -> None:
    """The threads of whoever ran last spin before they sleep: OpenBLAS's for a tenth of a second."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def spelled(seconds: float) -> str:
    unit, scale = next(
        (each for each in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= each[1]), ("ns", 1e-9)
    )
    return f"{seconds / scale:.3g} {unit}"


def report(cases: Iterable[Case | Figure]) -> None:
    for case in cases:
        if isinstance(case, Figure):
            print(f"{case.name:52}{case.text() if callable(case.text) else case.text}", flush=True)
            continue
        _check(case)
        times = medians({"ours": case.ours, **case.peers})
        ours = times.pop("ours")
        times = {name: each / case.peer_work for name, each in times.items()}
        beside = "   ".join(
            f"{name} {spelled(each / case.calls)} ({each / ours:.2f} x)" for name, each in times.items()
        )
        print(f"{case.name:52}{spelled(ours / case.calls):10}{beside}", flush=True)


def _check(case: Case) -> None:
    ours = case.ours()
    for name, peer in case.peers.items():
        theirs = peer()
        if case.tolerance is not None:
            a, b = (np.asarray(each, np.float64) for each in (ours, theirs))
            if not np.abs(a - b).max() <= case.tolerance * np.abs(b).max():
                raise SystemExit(f"{case.name}: {name} differs from ours by {np.abs(a - b).max():.3g}.")

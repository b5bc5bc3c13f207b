"""The cost of a warm generic call, beside a plain call and other dispatchers."""

import functools
from collections.abc import Callable, Iterator

from benchmarks.harness import Case
from genericfunc import Target, generic_func

CALLS = 200_000


def plain(x):
    return x


def _repeat(function: Callable[[int], int]) -> Callable[[], None]:
    def run():
        # Ten calls a trip, or the loop itself would be a third of a plain call.
        for _ in range(CALLS // 10):
            function(1), function(1), function(1), function(1), function(1)
            function(1), function(1), function(1), function(1), function(1)

    # Each gets its own bytecode, so that the interpreter specialises each for its own callee.
    run.__code__ = run.__code__.replace()
    return run


def _peers() -> dict[str, Callable[[], None]]:
    single = functools.singledispatch(lambda x: None)
    single.register(int, plain)
    peers = {"singledispatch": _repeat(single), "plain call": _repeat(plain)}
    try:
        from ovld import ovld
    except ImportError:
        return peers

    @ovld
    def overloaded(x: int):
        return x

    @overloaded.register
    def _(x: str):
        return None

    return {**peers, "ovld": _repeat(overloaded)}


def cases() -> Iterator[Case]:
    generic = generic_func(lambda x: None)
    generic.register("cpu", plain)
    run = _repeat(generic)

    def ours():
        with Target("cpu"):
            run()

    yield Case("generic call inside a target", ours=ours, peers=_peers(), calls=CALLS)

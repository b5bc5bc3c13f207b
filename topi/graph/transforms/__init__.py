"""The passes from a graph to a graph."""

from collections.abc import Callable

from genericfunc import generic_func
from topi.graph.ir.graph import Graph

Pass = Callable[[Graph], Graph]


@generic_func("topi.graph.passes")
def passes() -> list[Pass]:
    """The passes for the current target, in order. Each partition goes through those of its own target."""
    from topi.graph.transforms.pipeline import (
        built_in_passes,
    )  # Slow to import, and a loaded module needs none.

    return built_in_passes()

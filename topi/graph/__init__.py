"""Graphs of operators: what passes, delegates and compound operators are written with."""

from typing import TYPE_CHECKING

from targets.lazy import lazy_exports
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.module import Module, load
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate, get_delegate
from topi.graph.runtime.session import Session
from topi.graph.transforms import passes

if TYPE_CHECKING:
    from topi.graph.compiler.control_flow import cond, scan, while_loop
    from topi.graph.compiler.driver import compile
    from topi.graph.compiler.jit import jit
    from topi.graph.ir.capture import capture
    from topi.graph.ir.difference import first_difference
    from topi.graph.transforms.binding import is_overridden
    from topi.graph.transforms.compounds import Earlier, Step, compound
else:  # A saved module loads without the compiler.
    __getattr__ = lazy_exports(
        __name__,
        "graph.ir.capture",
        "graph.transforms.compounds",
        "graph.transforms.binding",
        "graph.compiler.driver",
        "graph.compiler.jit",
        "graph.compiler.control_flow",
        "graph.ir.difference",
    )

__all__ = [
    "Delegate", "Earlier", "Graph", "Module", "Node", "Session",
    "Step", "SubgraphDelegate", "Value", "capture", "compile",
    "compound", "cond", "first_difference", "get_delegate", "is_overridden", "jit", "load", "passes", "scan",
    "while_loop",
]  # fmt: skip

"""Graphs of operators: what passes, delegates and compound operators are written with."""

from topi.graph.compiling import compile
from topi.graph.compounds import Earlier, Step, compound
from topi.graph.delegates import Delegate, SubgraphDelegate, get_delegate
from topi.graph.interpreting import first_difference
from topi.graph.ir import Graph, Node, Value
from topi.graph.jitting import jit
from topi.graph.module import Module
from topi.graph.pipeline import passes
from topi.graph.recording import capture
from topi.graph.saving import load

__all__ = [
    "Delegate", "Earlier", "Graph", "Module", "Node", "Step", "SubgraphDelegate", "Value", "capture", "compile",
    "compound", "first_difference", "get_delegate", "jit", "load", "passes",
]  # fmt: skip

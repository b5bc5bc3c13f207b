"""Gives a hand-written log-sum-exp the accuracy of `log_softmax`."""

from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.matching import Matcher
from topi.ops import elementwise, reductions


def keep_digits_of_logarithms(graph: Graph) -> Graph:
    """In ``log(sum(exp(x - max(x))))`` one term is 1, which would round the others away. They go to log1p instead."""
    matcher = Matcher(graph)

    def rule(node: Node) -> object:
        matcher.see(node)
        total = matcher.call(matcher.call(node.outputs[0], elementwise.log).get("x"), reductions.sum)
        shifted = matcher.call(total.get("x"), elementwise.exp).get("x")
        difference = matcher.call(shifted, elementwise.subtract)
        peak = matcher.call(difference.get("x2"), reductions.max)
        if (
            not peak
            or peak["x"] is not difference["x1"]
            or not peak["keepdims"]
            or peak["axis"] != total["axis"]
        ):
            return None
        is_peak, along = elementwise.equal(shifted, 0), {"axis": total["axis"], "keepdims": total["keepdims"]}
        dtype = node.outputs[0].dtype
        others = reductions.sum(elementwise.where(is_peak, 0, total["x"]), dtype=dtype, **along)
        return elementwise.log1p(others + (reductions.sum(is_peak, dtype=dtype, **along) - 1))

    return remove_dead_code(graph.rewritten(rule))

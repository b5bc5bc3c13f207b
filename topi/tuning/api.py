"""`tune`, for a call of an operator or of a graph."""

from __future__ import annotations

from genericfunc.target import TargetLike
from targets.backend import or_current
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.autotune import checked_seconds
from topi.graph import Graph
from topi.tuning.search import Progress, Report, tune_call


def tune(
    op: Operator | Graph,
    /,
    *args: object,
    target: TargetLike | None = None,
    seconds: float = 10.0,
    progress: Progress | None = None,
    **attributes: object,
) -> Report:
    """Finds and records the fastest right way to run this call. It never writes to the arrays.

    Each implementation of an operator is measured once, however few `seconds` there are. A graph is tuned as the
    module that `topi.compile` makes of it afterwards, on these inputs. `progress` is given each trial.
    """
    seconds = checked_seconds(seconds)
    if isinstance(op, Graph):
        # It needs the compiler of graphs, which is slow to import.
        from topi.tuning.modules import tune_graph

        return tune_graph(op, args, attributes, or_current(target), seconds, progress)
    return tune_call(op, Arguments(args, attributes), target, seconds, progress)

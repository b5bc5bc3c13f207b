"""Leaves arithmetic on scalar arguments to the launcher.

The launcher works it out as the constant folder would, so a scalar gives the same result whether it is a
constant or an argument, and a device never needs float64 just because Python's floats are that wide.
"""

import attrs

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import BY_AGE, Expr, Var, substitute, walk
from schedules.ir.loops import Kernel, expressions, free_names, replace


def hoist_scalars(kernel: Kernel) -> Kernel:
    arguments = {named for named in free_names(kernel.body) if isinstance(named, Var)}
    found: dict[Expr, Var] = {}

    def is_uniform(node: Expr) -> bool:
        if node.reads or not node.variables <= arguments:
            return False
        if node.operands and node.variables and any(part.dtype not in (INDEX, "bool") for part in walk(node)):
            found.setdefault(node, Var(min(node.variables, key=BY_AGE).name, node.dtype))
        return True

    if arguments:
        list(walk(*expressions(kernel.body), skip=is_uniform))
    derived = {**kernel.derived, **{name: substitute(value, kernel.derived) for value, name in found.items()}}
    return attrs.evolve(kernel, body=replace(kernel.body, found), derived=derived) if found else kernel

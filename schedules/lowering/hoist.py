"""Leaves arithmetic on scalar arguments to the launcher.

The launcher works it out as the constant folder would, so a scalar gives the same result whether it is a
constant or an argument, and a device never needs float64 just because Python's floats are that wide.
"""

import attrs

from schedules.ir.dtypes import INDEX
from schedules.ir.expr import Call, Expr, Var, walk
from schedules.ir.loops import Kernel, expressions, free_names, replace


def hoist_scalars(kernel: Kernel) -> Kernel:
    arguments = {named for named in free_names(kernel.body) if isinstance(named, Var)}
    found: dict[Expr, Expr] = {}

    def hoist(node: Expr) -> bool:
        if node.reads or not node.variables <= arguments:
            return False
        if (
            isinstance(node, Call)
            and node.variables
            and any(part.dtype not in (INDEX, "bool") for part in walk(node))
        ):
            name = min(node.variables, key=lambda variable: variable.serial).name
            found.setdefault(node, Var(name, node.dtype))
        return True

    for _ in walk(*expressions(kernel.body), skip=hoist) if arguments else ():
        pass
    if not found:
        return kernel
    derived = {variable: value for value, variable in found.items() if isinstance(variable, Var)}
    return attrs.evolve(kernel, body=replace(kernel.body, found), derived=derived)

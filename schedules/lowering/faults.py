"""The messages about a bad index from data, which are written before a program's sizes are known.

In one, ``{size 0}`` stands for the value of the first variable that the program's parameters name, and so on.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from schedules.ir.expr import Read, Scalar, Var, walk
from schedules.ir.loops import Buffer
from schedules.ir.program import Program
from schedules.ir.promotion import convert
from schedules.ir.text import Named, show

_BLANK = re.compile(r"\{size \d+\}")


def describe_fault(stage: str, read: Read, parameters: Sequence[Buffer | Var]) -> str:
    """What to say if `read` leaves its tensor, with a blank for each variable of `parameters`."""
    tensor, blanks = read.tensor, _blanks(parameters)
    if tensor.bounds_message is not None:
        return tensor.bounds_message

    def name_of(named: Named) -> str:
        return blanks.get(named, named.name) if isinstance(named, Var) else named.name

    sizes = [show(convert(size), name_of) for size in tensor.shape]
    shape = f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
    return (
        f"In {stage!r}, an index that comes from data is outside {tensor.name!r} of shape {shape}: "
        f"`{show(read, name_of)}`."
    )


def fault_message(program: Program, status: int, values: Mapping[Var, Scalar]) -> str:
    """What `status` reports, in a run with these sizes and scalars."""
    blanks = _blanks(program.parameters)
    filled = {blank: str(values.get(variable, variable.name)) for variable, blank in blanks.items()}
    return _BLANK.sub(lambda found: filled.get(found[0], found[0]), program.faults[status - 1])


def _blanks(parameters: Sequence[Buffer | Var]) -> dict[Var, str]:
    shapes = (parameter.shape if isinstance(parameter, Buffer) else [parameter] for parameter in parameters)
    variables = (node for node in walk(*itertools.chain(*shapes)) if isinstance(node, Var))
    return {variable: f"{{size {place}}}" for place, variable in enumerate(variables)}

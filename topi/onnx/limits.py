"""How much a model may ask for, so that a small file cannot cost minutes or gigabytes before it runs."""

import math

from schedules.ir.expr import Call, Const, Expr, walk

DEEPEST_NESTING = 32
MOST_TRIPS = 512
MOST_NODES = 1_000_000
FREE_NODES = 20_000
"""Expanding may give this many, and `MOST_TRIPS` more for each node that is written in the file."""
MOST_AXES = 32
MOST_FOLDED_BYTES = 4 << 30
MOST_FILLED_BYTES = 256 << 20
"""The limit for tensors that take more memory than their data in the file: sparse and overlapping ones."""
SPARSEST = 256
"""Beyond that, the dense bytes that sparse tensors may have for each that is stored."""
MOST_NEIGHBOURS = 64
"""The most elements that one interpolated sample is made of. Each is a term in the kernel's source."""
LONGEST_TRANSFORM = 1 << 40
MOST_NUMBERS = 1 << 16
"""The most elements of an input that decides a shape, and the most parts of a `Split`."""
_MOST_TERMS, _HIGHEST_DEGREE = 1024, 32


def is_too_long(formula: Expr) -> bool:
    """Whether a symbolic size would be vast when multiplied out, as repeated squaring makes it."""
    found: dict[Expr, tuple[int, int]] = {}
    for node in walk(formula):
        terms, degrees = zip(
            *[found[operand] for operand in node.operands] or [(1, len(node.variables))], strict=True
        )
        match node:
            case Call("multiply"):
                found[node] = math.prod(terms), sum(degrees)
            case Call("add" | "subtract"):
                found[node] = sum(terms), max(degrees)
            case Call("pow", (_, Const(int(exponent)))):
                found[node] = 1, degrees[0] * exponent
            case _:
                found[node] = terms[0] if len(terms) == 1 else 1, max(degrees)
        if found[node][0] > _MOST_TERMS or found[node][1] > _HIGHEST_DEGREE:
            return True
    return False

"""The loops that a back end's compiler is given. Nodes are immutable, and made for ``match``.

A compiler translates each of ``program.kernels``, which has a `name`, `parameters` (buffers and variables, in the
order of the launch's arguments) and a `body` of these statements:

- ``For(variable, start, stop, body, kind)``. The kind is ``serial``, or what the schedule asked for: ``unrolled``,
  ``vectorized``, ``parallel`` (its trips are independent) or a thread's tag. It may have no trips.
- ``If(condition, then, otherwise)``.
- ``Let(variable, value)`` and ``Allocate(buffer)``, which hold to the end of their block. That buffer has a
  constant shape, and if its `scope` is ``local`` each trip of the loops around has its own.
- ``Store(buffer, index, value)``.

An index counts elements from the array's first, and is negative where a stride is. Expressions have a `dtype` and
`operands`. They never trap and have no effects, so both sides of a ``select`` may be evaluated:

- ``Const(value)`` and ``Var()``. Variables and buffers are told apart by identity; a `name` is any text.
- ``Load(buffer)``, whose operands are an index and a mask. Where the mask is false it is 0, and reads nothing.
- ``Call(op, operands)``, on operands that are already of the type that it takes. These mean what NumPy's do:
  ``add subtract multiply divide floor_divide remainder fmod negative abs minimum maximum less less_equal equal
  not_equal left_shift right_shift sqrt floor ceil trunc rint copysign nextafter hypot exp exp2 expm1 log log2 log10
  log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh``. The others are ``and or xor not`` (of
  bits or of bools), ``pow`` (an integer's negative power is truncated), ``trunc_divide``, ``erf``, ``select`` (a
  condition and two values), ``fma`` (``a * b + c`` with one rounding, from ``te.fma``), and
  ``cast`` and ``reinterpret`` (to the call's dtype).

Each operation rounds by itself, so a C compiler must be told to contract nothing. Only a product that is added to
a buffer that `is_accumulator` may be fused with that sum.

Beside the dtypes of arrays there are ``index``, which is int64, and ``real``, which is float64 where a device has
that. Half types are computed in float32, and rounded by a store or a cast. Nodes with the same content are one object,
and ``==`` builds a comparison: use ``is``, sets and dictionaries.

Vectors, threads that share memory and intrinsics bring more, and so may a later version. So a compiler raises
`targets.UnsupportedError` for every statement, kind of loop, scope, operation and dtype that it does not know.

The functions here are for a compiler's own passes. `walk`, `rewrite` and `substitute` go over expressions, and
`statements`, `transform` and `descend` over loops. `call`, `cast`, `select` and `constant` build expressions and fold
them. `Polynomial` takes an index apart, and `Ranges` proves its bounds. A `Builder` writes new kernels.
"""

from schedules.ir.builder import MOST_BLOCKS, Array, Builder
from schedules.ir.cse import name_values
from schedules.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Call,
    Const,
    Expr,
    Var,
    rebuilt,
    rewrite,
    substitute,
    varies,
    walk,
)
from schedules.ir.loops import (
    BARRIER,
    Address,
    Allocate,
    Block,
    Buffer,
    Evaluate,
    For,
    If,
    Kernel,
    Let,
    Load,
    Statement,
    Store,
    descend,
    expressions,
    free_names,
    has_barrier,
    replace,
    statements,
    transform,
    written_by,
)
from schedules.ir.operations import (
    OPERATIONS,
    call,
    cast,
    conjunction,
    conjuncts,
    constant,
    select,
    truncated,
)
from schedules.ir.polynomial import Polynomial
from schedules.ir.program import Extern, Program
from schedules.ir.ranges import Ranges, slack
from schedules.ir.simplifier import Simplifier
from schedules.lowering.loop_peeling import least_over
from schedules.lowering.program import buffer_for, check_arguments
from schedules.lowering.strip_mine import is_gather, lane_bits
from schedules.lowering.written import StageBuilder

__all__ = [
    "BARRIER",
    "FALSE",
    "MOST_BLOCKS",
    "ONE",
    "OPERATIONS",
    "TRUE",
    "ZERO",
    "Address",
    "Allocate",
    "Array",
    "Block",
    "Buffer",
    "Builder",
    "Call",
    "Const",
    "Evaluate",
    "Expr",
    "Extern",
    "For",
    "If",
    "Kernel",
    "Let",
    "Load",
    "Polynomial",
    "Program",
    "Ranges",
    "Simplifier",
    "StageBuilder",
    "Statement",
    "Store",
    "Var",
    "buffer_for",
    "call",
    "cast",
    "check_arguments",
    "conjunction",
    "conjuncts",
    "constant",
    "descend",
    "expressions",
    "free_names",
    "has_barrier",
    "is_gather",
    "lane_bits",
    "least_over",
    "name_values",
    "rebuilt",
    "replace",
    "rewrite",
    "select",
    "slack",
    "statements",
    "substitute",
    "transform",
    "truncated",
    "varies",
    "walk",
    "written_by",
]  # fmt: skip

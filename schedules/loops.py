"""The loops that a back end's compiler is given, for reading. Nodes are immutable, and made for ``match``.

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
"""

from schedules.ir.expr import Call, Const, Expr, Var, walk
from schedules.lowering.loops import Allocate, Block, Buffer, For, If, Kernel, Let, Load, Program, Store

__all__ = [
    "Allocate", "Block", "Buffer", "Call", "Const", "Expr", "For", "If", "Kernel", "Let", "Load", "Program",
    "Store", "Var", "walk",
]  # fmt: skip

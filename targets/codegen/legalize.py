"""Rewrites a kernel into the types and operations that C has, so that printing it takes no decisions.

Afterwards the half types and bool exist only in memory, as uint16 and uint8, and a narrow type is uint8.
``quotient``, ``modulo``, ``shl`` and ``shr`` are C's own operators, used only where those are defined; every
other operation that is not one of C's operators is a function.
"""

import math

import attrs
import numpy as np

from schedules import loops
from schedules.ir import dtypes
from schedules.ir.dtypes import HALVES, INDEX, NARROW, REAL
from schedules.loops import Address, Buffer, Call, Const, Expr, Load, Var, call, cast, constant, select
from targets.errors import UnsupportedError

_HALF_NAMES = {"float16": "half", "bfloat16": "bfloat"}
_DIVISIONS = {"floor_divide": "quotient", "trunc_divide": "quotient", "remainder": "modulo", "fmod": "modulo"}
_SHIFTS = {"left_shift": "shl", "right_shift": "shr"}


def stored_type(dtype: str) -> str:
    """The type that stands for `dtype` in memory: an unsigned integer for a half type, a narrow one or a bool."""
    return "uint16" if dtype in HALVES else "uint8" if dtype == "bool" or dtype in NARROW else dtype


def bytes_of(buffer: Buffer) -> int:
    """The size of a buffer of constant shape, whose elements may be vectors."""
    return buffer.length * dtypes.lanes(buffer.dtype) * dtypes.bits(buffer.dtype) // 8


def bytes_in(kernel: loops.Kernel, scope: str) -> int:
    """The total size of the buffers that `kernel` declares in `scope`."""
    declared = {node.buffer for node in loops.statements(kernel.body) if isinstance(node, loops.Allocate)}
    return sum(bytes_of(buffer) for buffer in declared if buffer.scope == scope)


def argument_type(dtype: str) -> str:
    """The type in which a scalar argument reaches a kernel."""
    return dtypes.strong(dtypes.widened(dtype)) if dtypes.is_float(dtype) else "int64"


def legalize_kernel(kernel: loops.Kernel, *, has_float64: bool = True, is_x86: bool = False) -> loops.Kernel:
    """Rewrites `kernel` into the types and operations that C has, so that printing it takes no decisions.

    `is_x86` says that a C cast from a float to an integer already gives what `schedules.loops.truncated` does.
    """
    legalizer = _Legalizer(kernel, has_float64, is_x86)
    body = legalizer.block(kernel.body, kernel.known)
    parameters = tuple(
        legalizer.variable(parameter) if isinstance(parameter, Var) else parameter
        for parameter in kernel.parameters
    )
    return attrs.evolve(kernel, body=body, parameters=parameters)


class _Legalizer:
    def __init__(self, kernel: loops.Kernel, has_float64: bool, is_x86: bool) -> None:
        self._label, self._has_float64, self._is_x86 = kernel.label, has_float64, is_x86
        self._arguments = {parameter for parameter in kernel.parameters if isinstance(parameter, Var)}
        self._variables: dict[Var, Var] = {}

    def block(self, block: loops.Block, ranges: loops.Ranges) -> loops.Block:
        done: dict[Expr, Expr] = {}

        def legal(root: Expr) -> Expr:
            for node in loops.walk(root, skip=done.__contains__):
                done[node] = self._node(node, [done[operand] for operand in node.operands], ranges)
            return done[root]

        def changed(statement: loops.Statement) -> loops.Statement:
            match statement := loops.descend(statement, ranges, self.block).with_expressions(legal):
                case loops.Store(buffer, index, value, mask):
                    self._type(buffer.dtype)
                    value = _contracted(value, buffer) if buffer.is_accumulator else value
                    return loops.Store(buffer, index, _stored(value, buffer.dtype), mask)
                case loops.Let(variable, value):
                    return loops.Let(self.variable(variable), value)
            return statement

        return tuple(map(changed, block))

    def variable(self, variable: Var) -> Var:
        dtype = self._type(variable.dtype)
        if dtype == variable.dtype:
            return variable
        return self._variables.setdefault(variable, Var(variable.name, dtype))

    def _type(self, dtype: str) -> str:
        if dtype == REAL:
            return "float64" if self._has_float64 else "float32"
        if dtype == "float64" and not self._has_float64:
            raise UnsupportedError(f"{self._label!r} needs float64, which this device lacks.")
        return "uint8" if dtype in NARROW else dtypes.widened(dtype)

    def _node(self, node: Expr, operands: list[Expr], ranges: loops.Ranges) -> Expr:
        dtype = self._type(node.dtype)
        match node:
            case Const(value) if node.dtype in NARROW:
                return constant(np.asarray(value, dtypes.to_numpy(node.dtype)).view(np.uint8), dtype)
            case Const(value):
                return constant(value, dtype)
            case Var():
                return self.variable(node)
            case Address(buffer):
                return Address(buffer, operands[0])
            case Load(buffer):
                return _loaded(Load(buffer, operands[0], operands[1], stored_type(node.dtype)), node.dtype)
            case Call("cast") if node.dtype in HALVES:
                value = operands[0]
                if value.dtype == "float64" and node.dtype == "float16":
                    value = Call("round_to_odd", "float32", (value,))  # Rounding twice to nearest could err.
                return _loaded(_stored(_cast(value, dtype), node.dtype), node.dtype)
            case Call("cast", (source,)) if dtypes.is_float(source.dtype) and dtypes.is_integer(dtype):
                return _truncated(operands[0], dtype, self._is_x86)
            case Call("cast" | "unrounded"):
                return _cast(operands[0], dtype)
            case Call("reinterpret", (source,)) if node.dtype in NARROW or source.dtype in NARROW:
                return cast(operands[0], dtype)
            case Call("reinterpret", (source,)):
                return _from_bits(_bits(operands[0], source.dtype), node.dtype)
            case Call("add", (Const(0), Call("multiply", (a, b)))) if a is b:
                return operands[1]  # As Python's sum begins. No square is -0.
            case Call("pow", (_, Const(-1.5 | -0.5 | 1.5 as power))):
                return _half_power(operands[0], power)
            case Call("nextafter"):
                return _next_after(operands[0], operands[1], node.dtype if node.dtype in HALVES else dtype)
            case Call(op, (a, b)) if op in _DIVISIONS and dtypes.is_integer(dtype):
                # A divisor that differs between lanes is positive only in the active ones.
                is_plain = dtype == INDEX and b.variables <= self._arguments and not b.reads
                is_plain = is_plain and ranges.is_nonnegative(a)
                if is_plain and ranges.is_nonnegative(loops.Polynomial.of(b) - 1):
                    return call(_DIVISIONS[op], dtype, *operands)
                return _divide(op, *operands)
            case Call("trunc_divide"):
                return call("trunc", dtype, call("divide", dtype, *operands))
            case Call(op, (_, Const(count))) if op in _SHIFTS and 0 <= count < dtypes.bits(dtype):
                return call(_SHIFTS[op], dtype, *operands)
            case Call("abs") if dtypes.is_unsigned(dtype):
                return operands[0]
            case Call("less" | "less_equal" | "equal" | "not_equal" as op, (a, _)) if a.dtype == "bool":
                return call(op, dtype, *(cast(operand, "uint8") for operand in operands))
            case Call("minimum" | "maximum" as op, (Const(), _)):
                return call(op, dtype, *reversed(operands))  # The test for NaN in the second then folds.
        assert isinstance(node, Call)
        return call(node.op, dtype, *operands)


def _contracted(total: Expr, accumulator: Buffer) -> Expr:
    """The one place where a product and a sum that were written apart may share a rounding."""
    match total:
        case Call("add", (Load(buffer) as old, Call("multiply", factors))) if buffer is accumulator:
            if dtypes.is_float(total.dtype):
                return Call("multiply_add", total.dtype, (*factors, old))
    return total


def _loaded(value: Expr, dtype: str) -> Expr:
    if dtype in HALVES:
        return Call(f"widen_{_HALF_NAMES[dtype]}", "float32", (value,))
    return _cast(value, dtype) if dtype == "bool" else value


def _stored(value: Expr, dtype: str) -> Expr:
    if dtype not in HALVES:
        return cast(value, stored_type(dtype))
    if isinstance(value, Call) and value.op == f"widen_{_HALF_NAMES[dtype]}":
        return value.operands[0]
    return Call(f"narrow_{_HALF_NAMES[dtype]}", "uint16", (value,))


def _cast(value: Expr, dtype: str) -> Expr:
    if dtype == "bool" and value.dtype != "bool":
        return call("not_equal", "bool", value, constant(0, value.dtype))
    return cast(value, dtype)


def _truncated(value: Expr, dtype: str, is_x86: bool) -> Expr:
    signed = dtypes.truncating_type(dtype)
    if dtype == "uint64":
        is_high = value >= 2.0**63
        low = cast(_truncated(select(is_high, value - 2.0**63, value), signed, is_x86), dtype)
        return select(is_high, low ^ 2**63, low)
    least = dtypes.limits(signed)[0]
    if not is_x86:
        value = select(abs(value) < -least, value, constant(least, value.dtype))
    return cast(cast(value, signed), dtype)


def _bits(value: Expr, dtype: str) -> Expr:
    if dtype in HALVES:
        return _stored(value, dtype)
    unsigned = f"uint{dtypes.bits(dtype)}"
    return Call("bits", unsigned, (value,)) if dtypes.is_float(dtype) else cast(value, unsigned)


def _from_bits(value: Expr, dtype: str) -> Expr:
    if dtype in HALVES:
        return _loaded(value, dtype)
    return Call("from_bits", dtype, (value,)) if dtypes.is_float(dtype) else cast(value, dtype)


def _half_power(base: Expr, power: float) -> Expr:
    """By a root, as for a force between points. To C's function, -0 and -inf are as 0 and inf."""
    size = select(base == -math.inf, constant(math.inf, base.dtype), base + 0)
    root = call("sqrt", base.dtype, size)
    return size * root if power > 0 else 1 / root if power == -0.5 else 1 / root / size


def _next_after(start: Expr, toward: Expr, dtype: str) -> Expr:
    bits = _bits(start, dtype)
    sign = _bits(toward, dtype) & (1 << dtypes.bits(dtype) - 1)
    step = select(start == 0, sign | 1, select((start < toward) ^ (start < 0), bits + 1, bits - 1))
    moved = select(start == toward, toward, _from_bits(step, dtype))
    return select((start != start) | (toward != toward), start + toward, moved)


def _divide(op: str, dividend: Expr, divisor: Expr) -> Expr:
    """An integer division: in C's own operators if the divisor is a positive constant, else a function."""
    dtype = dividend.dtype
    if not isinstance(divisor, Const) or divisor.value <= 0:
        return call(op, dtype, dividend, divisor)
    if op in ("trunc_divide", "fmod") or dtypes.is_unsigned(dtype):
        return call(_DIVISIONS[op], dtype, dividend, divisor)
    if divisor.value.bit_count() == 1:
        if op == "remainder":
            return call("and", dtype, dividend, constant(divisor.value - 1, dtype))
        return call("shr", dtype, dividend, constant(divisor.value.bit_length() - 1, dtype))
    rest = call("modulo", dtype, dividend, divisor)
    if op == "remainder":
        return select(rest < 0, rest + divisor, rest)
    return call("quotient", dtype, dividend, divisor) - cast(rest < 0, dtype)

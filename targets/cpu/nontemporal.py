"""Writes an output that is too large for the caches straight to memory, which saves reading it first."""

import math

import attrs

from schedules import dtypes, loops
from schedules.loops import FALSE, ONE, TRUE, Address, Buffer, Call, Expr, Load, Var
from targets import Facts
from targets.codegen import Snippets, suffix
from targets.cpu.hardware import USUAL_CACHES


def stream_large_outputs(kernel: loops.Kernel, facts: Facts, snippets: Snippets) -> loops.Kernel:
    read = {node.buffer for node in loops.walk(*loops.expressions(kernel.body)) if isinstance(node, Load)}
    sizes = {parameter for parameter in kernel.parameters if isinstance(parameter, Var)}

    def is_large(buffer: Buffer) -> Expr:
        count = math.prod(buffer.shape, start=ONE)
        if buffer.scope != "global" or buffer in read or not count.variables <= sizes:
            return FALSE
        # Shapes are not legalised, so one that is worked out in floats cannot be printed.
        if any(dtypes.is_float(node.dtype) for node in loops.walk(count)):
            return FALSE
        # The inputs want the cache too, and so do other programs.
        return count >= (facts.cache_bytes or USUAL_CACHES)[-1] // 4 * 8 // dtypes.bits(buffer.dtype)

    def changed(statement: loops.Statement) -> loops.Statement:
        match statement:
            case loops.Store(buffer, index, value, mask) if mask is TRUE and dtypes.lanes(value.dtype) > 1:
                is_whole = dtypes.lanes(value.dtype) * dtypes.bits(value.dtype) == 8 * facts.vector_bytes
                if is_whole and snippets.has("stream", suffix(value.dtype)) and is_large(buffer) is not FALSE:
                    operands = Address(buffer, index), value, is_large(buffer)
                    return loops.Evaluate(Call("stream", value.dtype, operands), buffer)
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body)))

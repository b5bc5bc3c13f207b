"""Writes an output that is too large for the caches straight to memory, which saves reading it first."""

import math

import attrs

from schedules import dtypes, loops
from schedules.loops import FALSE, ONE, TRUE, Address, Buffer, Call, Const, Expr, Load, Polynomial
from targets import Facts
from targets.codegen import Snippets, suffix
from targets.cpu.gathers import is_computable
from targets.cpu.hardware import USUAL_CACHES


def stream_large_outputs(kernel: loops.Kernel, facts: Facts, snippets: Snippets) -> loops.Kernel:
    read = {node.buffer for node in loops.walk(*loops.expressions(kernel.body)) if isinstance(node, Load)}
    arrays = _bytes_of_arrays(kernel)
    cache = (facts.cache_bytes or USUAL_CACHES)[-1]
    overflows = sum(arrays.values(), start=loops.ZERO) >= cache * 3 // 2

    def pays(store: loops.Store) -> Expr:
        buffer, lanes = store.buffer, dtypes.lanes(store.value.dtype)
        if buffer in read or (size := arrays.get(buffer)) is None:
            return FALSE
        # A line that takes ordinary stores too, as rows that start anywhere do, is slower than with those alone.
        is_aligned = not any(step % lanes for _, step in Polynomial.of(store.index))
        has_whole_rows: Expr = TRUE if is_aligned else FALSE
        if not is_aligned and buffer.strides is None and not isinstance(buffer.shape[-1], Const):
            has_whole_rows = buffer.shape[-1] % lanes == 0
        return overflows & (size >= cache // 4) & has_whole_rows

    def changed(statement: loops.Statement) -> loops.Statement:
        match statement:
            case loops.Store(buffer, index, value, mask) if dtypes.lanes(value.dtype) > 1:
                is_whole = dtypes.lanes(value.dtype) * dtypes.bits(value.dtype) == 8 * facts.vector_bytes
                if is_whole and snippets.has("stream", suffix(value.dtype)) and pays(statement) is not FALSE:
                    name, masks = ("stream", ()) if mask is TRUE else ("stream_masked", (mask,))
                    operands = Address(buffer, index), value, *masks, pays(statement)
                    return loops.Evaluate(Call(name, value.dtype, operands), buffer)
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body)))


def _bytes_of_arrays(kernel: loops.Kernel) -> dict[Buffer, Expr]:
    buffers = (named for named in kernel.parameters if isinstance(named, Buffer))
    sizes = {
        buffer: math.prod(buffer.shape, start=ONE) * (dtypes.bits(buffer.dtype) // 8) for buffer in buffers
    }
    return {buffer: size for buffer, size in sizes.items() if is_computable(size, kernel)}

"""Helps large arrays through the caches: they are fetched ahead of the loops, and the largest are written past them."""

import math

import attrs

from schedules import dtypes, loops
from schedules.loops import FALSE, ONE, TRUE, Address, Buffer, Call, Const, Expr, Load, Polynomial, Var
from schedules.te import const
from targets import Facts
from targets.codegen import Snippets, stored_type, suffix
from targets.cpu.gathers import is_computable
from targets.cpu.hardware import USUAL_CACHES
from targets.cpu.widths import second_cache

_BYTES_AHEAD = 4096
_FEWEST_TRIPS = 12  # A shorter loop is likely a tile's, and what lies after it is not wanted next.


def stream_large_outputs(kernel: loops.Kernel, facts: Facts, snippets: Snippets) -> loops.Kernel:
    """A non-temporal store saves reading the line first. It pays if the kernel's arrays overflow the last cache."""
    read = {node.buffer for node in loops.walk(*loops.expressions(kernel.body)) if isinstance(node, Load)}
    arrays = _bytes_of_arrays(kernel)
    cache = (facts.cache_bytes or USUAL_CACHES)[-1]
    overflows = sum(arrays.values(), start=loops.ZERO) >= cache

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
            case loops.Store(buffer, index, value, mask) if mask is TRUE and dtypes.lanes(value.dtype) > 1:
                is_whole = dtypes.lanes(value.dtype) * dtypes.bits(value.dtype) == 8 * facts.vector_bytes
                if is_whole and snippets.has("stream", suffix(value.dtype)) and pays(statement) is not FALSE:
                    operands = Address(buffer, index), value, pays(statement)
                    return loops.Evaluate(Call("stream", value.dtype, operands), buffer)
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body)))


def prefetch_large_arrays(kernel: loops.Kernel, facts: Facts) -> loops.Kernel:
    """In each elementwise loop along an array. The CPU's own prefetcher does not run far enough ahead."""
    arrays = _bytes_of_arrays(kernel)
    large = {buffer for buffer, size in arrays.items() if (size >= 4 * second_cache(facts)) is not FALSE}

    def changed(statement: loops.Statement) -> loops.Statement:
        match statement:
            case loops.For(variable, start, stop, body, "serial") if _is_elementwise(body):
                trips = (Polynomial.of(stop) - start).constant
                if trips is None or trips >= _FEWEST_TRIPS:
                    return attrs.evolve(statement, body=(*_prefetches(body, variable, large), *body))
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body))) if large else kernel


def _is_elementwise(body: loops.Block) -> bool:
    is_straight = not any(statement.blocks for statement in body)
    return is_straight and not any(buffer.is_accumulator for buffer in loops.written_by(body))


def _prefetches(body: loops.Block, trip: Var, large: set[Buffer]) -> list[loops.Statement]:
    """One for each array that the loop runs along. Of a stencil's rows only the farthest is new."""
    named = {statement.variable for statement in body if isinstance(statement, loops.Let)}
    accesses = (*loops.walk(*loops.expressions(body)), *body)
    farthest: dict[Buffer, Expr] = {}
    for access in (
        each for each in accesses if isinstance(each, Load | loops.Store) and each.buffer in large
    ):
        lanes = dtypes.lanes(access.dtype if isinstance(access, Load) else access.value.dtype)
        line = Polynomial.of(access.index).linear_in(trip)
        is_plain = not access.index.reads and named.isdisjoint(access.index.variables)
        if (
            is_plain
            and line
            and line[0].constant == lanes
            and lanes * dtypes.bits(access.buffer.dtype) >= 128
        ):
            farthest[access.buffer] = max(
                farthest.get(access.buffer, access.index), access.index, key=_typical
            )
    ahead = (
        Address(buffer, at + _BYTES_AHEAD * 8 // dtypes.bits(buffer.dtype)) for buffer, at in farthest.items()
    )
    return [
        loops.Evaluate(Call("prefetch", stored_type(address.buffer.dtype), (address,))) for address in ahead
    ]


def _typical(index: Expr) -> int:
    """Its value early in the loops of a large array, where no clamp acts."""
    value = loops.substitute(
        index, {variable: const(8 if variable.value is None else 1024) for variable in index.variables}
    )
    return int(value) if isinstance(value, Const) else 0


def _bytes_of_arrays(kernel: loops.Kernel) -> dict[Buffer, Expr]:
    buffers = (named for named in kernel.parameters if isinstance(named, Buffer))
    sizes = {
        buffer: math.prod(buffer.shape, start=ONE) * (dtypes.bits(buffer.dtype) // 8) for buffer in buffers
    }
    return {buffer: size for buffer, size in sizes.items() if is_computable(size, kernel)}

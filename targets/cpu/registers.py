"""Shapes local arrays so that registers can hold them: padded to whole vectors, and declared as vectors."""

import attrs

from schedules import dtypes, loops
from schedules.loops import TRUE, Buffer, Call, Expr, Load
from schedules.te import const
from targets.codegen import bytes_of

_MOST_REGISTER_BYTES = 4096  # Twice what any CPU has. Longer arrays are filled by loops, and stay in memory.
_FEW_VECTORS = 4


def pad_short_arrays(kernel: loops.Kernel) -> loops.Kernel:
    """Rounds them up to whole vectors, which need no masks. A load waits long for a masked store before it."""
    nodes = loops.walk(*loops.expressions(kernel.body))
    kept = {node.buffer for node in nodes if isinstance(node, loops.Address)}
    widths: dict[Buffer, int] = {}
    for loop in loops.statements(kernel.body):
        if isinstance(loop, loops.For) and loop.kind == "lanes":
            inside = list(loops.statements(loop.body))
            kept.update(each.buffer for each in inside if isinstance(each, loops.Allocate))
            for access in (*loops.walk(*loops.expressions(loop.body)), *inside):
                if isinstance(access, Load | loops.Store) and loop.variable in access.index.variables:
                    widths[access.buffer] = max(widths.get(access.buffer, 1), int(loop.stop))
    padded = {
        buffer: attrs.evolve(buffer, shape=(const(buffer.length + -buffer.length % lanes),), strides=None)
        for buffer, lanes in widths.items()
        if buffer.scope == "local"
        and buffer not in kept
        and buffer.length % lanes
        and buffer.length < _FEW_VECTORS * lanes
    }
    return _redeclared(kernel, padded)


def declare_vectors(kernel: loops.Kernel) -> loops.Kernel:
    accesses = (*loops.walk(*loops.expressions(kernel.body)), *loops.statements(kernel.body))
    types: dict[Buffer, set[str]] = {}
    for access in accesses:
        if isinstance(access, Load | loops.Store) and access.buffer.scope == "local":
            dtype = access.dtype if isinstance(access, Load) else access.value.dtype
            lanes = dtypes.lanes(dtype)
            is_whole = lanes > 1 and access.mask is TRUE
            is_whole = is_whole and not any(step % lanes for _, step in loops.Polynomial.of(access.index))
            types.setdefault(access.buffer, set()).add(dtype if is_whole else "")
    wide = {}
    for buffer, (dtype, *others) in types.items():
        if dtype and not others:
            length = -(-buffer.length // dtypes.lanes(dtype))
            wide[buffer] = attrs.evolve(buffer, dtype=dtype, shape=(const(length),), strides=None)
    return _redeclared(kernel, wide)


def _redeclared(kernel: loops.Kernel, wide: dict[Buffer, Buffer]) -> loops.Kernel:
    """With other buffers in the place of these, whose elements may be vectors."""
    done: dict[Expr, Expr] = {}

    def place(buffer: Buffer, index: Expr) -> tuple[Buffer, Expr]:
        lanes = loops.Polynomial.of(dtypes.lanes(wide[buffer].dtype))
        return wide[buffer], loops.Polynomial.of(index).divided(lanes)[0].expr()

    def moved(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in wide:
            return node
        return Load(*place(node.buffer, node.index), node.mask, node.dtype)

    def changed(statement: loops.Statement) -> loops.Statement:
        match statement := statement.with_expressions(lambda root: loops.rewrite(root, moved, done)):
            case loops.Allocate(buffer) if buffer in wide:
                return loops.Allocate(wide[buffer])
            case loops.Store(buffer, index, value, mask) if buffer in wide:
                return loops.Store(*place(buffer, index), value, mask)
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body))) if wide else kernel


def blended_registers(kernel: loops.Kernel) -> set[Buffer]:
    """The small local buffers that keep some old lanes at a store, and so must start out defined.

    A blend reads the old vector twice. gcc may give an undefined register two values, which spoils the new lanes too.
    """
    blended = set()
    for statement in loops.statements(kernel.body):
        match statement:
            case loops.Store(buffer, _, Call("select", (_, _, Load() as old))) if old.buffer is buffer:
                if buffer.scope == "local" and bytes_of(buffer) <= _MOST_REGISTER_BYTES:
                    blended.add(buffer)
    return blended

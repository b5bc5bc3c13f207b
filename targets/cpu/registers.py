"""Declares a local array as one of vectors where it is only used so, which lets registers hold it."""

import attrs

from schedules import dtypes, loops
from schedules.loops import TRUE, Buffer, Call, Expr, Load
from schedules.te import const
from targets.codegen import bytes_of

_MOST_REGISTER_BYTES = 4096  # Twice what any CPU has. Longer arrays are filled by loops, and stay in memory.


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
    done: dict[Expr, Expr] = {}

    def place(buffer: Buffer, index: Expr) -> tuple[Buffer, Expr]:
        lanes = loops.Polynomial.of(dtypes.lanes(wide[buffer].dtype))
        return wide[buffer], loops.Polynomial.of(index).divided(lanes)[0].expr()

    def moved(node: Expr) -> Expr:
        return (
            Load(*place(node.buffer, node.index)) if isinstance(node, Load) and node.buffer in wide else node
        )

    def changed(statement: loops.Statement) -> loops.Statement:
        match statement := statement.with_expressions(lambda root: loops.rewrite(root, moved, done)):
            case loops.Allocate(buffer) if buffer in wide:
                return loops.Allocate(wide[buffer])
            case loops.Store(buffer, index, value) if buffer in wide:
                return loops.Store(*place(buffer, index), value)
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

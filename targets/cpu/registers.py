"""Declares a local array as one of vectors where it is only used so, which lets registers hold it."""

import attrs

from schedules import dtypes
from schedules.loops import (
    TRUE,
    Allocate,
    Block,
    Buffer,
    Call,
    Expr,
    Kernel,
    Load,
    Polynomial,
    Statement,
    Store,
    expressions,
    rewrite,
    statements,
    walk,
)
from schedules.te import const
from targets.codegen import bytes_of

_MOST_REGISTER_BYTES = 4096  # Twice what any CPU has. Longer arrays are filled by loops, and stay in memory.


def declare_vectors(kernel: Kernel) -> Kernel:
    uses = [(load.buffer, load.index, load.mask, load.dtype) for load in _loads(kernel.body)]
    uses += [
        (s.buffer, s.index, s.mask, s.value.dtype) for s in statements(kernel.body) if isinstance(s, Store)
    ]
    types: dict[Buffer, set[str]] = {}
    for buffer, index, mask, dtype in uses:
        if buffer.scope == "local":
            lanes = dtypes.lanes(dtype)
            is_whole = (
                lanes > 1 and mask is TRUE and not any(step % lanes for _, step in Polynomial.of(index))
            )
            types.setdefault(buffer, set()).add(dtype if is_whole else "")
    wide = {}
    for buffer, (dtype, *others) in types.items():
        if dtype and not others:
            length = -(-buffer.length // dtypes.lanes(dtype))
            wide[buffer] = attrs.evolve(buffer, dtype=dtype, shape=(const(length),), strides=None)
    done: dict[Expr, Expr] = {}

    def place(buffer: Buffer, index: Expr) -> tuple[Buffer, Expr]:
        lanes = Polynomial.of(dtypes.lanes(wide[buffer].dtype))
        return wide[buffer], Polynomial.of(index).divided(lanes)[0].expr()

    def moved(node: Expr) -> Expr:
        return (
            Load(*place(node.buffer, node.index)) if isinstance(node, Load) and node.buffer in wide else node
        )

    def changed(statement: Statement) -> Statement:
        match statement := statement.with_expressions(lambda root: rewrite(root, moved, done)):
            case Allocate(buffer) if buffer in wide:
                return Allocate(wide[buffer])
            case Store(buffer, index, value) if buffer in wide:
                return Store(*place(buffer, index), value)
        return statement.with_blocks(lambda block: tuple(map(changed, block)))

    return attrs.evolve(kernel, body=tuple(map(changed, kernel.body))) if wide else kernel


def blended_registers(kernel: Kernel) -> set[Buffer]:
    """The small local buffers that keep some old lanes at a store, and so must start out defined.

    A blend reads the old vector twice. gcc may give an undefined register two values, which spoils the new lanes too.
    """
    blended = set()
    for statement in statements(kernel.body):
        match statement:
            case Store(buffer, _, Call(op="select", operands=(_, _, Load() as old))) if old.buffer is buffer:
                blended.add(buffer)
    return {
        buffer for buffer in blended if buffer.scope == "local" and bytes_of(buffer) <= _MOST_REGISTER_BYTES
    }


def _loads(block: Block) -> list[Load]:
    return [node for node in walk(*expressions(block)) if isinstance(node, Load)]

"""Prints kernels that have barriers in the one form that PoCL's compiler for CPUs gets right.

PoCL runs a block by putting a loop over its threads around each region between barriers. It finds the regions from
the kernel's branches, and errs where those are mixed with barriers: it gives all threads the branch of the first,
adds barriers to loops that only some threads run, or aborts. So here it sees no branch but the end of a loop. Each
region is a function that is not inlined, each condition moves into the regions under it, and each loop with a barrier
makes at least one trip and ends with a barrier.
"""

import itertools

import attrs

from schedules.dtypes import INDEX
from schedules.loops import (
    BARRIER,
    ONE,
    TRUE,
    ZERO,
    Address,
    Allocate,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Statement,
    Store,
    Var,
    call,
    conjunction,
    expressions,
    has_barrier,
    name_values,
    replace,
    select,
    statements,
    walk,
    written_by,
)
from targets.codegen import Printer, braced, indented, signature
from targets.gpu import GpuDialect, KernelPrinter


def printer_for(dialect: GpuDialect, kernel: Kernel, index_type: str) -> KernelPrinter:
    return (_SkeletonPrinter if has_barrier(kernel.body) else KernelPrinter)(dialect, kernel, index_type)


def printer_for_intel(dialect: GpuDialect, kernel: Kernel, index_type: str) -> KernelPrinter:
    """Intel's compiler for CPUs errs less often: only a barrier under a condition has been seen to mislead it."""
    branches = (statement for statement in statements(kernel.body) if isinstance(statement, If))
    is_risky = any(has_barrier((branch,)) for branch in branches)
    return (_SkeletonPrinter if is_risky else KernelPrinter)(dialect, kernel, index_type)


class _SkeletonPrinter(KernelPrinter):
    def __init__(self, dialect: GpuDialect, kernel: Kernel, index_type: str) -> None:
        super().__init__(dialect, kernel, index_type)
        self._numbers = itertools.count(1)
        self._declared: set[Buffer | Var] = set(kernel.parameters)

    def body(self) -> list[str]:
        return self.block(_skeleton(_spilled(self.kernel.body), TRUE))

    def block(self, block: Block) -> list[str]:
        outside = set(self._declared)
        lines = super().block(block)
        self._declared = outside
        return lines

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case If():
                return [self._outlined(statement)]
            case Allocate(buffer):
                self._declared.add(buffer)
        return super().statement(statement)

    def loop(self, loop: For) -> list[str]:
        self._declared.add(loop.variable)
        lines = super().loop(loop)
        self._declared.remove(loop.variable)  # A copy of the loop that has no barrier declares it again.
        return lines

    def counted(self, loop: For, start: str, stop: str, step: str = "++") -> list[str]:
        name = self.names.declare(loop.variable)
        trip = [
            *self.block(loop.body if loop.body[-1] is BARRIER else (*loop.body, BARRIER)),
            f"{name}{step};",
        ]
        return [
            f"{self.type(INDEX)} {name} = {start};",
            "do {",
            *indented(trip),
            f"}} while ({name} < {stop});",
        ]

    def _outlined(self, region: If) -> str:
        """Adds its function to `routines`, and gives the call."""
        body = region.then if region.condition is TRUE else (region,)
        inner, written = Printer(self.dialect, index_type=self.index_type), written_by(body)
        parameters, arguments = [], []
        for used in (used for used in _mentioned(body) if used in self._declared):
            if isinstance(used, Buffer):
                pointer = self.pointer(used, is_written=used in written)
                parameters.append(f"{pointer}{self.dialect.restrict} {inner.names(used)}")
                arguments.append(self.text(Address(used, ZERO)))
            else:
                parameters.append(f"{self.type(used.dtype)} {inner.names(used)}")
                arguments.append(self.names(used))
        name = f"{self.kernel.name}_region{next(self._numbers)}"
        # Were it static, the addresses of shared arrays would be folded into it, and PoCL would then inline it.
        head = signature(f"__attribute__((noinline)) void {name}", parameters)
        lines = inner.block(name_values(attrs.evolve(self.kernel, body=body)).body)
        self.routines |= {**inner.routines, "\n".join(braced(head, lines)): None}
        return f"{name}({', '.join(arguments)});"


def _skeleton(block: Block, guard: Expr) -> Block:
    """Only declarations, barriers, the loops around them, and an `If` for each region. All threads agree on `guard`."""
    result: list[Statement] = []
    end = 0
    for waits, group in itertools.groupby(block, key=lambda statement: has_barrier((statement,))):
        run = tuple(group)
        end += len(run)
        if waits:
            result += [part for statement in run for part in _unconditional(statement, guard)]
            continue
        later = set(_mentioned(block[end:]))
        lasting = [
            statement for statement in run if isinstance(statement, Allocate) and statement.buffer in later
        ]
        result += lasting
        if not all(isinstance(statement, Allocate) for statement in run):
            result.append(If(guard, tuple(statement for statement in run if statement not in lasting)))
    return tuple(result)


def _unconditional(statement: Statement, guard: Expr) -> Block:
    """A statement that has a barrier, in a form that reaches the barrier whether or not `guard` holds."""
    match statement:
        case If(condition, then, otherwise):
            return (
                *_skeleton(then, conjunction([guard, condition])),
                *_skeleton(otherwise, conjunction([guard, call("not", "bool", condition)])),
            )
        case For(body=body) if statement.is_bound:
            return (attrs.evolve(statement, body=_skeleton(body, guard)),)
        case For(variable, start, stop, body):
            is_entered = conjunction([guard, call("less", "bool", start, stop)])
            return (For(variable, start, select(guard, stop, start), _skeleton(body, is_entered)),)
    return (statement,)


def _spilled(block: Block) -> Block:
    """With a local buffer for each value that may have to outlast a region."""
    cells: dict[Var, Buffer] = {}

    def store(cell: Buffer, value: Expr) -> Block:
        return Allocate(cell), Store(cell, ZERO, value)

    def change(inner: Block) -> Block:
        result: list[Statement] = []
        for statement in (nested.with_blocks(change) for nested in inner):
            match statement:
                case Let(variable, value):
                    result += store(cells.setdefault(variable, _cell(variable.name, variable.dtype)), value)
                case If(condition) if condition.reads and has_barrier((statement,)):
                    # It is tested again in each region, by when what it reads may have changed.
                    result += store(cell := _cell("holds", "bool"), condition)
                    result.append(attrs.evolve(statement, condition=Load(cell, ZERO)))
                case _:
                    result.append(statement)
        return tuple(result)

    changed = change(block)
    return replace(changed, {variable: Load(cell, ZERO) for variable, cell in cells.items()})


def _cell(name: str, dtype: str) -> Buffer:
    return Buffer(name, dtype, (ONE,), scope="local")


def _mentioned(block: Block) -> list[Buffer | Var]:
    stored = [store.buffer for store in statements(block) if isinstance(store, Store)]
    nodes = (node for node in walk(*expressions(block)) if isinstance(node, Load | Var))
    return list(
        dict.fromkeys([*stored, *(node.buffer if isinstance(node, Load) else node for node in nodes)])
    )

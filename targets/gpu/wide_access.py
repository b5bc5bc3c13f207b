"""Joins the loads and stores of a short unrolled loop into ones of up to 16 bytes.

An array may start anywhere and have rows of any length. So a test of its address and its sizes chooses between the
wide loops and the ones that were written::

    for i in unrolled(4):            if aligned(x) and aligned(y):
        y[4 * t + i] = -x[4 * t + i]     copy(xs, &x[4 * t], 16); ys[i] = -xs[i] ...; copy(&y[4 * t], ys, 16)
                                     else: ...
"""

import math
from collections.abc import Iterable, Sequence, Set

import attrs

from schedules import dtypes, te
from schedules.analysis import new_axis, point_at, stored_reads, total_extent
from schedules.loops import (
    ONE,
    TRUE,
    ZERO,
    Address,
    Allocate,
    Block,
    Buffer,
    Call,
    Const,
    Evaluate,
    Expr,
    For,
    If,
    Kernel,
    Let,
    Load,
    Polynomial,
    Ranges,
    Simplifier,
    Statement,
    Store,
    Var,
    buffer_for,
    conjunction,
    conjuncts,
    constant,
    expressions,
    has_barrier,
    least_over,
    replace,
    slack,
    statements,
    substitute,
    transform,
    walk,
    written_by,
)

WIDEST = 16
"""The bytes of the widest access."""
ASYNC = "async"
"""The kind of an unrolled loop whose copies to shared memory need not land before ``await_copies``."""
ROLLED = "rolled"
"""The kind of a loop that the compiler must not unroll: its addresses would take registers from the others."""
_UNROLLED = ("unrolled", ASYNC)


def itemsize(dtype: str) -> int:
    return dtypes.bits(dtype) // 8


def reads_of(*values: Expr) -> list[te.Read]:
    return [node for node in walk(*values) if isinstance(node, te.Read)]


def position_of(read: te.Read) -> Expr:
    return buffer_for(read.tensor).flat_index(read.operands)


def runs_along(positions: Iterable[Expr], axis: te.Axis, run: int, axes: Sequence[te.Axis]) -> bool:
    """Whether each `run` points of `axis` may be one aligned access, at all the positions that move with it."""
    start, lane, ranges = Var("run"), Var("lane"), Ranges()
    for each in axes:
        ranges = ranges.within(each, each.start, each.start + each.extent)
    ranges = ranges.within(start, 0, (axis.extent + run - 1) // run).within(lane, 0, run)
    simplify = Simplifier(ranges)
    moving = [simplify(position) for position in positions if axis in position.variables]
    sizes = {size for position in moving for size in position.variables if not isinstance(size, te.Axis)}
    firsts = (_first(simplify(substitute(x, {axis: start * run + lane})), lane) for x in moving)
    return bool(moving) and all(x is not None and _multiple(x, run, sizes) is not None for x in firsts)


def widest_run(s: te.Schedule, stage: te.Stage, axes: Sequence[te.Axis]) -> int:
    """How many neighbours along `axes`, fused, a thread should take for all its accesses to be wide; or else 1."""
    op, fused = stage.op, new_axis("fused", total_extent(axes))
    accesses = [*stored_reads(s, stage), stage.destinations[0][op.indices]]
    moving = [read for read in accesses if not read.variables.isdisjoint(axes)]
    run = WIDEST // max((itemsize(read.dtype) for read in moving), default=WIDEST)
    positions = (substitute(position_of(read), point_at(axes, fused)) for read in moving)
    return run if runs_along(positions, fused, run, (*op.axis, *op.reduce_axis, fused)) else 1


def widen_accesses(kernel: Kernel) -> Kernel:
    sizes = {parameter for parameter in kernel.parameters if isinstance(parameter, Var)}

    def rule(statement: Statement, ranges: Ranges) -> Block | None:
        if not isinstance(statement, For) or not _is_plain_nest(statement):
            return None
        nest = _Nest(sizes, {let.variable for let in statements((statement,)) if isinstance(let, Let)})
        wide = nest.widened((statement,), ())
        holds = Simplifier(ranges)(conjunction(nest.conditions))
        if isinstance(holds, Const):
            return wide if holds.value else (_narrow(statement),)
        return (If(holds, wide, (_narrow(statement),)),)

    return transform(kernel, rule)


def _is_plain_nest(loop: For) -> bool:
    """Whether it is all unrolled, and threads are free to take different versions of it."""
    inner = list(statements((loop,)))
    is_unrolled = all(each.kind in _UNROLLED for each in inner if isinstance(each, For))
    return is_unrolled and not any(isinstance(each, Evaluate) for each in inner) and not has_barrier((loop,))


def _narrow(statement: Statement) -> Statement:
    """The loops as they were written. Only those that index registers are worth unrolling."""
    statement = statement.with_blocks(lambda block: tuple(map(_narrow, block)))
    if not isinstance(statement, For):
        return statement
    if statement.kind == ASYNC:
        return attrs.evolve(statement, body=tuple(map(_unawaited, statement.body)), kind="unrolled")
    loads = (node for node in walk(*expressions(statement.body)) if isinstance(node, Load))
    stores = (each for each in statements(statement.body) if isinstance(each, Store))
    accesses: list[Load | Store] = [*loads, *stores]
    is_needed = any(x.buffer.scope == "local" and statement.variable in x.index.variables for x in accesses)
    return attrs.evolve(statement, kind="unrolled" if is_needed else ROLLED)


def _unawaited(statement: Statement) -> Statement:
    """An element of 4 or 8 bytes can be copied asynchronously by itself."""
    match statement:
        case Store(to, index, Load(source) as value) if itemsize(to.dtype) >= 4:
            operands = Address(to, index), Address(source, value.index), value.mask
            return Evaluate(Call(f"copy_async{itemsize(to.dtype)}", "uint32", operands), to)
    return statement


def _first(index: Expr, lane: Var) -> Polynomial | None:
    """Where the run starts, if `index` moves by one with `lane`."""
    line = Polynomial.of(index).linear_in(lane)
    return line[1] if line is not None and line[0].constant == 1 else None


def _multiple(value: Polynomial, count: int, sizes: Set[Var]) -> list[Expr] | None:
    """Conditions on `sizes` under which `value` is a multiple of `count`; None if there are none."""
    conditions = []
    for atoms, coefficient in value:
        if coefficient % count:
            fixed = [atom for atom in atoms if atom.variables <= sizes and not atom.reads]
            if not fixed:
                return None
            conditions.append(math.prod(fixed, start=ONE) % (count // math.gcd(count, coefficient)) == 0)
    return conditions


class _Nest:
    def __init__(self, sizes: Set[Var], named: Set[Var]) -> None:
        self._sizes, self._named = sizes, named
        self.conditions: dict[Expr, None] = {}
        """What must hold for the wide version to run."""

    def widened(self, block: Block, around: tuple[For, ...]) -> Block:
        result: list[Statement] = []
        for statement in block:
            inside = (*around, statement) if isinstance(statement, For) else around
            if isinstance(statement, For):
                is_innermost = not any(isinstance(each, For) for each in statements(statement.body))
                if is_innermost and (run := self._run(statement, inside)) is not None:
                    result += run
                    continue
                statement = attrs.evolve(statement, kind="unrolled")
            result.append(statement.with_blocks(lambda inner, inside=inside: self.widened(inner, inside)))  # type: ignore[misc]
        return tuple(result)

    def _run(self, loop: For, around: tuple[For, ...]) -> Block | None:
        if loop.start is not ZERO or not isinstance(loop.stop, Const) or loop.stop.value not in (2, 4, 8, 16):
            return None
        guard, body = TRUE, loop.body
        while len(body) == 1 and isinstance(branch := body[0], If) and not branch.otherwise:
            guard, body = guard & branch.condition, branch.then  # type: ignore[assignment]
        written = written_by(body)
        roots = [root for statement in body for root in statement.expressions]
        loads = [node for node in walk(*roots) if isinstance(node, Load) and node.buffer not in written]
        loaded = {node.buffer for node in walk(*expressions(body)) if isinstance(node, Load)}
        stored = [each.buffer for each in statements(body) if isinstance(each, Store)]
        stores = [
            x for x in body if isinstance(x, Store) and x.buffer not in loaded and stored.count(x.buffer) == 1
        ]
        accesses: list[Load | Store] = [*loads, *stores]
        run = _Run(loop, around, self._sizes, self._named, written)
        aligned = [access for access in accesses if access.buffer.scope != "local" and run.aligns(access)]
        masks = {x: mask for x in aligned if (mask := run.for_all(x.mask)) is not None}
        if not masks or (holds := run.for_all(guard)) is None:
            return None
        self.conditions |= run.conditions
        wide = run.rewritten(body, masks)
        return wide if holds is TRUE else (If(holds, wide),)


class _Run:
    """One innermost loop."""

    def __init__(
        self, loop: For, around: tuple[For, ...], sizes: Set[Var], named: Set[Var], written: Set[Buffer]
    ) -> None:
        self._loop, self._around, self._sizes, self._named, self._written = (
            loop,
            around,
            sizes,
            named,
            written,
        )
        self._lane, self._count = loop.variable, int(loop.stop)
        self.conditions: dict[Expr, None] = {}

    def aligns(self, access: Load | Store) -> bool:
        """Whether the trips touch neighbours that can be aligned, for which it adds the conditions."""
        buffer, first = access.buffer, _first(access.index, self._lane)
        if first is None or not self._is_settled(access.index) or buffer.dtype in (dtypes.INDEX, "real"):
            return False
        nbytes = self._piece(buffer) * itemsize(buffer.dtype)
        if nbytes < 4 or (needs := _multiple(first, self._piece(buffer), self._sizes)) is None:
            return False
        if buffer.scope == "global":
            needs.append(Call("misalignment", "uint32", (Address(buffer, ZERO),)) & (nbytes - 1) == 0)
        self.conditions |= dict.fromkeys(needs)
        return True

    def for_all(self, condition: Expr) -> Expr | None:
        """What `condition` is in all trips, given the conditions that it adds; None if they may differ."""
        kept = []
        for part in conjuncts(condition):
            if not self._is_settled(part):
                return None
            if self._lane not in part.variables:
                kept.append(part)
                continue
            if (room := slack(part)) is None or (line := room.linear_in(self._lane)) is None:
                return None
            step, rest = line[0].constant, line[1]
            needs = _multiple(rest + int(step == -1), self._count, self._sizes) if step in (1, -1) else None
            if needs is not None and self.conditions.keys() >= set(needs):
                kept.append(substitute(part, {self._lane: ZERO}))
            elif not part.reads and (least := least_over(room, self._around)) is not None:
                self.conditions[least.expr() >= 0] = None
            else:
                return None
        return conjunction(kept)

    def rewritten(self, body: Block, masks: dict[Load | Store, Expr]) -> Block:
        match body:
            case (Store(to, index, Load(source) as value) as store,) if to.dtype == source.dtype:
                first = _first(index, self._lane)
                is_local = (
                    to.scope == "local" and first is not None and _multiple(first, self._count, set()) == []
                )
                if value in masks and (store in masks or is_local):
                    return self._copies(to, index, source, value.index, masks[value])
        before, after = list[Statement](), list[Statement]()
        held: dict[Load | Store, Buffer] = {}
        for access, mask in masks.items():
            buffer = access.buffer
            own = held[access] = Buffer(f"{buffer.name}.run", buffer.dtype, (self._loop.stop,), scope="local")
            before.append(Allocate(own))
            if isinstance(access, Load):
                before += self._copies(own, self._lane, buffer, access.index, mask)
            else:
                after += self._copies(buffer, access.index, own, self._lane, TRUE)
        body = tuple(
            Store(held[x], self._lane, x.value) if isinstance(x, Store) and x in held else x for x in body
        )
        body = replace(body, {x: Load(own, self._lane) for x, own in held.items() if isinstance(x, Load)})
        return (*before, attrs.evolve(self._loop, body=body, kind="unrolled"), *after)

    def _copies(self, to: Buffer, place: Expr, source: Buffer, origin: Expr, mask: Expr) -> Block:
        piece = self._piece(to)
        nbytes, copies = piece * itemsize(to.dtype), list[Statement]()
        is_async = self._loop.kind == ASYNC and (to.scope, source.scope) == ("shared", "global")
        for start in range(0, self._count, piece):
            ends = [
                Address(buffer, Polynomial.of(substitute(index, {self._lane: ZERO + start})).expr())
                for buffer, index in ((to, place), (source, origin))
            ]
            if is_async:
                copies.append(Evaluate(Call(f"copy_async{nbytes}", "uint32", (*ends, mask)), to))
            else:
                copies.append(Evaluate(Call("copy", "void", (*ends, ZERO + nbytes)), to))
        if is_async or mask is TRUE:
            return tuple(copies)
        zeros = attrs.evolve(self._loop, body=(Store(to, place, constant(0, to.dtype)),), kind="unrolled")
        return (If(mask, tuple(copies), (zeros,)),)

    def _piece(self, buffer: Buffer) -> int:
        return min(self._count, WIDEST // itemsize(buffer.dtype))

    def _is_settled(self, value: Expr) -> bool:
        """Whether it can be worked out before the loop."""
        loads = (node for node in walk(value) if isinstance(node, Load))
        return self._named.isdisjoint(value.variables) and not any(x.buffer in self._written for x in loads)

"""The cost model: about how many seconds a program takes, from its work, bytes and launches, and the target's facts.

Its rates are in `schedules.ir.cost`. It is for ranking programs on one target, not for predicting their times.
"""

import math
from collections.abc import Mapping, Sequence

from schedules.analysis.access import trip_count
from schedules.ir import cost as table
from schedules.ir import dtypes, loops
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Call, Expr, Read, Var, evaluate, walk
from schedules.ir.loops import Block, Buffer, For, If, Kernel, Let, Load, Store
from schedules.ir.operations import OPERATIONS
from schedules.ir.program import Extern, Repeat
from schedules.te.tensor import ComputeOp, Tensor, operations_behind
from targets.backend import Facts
from targets.runtime.executable import Plan

_CYCLE = 1 / 3e9
_LATENCY = 4  # Cycles before a sum can take its next term.
_LOOP_CYCLES = 0.5
_REGISTER_BYTES = 2048
_EXTERN_COST = 100  # For each element, as in a sort.
_HOST_LAUNCH = table.arithmetic_cycles(table.LAUNCH_COST, table.TYPICAL_LANES) * _CYCLE
_DEVICE_LAUNCH, _PYTHON_CALL = 5e-6, 10e-6

Values = Mapping[Var, int | float]


def _seconds(cycles: float, nbytes: float, facts: Facts) -> float:
    """The model: each core works for `cycles`, while all of them move `nbytes`. The two overlap, but never wholly."""
    is_cached = nbytes <= max(facts.cache_bytes[:2], default=0)
    rate = facts.cores * (table.CACHED_BYTES_A_CYCLE if is_cached else table.BYTES_A_CYCLE)
    return math.hypot(cycles, nbytes / rate) * _CYCLE


def estimate_definition(outputs: Sequence[Tensor], facts: Facts) -> float:
    """For tensors that have no schedule yet. It takes every lane and core to be busy, and operands to be reused."""
    work = 0
    for op in (part for whole in operations_behind(tensor.op for tensor in outputs) for part in whole.parts):
        if isinstance(op, ComputeOp):
            nodes = (node for node in walk(*op.body) if not isinstance(node, Read))
            work += trip_count([*op.axis, *op.reduce_axis]) * sum(map(table.operation_cost, nodes))
        else:
            work += _EXTERN_COST * table.estimate(op.output(0).size)
    nbytes = sum(table.estimate(tensor.size) * _itemsize(tensor.dtype) for tensor in outputs)
    lanes = max(facts.vector_bytes // 4, facts.thread_warp_size)
    return _seconds(table.arithmetic_cycles(work, lanes) / facts.cores, nbytes, facts)


def estimate(plan: Plan, *, extern_seconds: float = 0.0) -> float:
    """An extern cannot be seen into: together they take `extern_seconds`, or as long as moving their arrays does."""
    facts, values = plan.executable.facts, plan.values
    generated = opaque = calls = 0.0
    for step in plan.executable.program.steps:
        if isinstance(step, Extern):
            opaque += _seconds(0, _nbytes([*step.inputs, *step.outputs], values), facts)
            calls += _PYTHON_CALL
        elif isinstance(step, Repeat):
            trips, inside = _trips(step, values)
            generated += trips * sum(_kernel_seconds(kernel, inside, facts) for kernel in step.kernels)
        else:
            generated += _kernel_seconds(step, values, facts)
    return generated + (calls + max(opaque, extern_seconds) if calls else 0)


def spelled(seconds: float) -> str:
    units = ("s", 1), ("ms", 1e-3), ("us", 1e-6)
    unit, scale = next(((unit, scale) for unit, scale in units if seconds >= scale), ("ns", 1e-9))
    return f"{seconds / scale:.3g} {unit}"


def _kernel_seconds(kernel: Kernel, values: Values, facts: Facts) -> float:
    values = dict(values)
    for variable, value in kernel.derived.items():
        if (found := _value(value, values)) is not None:
            values[variable] = found
    if any(_value(extent, values) == 0 for extent in kernel.extents):
        return 0.0
    work = _cycles(kernel.body, values, facts, {})
    if kernel.threads:
        threads = math.prod(_value(count, values) or 1 for count in kernel.threads.values())
        work *= max(1.0, threads / (facts.cores * facts.thread_warp_size))
    nbytes = _nbytes([buffer for buffer in kernel.parameters if isinstance(buffer, Buffer)], values)
    return _seconds(work, nbytes, facts) + (_DEVICE_LAUNCH if kernel.threads else _HOST_LAUNCH)


def _nbytes(buffers: Sequence[Buffer], values: Values) -> float:
    return sum(math.prod(evaluator(buffer.shape)(values)) * _itemsize(buffer.dtype) for buffer in buffers)


def _cycles(block: Block, values: Values, facts: Facts, unrolled: Mapping[Var, int]) -> float:
    """`unrolled` has the trips of the unrolled loops directly around, which share what does not depend on them."""
    total, values, roots = 0.0, dict(values), []
    for statement in block:
        match statement:
            case For(variable, _, _, body, kind):
                trips, inside = _trips(statement, values)
                if not trips:
                    continue
                if kind == "unrolled":
                    total += trips * _cycles(body, inside, facts, {**unrolled, variable: trips})
                    continue
                trip = _cycles(body, inside, facts, {})
                if kind == "lanes" or statement.is_bound:
                    total += trip
                    continue
                trip = max(trip + _LOOP_CYCLES, _LATENCY * _accumulates(statement))
                total += trip * (math.ceil(trips / facts.cores) if kind == "parallel" else trips)
            case If(condition, then, otherwise):
                holds = _value(condition, values)
                total += 1 + _cycles(then if holds is None or holds else otherwise, values, facts, unrolled)
            case Let(variable, value) if (found := _value(value, values)) is not None:
                values[variable] = found
            case _:
                roots += statement.expressions
                if isinstance(statement, Store) and not _is_in_registers(statement.buffer):
                    total += 1
    for node in walk(*roots, skip=lambda node: node.dtype == dtypes.INDEX and not node.reads):
        shared = math.prod(trips for variable, trips in unrolled.items() if variable not in node.variables)
        if not (isinstance(node, Load) and _is_in_registers(node.buffer)):
            total += table.arithmetic_cycles(table.operation_cost(node), 1) / shared
    return total


def _accumulates(loop: For) -> bool:
    """Whether each trip has to wait for what the one before it stored."""
    return any(
        isinstance(store, Store)
        and loop.variable not in store.index.variables
        and any(isinstance(node, Load) and node.buffer is store.buffer for node in walk(store.value))
        for store in loops.statements(loop.body)
    )


def _is_in_registers(buffer: Buffer) -> bool:
    return buffer.scope == "local" and buffer.length * _itemsize(buffer.dtype) <= _REGISTER_BYTES


def _itemsize(dtype: str) -> int:
    return 8 if dtypes.is_weak(dtype) else dtypes.to_numpy(dtype).itemsize


def _trips(loop: For | Repeat, values: Values) -> tuple[int, Values]:
    """The number of trips, and the values in a trip near the middle, which stands for all."""
    start, stop = _value(loop.start, values), _value(loop.stop, values)
    if start is None or stop is None:
        return table.UNKNOWN_TRIPS, values
    return max(stop - start, 0), {**values, loop.variable: (start + stop - 1) // 2}


def _value(root: Expr, values: Values) -> int | None:
    """None unless it is a size or a condition that the known values settle."""
    if root.dtype not in (dtypes.INDEX, "bool") or root.reads or not root.variables <= values.keys():
        return None
    if any(isinstance(node, Call) and node.op not in (*OPERATIONS, "select", "cast") for node in walk(root)):
        return None
    return int(evaluate(root, values))

"""The cost model: about how many seconds a plan takes, from its work, bytes and launches, and the target's facts.

The rates are those of a typical core. It is for ranking programs on one target, not for predicting their times.
"""

import math
from collections.abc import Mapping
from typing import Any

from schedules.ir import dtypes, loops
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Call, Expr, Var, evaluate, walk
from schedules.ir.loops import Block, Buffer, For, If, Kernel, Let, Load, Store
from schedules.ir.operations import OPERATIONS
from schedules.ir.program import Extern, Repeat
from targets.backend import Facts
from targets.runtime.executable import Plan

_CYCLE = 1 / 3e9
_OPERATIONS_A_CYCLE = 3
_LATENCY = 4  # Cycles before a sum can take its next term.
_LOOP_CYCLES = 0.5
_UNKNOWN_TRIPS = 16
_REGISTER_BYTES = 2048
_BYTES_A_CYCLE, _CACHED_BYTES_A_CYCLE = 4, 16  # For each core.
_HOST_LAUNCH, _DEVICE_LAUNCH, _PYTHON_CALL = 0.3e-6, 5e-6, 10e-6

Values = Mapping[Var, Any]


def estimate(plan: Plan, *, extern_seconds: float = 0.0) -> float:
    """An extern cannot be seen into: together they take `extern_seconds`, or as long as moving their arrays does."""
    facts, values = plan.executable.facts, plan.values
    generated = opaque = calls = 0.0
    for step in plan.executable.program.steps:
        if isinstance(step, Extern):
            opaque += _memory_cycles([*step.inputs, *step.outputs], values, facts) * _CYCLE
            calls += _PYTHON_CALL
        elif isinstance(step, Repeat):
            trips, inside = _trips(step, values)
            generated += trips * sum(_seconds(each, inside, facts) for each in step.kernels)
        else:
            generated += _seconds(step, values, facts)
    return generated + (calls + max(opaque, extern_seconds) if calls else 0)


def spelled(seconds: float) -> str:
    units = ("s", 1), ("ms", 1e-3), ("us", 1e-6)
    unit, scale = next((each for each in units if seconds >= each[1]), ("ns", 1e-9))
    return f"{seconds / scale:.3g} {unit}"


def _seconds(kernel: Kernel, values: Values, facts: Facts) -> float:
    values = dict(values)
    for variable, value in kernel.derived.items():
        if (found := _value(value, values)) is not None:
            values[variable] = found
    if any(_value(each, values) == 0 for each in kernel.extents):
        return 0.0
    work = _cycles(kernel.body, values, facts, {})
    if kernel.threads:
        threads = math.prod(_value(each, values) or 1 for each in kernel.threads.values())
        work *= max(1.0, threads / (facts.cores * facts.thread_warp_size))
    buffers = [each for each in kernel.parameters if isinstance(each, Buffer)]
    memory = _memory_cycles(buffers, values, facts)
    # The two overlap, though never wholly.
    return math.hypot(work, memory) * _CYCLE + (_DEVICE_LAUNCH if kernel.threads else _HOST_LAUNCH)


def _memory_cycles(buffers: list[Buffer], values: Values, facts: Facts) -> float:
    nbytes: int = sum(math.prod(evaluator(each.shape)(values)) * _itemsize(each) for each in buffers)
    is_cached = nbytes <= max(facts.cache_bytes[:2], default=0)
    return nbytes / (facts.cores * (_CACHED_BYTES_A_CYCLE if is_cached else _BYTES_A_CYCLE))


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
                each = _cycles(body, inside, facts, {})
                if kind == "lanes" or statement.is_bound:
                    total += each
                    continue
                each = max(each + _LOOP_CYCLES, _LATENCY * _accumulates(statement))
                total += each * (math.ceil(trips / facts.cores) if kind == "parallel" else trips)
            case If(condition, then, otherwise):
                holds = _value(condition, values)
                total += 1 + _cycles(then if holds is None or holds else otherwise, values, facts, unrolled)
            case Let(variable, value) if (found := _value(value, values)) is not None:
                values[variable] = found
            case _:
                roots += loops.own_expressions(statement)
                if isinstance(statement, Store) and not _is_in_registers(statement.buffer):
                    total += 1
    for node in walk(*roots, skip=lambda node: node.dtype == dtypes.INDEX and not node.reads):
        shared = math.prod(trips for variable, trips in unrolled.items() if variable not in node.variables)
        total += _operations(node) / shared / _OPERATIONS_A_CYCLE
    return total


def _operations(node: Expr) -> float:
    if isinstance(node, Load):
        return 0 if _is_in_registers(node.buffer) else 1.5
    if isinstance(node, Call):
        return OPERATIONS[node.op].cost if node.op in OPERATIONS else 1
    return 0


def _accumulates(loop: For) -> bool:
    """Whether each trip has to wait for what the one before it stored."""
    return any(
        isinstance(each, Store)
        and loop.variable not in each.index.variables
        and any(isinstance(node, Load) and node.buffer is each.buffer for node in walk(each.value))
        for each in loops.statements(loop.body)
    )


def _is_in_registers(buffer: Buffer) -> bool:
    return buffer.scope == "local" and buffer.length * _itemsize(buffer) <= _REGISTER_BYTES


def _itemsize(buffer: Buffer) -> int:
    return 8 if dtypes.is_weak(buffer.dtype) else dtypes.to_numpy(buffer.dtype).itemsize


def _trips(loop: For | Repeat, values: Values) -> tuple[int, Values]:
    """Also the values in a trip near the middle, which stands for all."""
    start, stop = _value(loop.start, values), _value(loop.stop, values)
    if start is None or stop is None:
        return _UNKNOWN_TRIPS, values
    return max(stop - start, 0), {**values, loop.variable: (start + stop - 1) // 2}


def _value(root: Expr, values: Values) -> Any:
    """None unless it is a size or a condition that the known values settle."""
    if root.dtype not in (dtypes.INDEX, "bool") or root.reads or not root.variables <= values.keys():
        return None
    if any(isinstance(node, Call) and node.op not in (*OPERATIONS, "select", "cast") for node in walk(root)):
        return None
    return evaluate(root, values)

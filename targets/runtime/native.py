"""Describes launches to `_launcher.c`, which then makes a warm call with no Python in between.

Operators, `jit`, modules, ONNX's `dispatch` and the kernels of `build` each put a `call_table` in front of their
path through Python.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from genericfunc import hitpath
from schedules.ir.dtypes import INDEX, is_float
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Expr, Var
from schedules.ir.polynomial import Polynomial
from targets.runtime import memory
from targets.runtime.device import Spec, is_broadcast
from targets.runtime.executable import Executable, Launch, Plan
from targets.runtime.host import HOST, HostKernel, address_of, aligned

try:
    from targets.runtime import _launcher
except ImportError:  # The install had no compiler.
    _launcher = None  # type: ignore[assignment]

_IS_BUILT = _launcher is not None and hitpath.COMPILED
_BRIEF_CYCLES = 2000  # A kernel that takes fewer keeps the GIL: giving it up would be much of the call.
_MOST_LAUNCHES = 1 << 17  # A longer scan is left to a loop in Python, and not written out.
ABSOLUTE, SCRATCH, STATUS, FIRST_ARRAY = range(4)
"""The bases of `launch.h`."""

Address: TypeAlias = tuple[int, int]
"""One of the bases, and an offset from it in bytes."""
NativeLaunch: TypeAlias = Callable[..., None]
"""What a table runs. It can also be called with the addresses of the inputs and the outputs."""


class Adapter(NamedTuple):
    """Lets a table take a type that is not NumPy's array."""

    read: Callable[[Any], object] | str
    """Gives a NumPy array on the same memory, or a tuple of such parts; or None, to leave the call to Python.

    A string names an attribute that holds that. `make` is then the class, and an output is a bare instance with it set.
    """
    make: Callable[[Any], object] | None = None
    """Turns an output into this type, when the call's first array has it."""
    is_on_device: bool = False
    """If so, `read` gives only a key, and the table's entry is a function of the list of such arrays."""


adapters: dict[type, Any] = _launcher.adapters if _IS_BUILT else {}
borrow = _launcher.borrow if _IS_BUILT else None


def call_table(slow: Callable[..., Any], describe: Callable[..., object]) -> Callable[..., Any]:
    """A callable that asks ``describe(args, kwargs)`` what to run, once for each signature.

    The answer is a launch, perhaps `guarded`; None, to call `slow`; or `NotImplemented`, to call `slow` and ask again.
    A list has such an answer, and then a launch with `Varying` arguments for calls that differ only in their numbers.
    """
    return _launcher.Table(slow, describe) if _IS_BUILT else slow


def guarded(launch: object, checks: Sequence[Callable[[], tuple[object, ...] | None]]) -> object:
    """A launch that holds until one of `checks` gives None. The last check gives further inputs."""
    return (launch, *checks) if launch is not None and checks else launch


class Varying:
    """The arguments of a launch that follow a call's numbers, so that a new index or rate needs no new plan.

    `bind` takes the call's first numbers of the types `NUMBERS`. It gives the values of all variables, or None.
    """

    NUMBERS, MOST_NUMBERS = (int, float, np.int64), 16

    def __init__(
        self, variables: frozenset[Var], bind: Callable[[Sequence[Any]], Mapping[Var, Any] | None]
    ) -> None:
        self.variables, self._bind = variables, bind
        self.first_base = 0
        self._bases: dict[tuple[int, Expr], int] = {}
        self._limits: list[Expr] = []

    def serves(self, executable: Executable) -> bool:
        """Whether the variables reach it only as scalars. If so, its limits are tested from now on."""
        program = executable.program
        sizes = [size for array in executable.places for size in (*array.shape, *(array.strides or ()))]
        sizes += [size for kernel in program.kernels for size in kernel.extents]
        sizes += [size for access in program.accesses for size in access.sizes]
        self._limits += program.limits
        return len(program.kernels) == len(program.steps) and not any(map(self.changes, sizes))

    def changes(self, value: Expr) -> bool:
        is_mentioned = not self.variables.isdisjoint(value.variables)
        return is_mentioned and (
            value.dtype != INDEX or not self.variables.isdisjoint(Polynomial.of(value).expr().variables)
        )

    def base(self, start: int, offset: Expr) -> int:
        """A base that lies so many bytes from `start`."""
        return self.first_base + self._bases.setdefault((start, offset), len(self._bases))

    def function(self) -> Callable[[Sequence[Any]], list[tuple[int, Any]] | None]:
        """As `vary` in `launch.h`."""
        bind, count, starts = self._bind, len(self._bases), [start for start, _ in self._bases]
        kinds = [float if is_float(offset.dtype) else int for _, offset in self._bases]
        evaluate = evaluator([*(offset for _, offset in self._bases), *dict.fromkeys(self._limits)])

        def vary(numbers: Sequence[Any]) -> list[tuple[int, Any]] | None:
            if (values := bind(numbers)) is None or not all((found := evaluate(values))[count:]):
                return None
            return [*zip(starts, map(operator.call, kinds, found))]  # noqa: B905  It is twice as slow with `strict`.

        return vary


def launch_of_plans(
    plans: Sequence[tuple[Plan, Sequence[Address]]],
    outputs: Sequence[Spec | int],
    *,
    is_tuple: bool,
    scratch_bytes: int,
    fault: Callable[[int, int], Exception],
    in_place: Iterable[int] = (),
    written: Iterable[int] = (),
    varying: Varying | None = None,
) -> NativeLaunch | None:
    """Runs plans that have no externs in turn, each with the addresses of its arrays and temporaries.

    `fault` gives the error for a plan's place and its status. It must keep alive all that the addresses point to.
    The plans change the inputs at the places `written`, and an output may be such a place.
    """
    if not _IS_BUILT:
        return None
    steps: list[tuple[int, tuple[object, ...]]] = []
    owners, parallel_for, cycles = [], 0, 0.0
    for owner, (plan, addresses) in enumerate(plans):
        kernels, places = plan.executable.kernels_on(HOST), [*addresses, (STATUS, 0)]
        costs = plan.executable.cycles(plan.values)
        for step in plan.unrolled():
            if type(step) is not Launch or len(steps) == _MOST_LAUNCHES:
                return None
            kernel = kernels[step.kernel]
            arguments = [
                places[argument] if type(argument) is int else argument for argument in step.arguments
            ]
            if varying is not None:
                source = plan.executable.program.kernels[step.kernel]
                scalars = [
                    source.derived.get(name, name) for name in source.parameters if isinstance(name, Var)
                ]
                for at, scalar in enumerate(scalars, len(arguments) - len(scalars)):
                    if varying.changes(scalar):
                        arguments[at] = varying.base(ABSOLUTE, scalar), 0
            steps.append((kernel.address, tuple(arguments)))
            owners.append(owner)
            parallel_for, cycles = kernel.parallel_for, cycles + costs[step.kernel]

    def report(step: int, status: int) -> None:
        raise fault(owners[step], status)

    return _launcher.Launch(
        tuple(map(_allocation, outputs)),
        is_tuple,
        scratch_bytes,
        HOST.allocate,
        HOST.pool_bytes,
        tuple(steps),
        parallel_for,
        cycles < _BRIEF_CYCLES,
        _mask(in_place),
        report,
        _mask(written),
        None if varying is None else varying.function(),
    )


def host_function(
    entry: HostKernel, kernels: Sequence[HostKernel], weights: Sequence[npt.NDArray[Any]]
) -> Callable[..., Any] | None:
    """``function(values, arrays, finish)``, as in `host_function.h`. None if the install had no compiler."""
    if not _IS_BUILT:
        return None
    tables = [kernel.address for kernel in kernels], list(map(address_of, weights))
    packed = [np.array(table, np.uintp).tobytes() for table in tables]
    owner = entry, kernels, weights
    return _launcher.HostFunction(
        entry.address, entry.parallel_for, packed[0], packed[1], owner, HOST.pool_bytes
    )


def _mask(places: Iterable[int]) -> int:
    """A table takes no call with more arrays than this has bits."""
    return sum([1 << place for place in places if place < 63])


def launch_of_plan(
    plan: Plan, order: Iterable[int], outputs: Sequence[Spec], *, is_tuple: bool, in_place: Iterable[int] = ()
) -> NativeLaunch | None:
    """`order` has the place of each of the plan's arrays among the call's inputs and outputs."""
    # A table has room for many sizes, so a scan is not written out for each.
    if set(map(type, plan.steps)) != {Launch}:
        return None
    addresses, scratch_bytes = [(FIRST_ARRAY + place, 0) for place in order], 0
    for shape, dtype in plan.temporaries:
        addresses.append((SCRATCH, scratch_bytes))
        scratch_bytes += aligned(math.prod(shape) * dtype.itemsize)
    return launch_of_plans(
        [(plan, addresses)],
        outputs,
        is_tuple=is_tuple,
        scratch_bytes=scratch_bytes,
        fault=lambda _, status: plan.fault(status),
        in_place=in_place,
    )


def launch_of_views(views: Iterable[tuple[int, Spec, int]], *, is_tuple: bool) -> NativeLaunch | None:
    """Runs nothing. Each output is a view of the input at some place, from some offset in elements."""
    outputs = []
    for source, spec, offset in views:
        # An empty view has no first element, and NumPy cannot describe a vast one.
        if not 0 < math.prod(spec.shape) * spec.dtype.itemsize <= sys.maxsize:
            return None
        is_writable = not is_broadcast(spec.shape, spec.steps)
        outputs.append((spec.dtype, spec.shape, spec.steps, (source, offset, is_writable)))
    return _launcher.Launch(tuple(outputs), is_tuple, 0, HOST.allocate, 0, (), 0, True, 0, lambda *_: None)


def _allocation(spec: Spec | int) -> tuple[object, ...]:
    """An output as `launch.h` takes it. A large one comes from the pool, and not from NumPy."""
    if isinstance(spec, int):
        return None, None, None, spec
    is_large = math.prod(spec.shape) * spec.dtype.itemsize >= memory.SMALLEST_POOLED
    allocate = (lambda: HOST.wrap(memory.empty(HOST, *spec))) if is_large else None
    return spec.dtype, spec.shape, spec.strides, allocate

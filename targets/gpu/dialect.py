"""What CUDA C and OpenCL C share: loops that are bound to threads, and indices no wider than they need be."""

import math
from collections.abc import Callable, Mapping

import attrs

from schedules import ScheduleError
from schedules.dtypes import INDEX
from schedules.loops import (
    ONE,
    ZERO,
    Allocate,
    Block,
    Buffer,
    Const,
    For,
    If,
    Kernel,
    Program,
    Ranges,
    Statement,
    Var,
    descend,
    name_values,
    replace,
    statements,
    walk,
)
from targets import Facts, UnsupportedError
from targets.codegen import (
    GRID_LIMITS,
    Dialect,
    Printer,
    argument_type,
    braced,
    bytes_in,
    check_block,
    check_memory,
    legalize_kernel,
    signature,
    translation_unit,
)
from targets.gpu.wide_access import ROLLED, itemsize, widen_accesses

_POOL = "SHARED_POOL"  # No variable of a user's is given a name like a macro's.
# For one thread. A driver for CPUs keeps a whole block's on one stack, so 16 times this is the most for all.
_MOST_STACK = 256 << 10


@attrs.frozen(kw_only=True)
class GpuDialect(Dialect):
    """A dialect of C whose kernels run on a grid of threads."""

    entry: str
    """What precedes a kernel's name, when its block has ``{threads}`` threads: ``{x}`` by ``{y}`` by ``{z}``."""
    open_entry: str
    """And when they are not known until it is launched."""
    indices: Mapping[str, str]
    """The spelling of each ``threadIdx``, ``blockIdx`` and ``gridDim``."""
    takes_offsets: bool = False
    """Whether each buffer is followed by the position of its first element."""


def generate(
    program: Program,
    facts: Facts,
    dialect: GpuDialect,
    printer_for: "Callable[[GpuDialect, Kernel, str], KernelPrinter] | None" = None,
) -> str:
    """The source of the program's kernels. `printer_for` makes each one's printer, by default a `KernelPrinter`."""
    functions = []
    for kernel in program.kernels:
        _check(kernel, facts)
        _check_parameters(kernel, facts, dialect)
        kernel = _threads_outermost(kernel)
        if dialect.words:
            kernel = widen_accesses(kernel)
        index_type = "int32" if _fits_32_bits(kernel.body, kernel.known) else "int64"
        legal = legalize_kernel(kernel, has_float64="fp64" in facts.features)
        printer = (printer_for or KernelPrinter)(dialect, legal, index_type)
        function = printer.function()
        functions += [*printer.routines, function]
    return translation_unit(dialect, functions)


def _check(kernel: Kernel, facts: Facts) -> None:
    if any(
        isinstance(statement, For) and statement.kind == "parallel" for statement in statements(kernel.body)
    ):
        raise ScheduleError(f"{kernel.label!r} has a parallel loop, which is for CPUs. Use bind instead.")
    has_loops = any(extent is not ONE and bool(extent.variables or extent) for extent in kernel.extents)
    if has_loops and not kernel.threads:
        raise ScheduleError(
            f"No loop of {kernel.label!r} is bound to a GPU's threads. Split one, and bind its parts to "
            'te.thread_axis("blockIdx.x") and te.thread_axis("threadIdx.x"); or use schedules.schedule_auto.'
        )
    if (block := _block(kernel)) is not None:
        check_block(kernel.label, block, facts)
    limit = max(facts.max_shared_memory_per_block, facts.max_shared_memory_on_request)
    check_memory(kernel.label, "shared memory", shared_layout(kernel)[1], limit)
    threads = facts.max_num_threads if block is None else max(math.prod(block), 1)
    stack = min(_MOST_STACK, 16 * _MOST_STACK // threads)
    check_memory(kernel.label, "stack in each thread", bytes_in(kernel, "local"), stack)


def shared_layout(kernel: Kernel) -> tuple[dict[Buffer, int], int]:
    """The offset of each shared buffer, and the bytes of all. Those of different phases overlap."""
    found = {
        x.buffer: x for x in statements(kernel.body) if isinstance(x, Allocate) and x.buffer.scope == "shared"
    }
    offsets, ends = {}, {0: 0}
    for x in sorted(found.values(), key=lambda x: x.phase):
        offsets[x.buffer] = start = -(-ends.get(x.phase, ends[0]) // x.alignment) * x.alignment
        ends[x.phase] = start + max(x.buffer.length, 1) * itemsize(x.buffer.dtype)
    return offsets, max(ends.values())


def _check_parameters(kernel: Kernel, facts: Facts, dialect: GpuDialect) -> None:
    arrays = sum(isinstance(parameter, Buffer) for parameter in kernel.parameters)
    needed = 8 * (len(kernel.parameters) + (arrays if dialect.takes_offsets else 0))
    if facts.max_parameter_bytes is not None and needed > facts.max_parameter_bytes:
        raise UnsupportedError(
            f"{kernel.label!r} takes {arrays} arrays and {len(kernel.parameters) - arrays} scalars, which are "
            f"{needed:,} bytes of parameters, and the device allows {facts.max_parameter_bytes:,}. "
            "Compute it in several stages, each of which reads fewer."
        )


def _block(kernel: Kernel) -> tuple[int, ...] | None:
    extents = [kernel.threads.get(f"threadIdx.{axis}", ONE) for axis in "xyz"]
    return tuple(map(int, extents)) if all(isinstance(extent, Const) for extent in extents) else None


def _fits_32_bits(block: Block, ranges: Ranges) -> bool:
    fits = True

    def visit(inner: Block, known: Ranges) -> Block:
        nonlocal fits
        nodes = walk(*(root for statement in inner for root in statement.expressions))
        # Half the range, so that a loop's step past its end fits too.
        fits = fits and all(
            max(map(abs, known.interval(node))) < 2**30 for node in nodes if node.dtype == INDEX
        )
        for statement in inner if fits else ():
            descend(statement, known, visit)
        return inner

    visit(block, ranges)
    return fits


def _threads_outermost(kernel: Kernel) -> Kernel:
    """Leaves one loop for each tag, around the whole body, which is then the work of one thread."""
    passed = {value: name for name, value in kernel.derived.items() if name in set(kernel.parameters)}
    kernel = attrs.evolve(kernel, threads={tag: passed.get(x, x) for tag, x in kernel.threads.items()})
    indices: dict[str, Var] = {}
    shared: dict[Buffer, Allocate] = {}  # OpenCL lets these be declared nowhere but at the top.

    def unbind(block: Block) -> Block:
        result: list[Statement] = []
        for statement in (nested.with_blocks(unbind) for nested in block):
            if isinstance(statement, Allocate) and statement.buffer.scope == "shared":
                shared[statement.buffer] = statement
            elif isinstance(statement, For) and statement.is_bound:
                name = statement.variable.name
                if statement.kind not in indices:
                    short = statement.kind.replace("Idx", "") if len(name) > 12 else name
                    indices[statement.kind] = Var(short)
                index = indices[statement.kind]
                body = replace(statement.body, {statement.variable: index})
                is_whole = kernel.known.is_nonnegative(statement.stop - kernel.threads[statement.kind])
                result += body if is_whole else [If(index < statement.stop, body)]
            else:
                result.append(_unswitched(statement))
        return tuple(result)

    body = unbind(kernel.body)
    for tag, index in sorted(indices.items(), reverse=True):
        body = (For(index, ZERO, kernel.threads[tag], body, tag),)
    return attrs.evolve(kernel, body=(*shared.values(), *body))


def _unswitched(statement: Statement) -> Statement:
    """Keeps threads out of a loop in which they have nothing to do."""
    match statement:
        case For(variable, body=(If(condition, then, ()),)) if (
            variable not in condition.variables and not condition.reads
        ):
            return If(condition, (attrs.evolve(statement, body=then),))
    return statement


class KernelPrinter(Printer):
    """Prints one legal kernel, whose bound loops are outermost."""

    dialect: GpuDialect

    def __init__(self, dialect: GpuDialect, kernel: Kernel, index_type: str) -> None:
        super().__init__(dialect, index_type=index_type)
        self.kernel = kernel
        self._offsets, self.shared_bytes = shared_layout(kernel)
        self.is_pooled = any(isinstance(statement, Allocate) and statement.phase for statement in kernel.body)
        """Whether the shared arrays are parts of one, which `pool` declares."""

    def function(self) -> str:
        """The text of the whole kernel."""
        kernel, dialect, written = self.kernel, self.dialect, self.kernel.written
        parameters, preface = [], []
        for parameter in kernel.parameters:
            name = self.names(parameter)
            if isinstance(parameter, Buffer):
                pointer = self.pointer(parameter, is_written=parameter in written)
                parameters.append(f"{pointer}{dialect.restrict} {name}")
                if dialect.takes_offsets:
                    offset = self.names.fresh(f"{name} offset")
                    parameters.append(f"{self.type('int64')} {offset}")
                    preface.append(f"{name} += {offset};")
            elif self.type(parameter.dtype) == (passed := self.type(argument_type(parameter.dtype))):
                parameters.append(f"{passed} {name}")
            else:
                parameters.append(f"{passed} {(wide := self.names.fresh(f'{name} wide'))}")
                preface.append(f"{self.type(parameter.dtype)} {name} = {wide};")
        entry = dialect.open_entry
        if (block := _block(kernel)) is not None:
            x, y, z = (max(extent, 1) for extent in block)
            entry = dialect.entry.format(threads=max(math.prod(block), 1), x=x, y=y, z=z)
        head = signature(f"{entry} {kernel.name}", parameters)
        return "\n".join(braced(head, [*preface, *([self.pool()] if self.is_pooled else []), *self.body()]))

    def body(self) -> list[str]:
        """The lines inside its braces."""
        return self.block(name_values(self.kernel).body)

    def pool(self) -> str:
        """The declaration of `shared_bytes` bytes of shared memory, under the name ``SHARED_POOL``."""
        return self.dialect.arrays["shared"].format(f"char {_POOL}[{self.shared_bytes}]") + ";"

    def statement(self, statement: Statement) -> list[str]:
        """The lines of one statement."""
        match statement:
            case Allocate(buffer) if self.is_pooled and buffer in self._offsets:
                pointer = self.pointer(buffer, is_written=True)
                return [
                    f"{pointer}{self.names.declare(buffer)} = ({pointer})({_POOL} + {self._offsets[buffer]});"
                ]
        return super().statement(statement)

    def loop(self, loop: For) -> list[str]:
        """The lines of a loop. One that is bound to threads becomes a variable."""
        if loop.kind == ROLLED:
            return ["#pragma unroll 1", *super().loop(loop)]
        if not loop.is_bound:
            return super().loop(loop)
        index, extent = self.dialect.indices[loop.kind], self.kernel.threads[loop.kind]
        if self.kernel.known.interval(extent)[1] > GRID_LIMITS.get(loop.kind, math.inf):
            # The grid may be smaller than the loop.
            blocks = self.dialect.indices[loop.kind.replace("blockIdx", "gridDim")]
            return self.counted(loop, index, self.bound(loop.stop), f" += {blocks}")
        return [f"{self.type(INDEX)} {self.names(loop.variable)} = {index};", *self.block(loop.body)]

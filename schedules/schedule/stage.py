"""A stage: one operation of a schedule, and the directives that arrange its loops."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import Target
from genericfunc.errors import close_names
from schedules.errors import ScheduleError
from schedules.ir.expr import Axis, Const, Expr, Var, varies
from schedules.ir.promotion import as_index
from schedules.schedule import relations
from schedules.te.intrinsics import Intrinsic
from schedules.te.tensor import ComputeOp, Operation, Size, Tensor, WriteOp

THREAD_TAGS = tuple(f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz")
SCOPES = ("global", "shared", "local")
MAX_UNROLL = 1024
SUM_BLOCK = 32
_MOST_LOOPS = 128  # The passes of lowering recurse once for each.


@attrs.frozen
class ThreadAxis:
    """Made by `thread_axis`, for `Stage.bind`."""

    tag: str
    """Its name, such as ``threadIdx.x``."""

    @property
    def var(self) -> Var:
        """Only for `Stage.set_store_predicate`."""
        return Var(self.tag)


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """One of a GPU's block or thread indices, such as ``"threadIdx.x"``.

    Its range is that of what is bound, so TVM's `dom` and `name` change nothing.
    """
    tag = tag or dom
    if tag not in THREAD_TAGS:
        raise ScheduleError(f"There is no thread axis {tag!r}. {close_names(str(tag), THREAD_TAGS)}")
    return ThreadAxis(tag)


@attrs.frozen
class Refusal:
    """A faster schedule that a stage did not get. `Stage.refuse` makes it, and `explain` shows it."""

    stage: str
    """The name of the stage."""
    schedule: str
    """What it missed, such as ``tiling``."""
    reason: str
    """Why, in the user's own names."""
    advice: str
    """What to change in the definition to get it."""

    def __str__(self) -> str:
        return f"no {self.schedule} for {self.stage!r}, because {self.reason}. {self.advice}"


class Stage:
    """The loops of one operation, and the directives that arrange them. Get one with ``schedule[tensor]``."""

    def __init__(self, op: Operation, *, is_output: bool = False) -> None:
        self.origin_op = op
        """The operation as it was defined."""
        self.is_output = is_output
        """Whether it is one of the schedule's outputs."""
        self.is_inlined = False
        """Whether it is computed where it is read."""
        self.scope = "global"
        """What `set_scope` gave it. Once it is attached, ``global`` leaves the choice to its loops."""
        self.attachment: tuple[Stage, Axis] | None = None
        """The stage and the loop that `compute_at` gave it."""
        self.producers: list[Stage] = []
        """Internal: the stages that are attached to its loops."""
        self.is_double_buffered = False
        """Internal: set by `double_buffer`."""
        self.slides = False
        """Internal: set by `slide`."""
        self.known_spans: dict[int, tuple[Expr, int]] = {}
        """Internal: by an axis's place, its region's start, in the axes of the stage it is attached to, and length."""
        self.alignments: dict[int, tuple[int, int]] = {}
        """Internal: the factor and the offset of `storage_align`, by the axis's place."""
        self.is_derived = False
        """Internal: whether its operation was made from one whose reads are checked instead."""
        self.replaced: ComputeOp | None = None
        """Internal: its former operation, if others were derived from that."""
        self.block_rank = 0
        """How many of its first axes pick a block of a pipeline. It computes one whole block at a time."""
        self.sum_block: int | None = SUM_BLOCK
        """How many terms of a long float sum are added before they join the rest; None for all."""
        self.refusals: dict[str, Refusal] = {}
        """What `refuse` has recorded, by the schedule that was refused."""
        self.start_over(op)

    def start_over(self, op: Operation) -> None:
        """Internal: computes the same tensors by `op`, with no directives."""
        self.op: Any = op
        """The operation that runs, which `cache_read`, `cache_write` and `rfactor` replace."""
        self.leaf_iter_vars: list[Axis] = [*op.axis, *op.reduce_axis] if isinstance(op, ComputeOp) else []
        """Its loops, from the outermost in."""
        self.relations: list[relations.Relation] = []
        """Internal: its splits and fusions, in order."""
        self.marks: dict[Axis, str] = {}
        """By loop, its directive: ``parallel``, ``vectorized``, ``unrolled``, ``spread`` or a thread's tag."""
        self.tensorized: tuple[Axis, Intrinsic] | None = None
        """Internal: what `tensorize` was given."""
        self.prefetches: dict[Axis, tuple[Tensor, Expr]] = {}
        """Internal: by loop, a stored tensor and the flat position in it that each trip asks the cache for."""
        self.writer: tuple[Callable[[Any], None], Target | None] | None = None
        """Internal: what `write_kernels` was given, and the target for it if lowering has none."""
        self.written_when: Expr | None = None
        """Internal: the condition that `write_kernels` was given."""
        self.mask: Expr | None = None
        """Internal: once a contraction is rewritten in normal form, the condition outside which no term counts."""

    @property
    def is_arranged(self) -> bool:
        """Whether any directive has been given."""
        has_loops = self.relations or self.marks or self.tensorized or self.writer
        return bool(has_loops or self.is_inlined or self.attachment or self.producers)

    @property
    def destinations(self) -> list[Tensor]:
        """The tensors that it writes."""
        op = self.op if isinstance(self.op, WriteOp) else self.origin_op
        return list(op.destinations if isinstance(op, ComputeOp) else op.outputs)

    def split(
        self, parent: Axis, factor: Size | None = None, nparts: Size | None = None, *, exact: bool = False
    ) -> tuple[Axis, Axis]:
        """Makes two loops of one, given the length of the inner (`factor`) or of the outer (`nparts`)::

        for i in range(10):          for i.outer in range(3):
            ...                          for i.inner in range(4):
                                             if i.outer * 4 + i.inner < 10: ...

        A length above that of the whole loop is cut down to it, unless it is to be `exact`.
        """
        place = self._unmarked(parent, "split")
        if (factor is None) == (nparts is None):
            raise ScheduleError(f"To split {parent.name!r}, give either factor or nparts.")
        if len(self.leaf_iter_vars) >= _MOST_LOOPS:
            raise ScheduleError(
                f"{parent.name[:40]!r} cannot be split: a stage has {_MOST_LOOPS} loops at most."
            )
        count = _split_count(parent, nparts if factor is None else factor)
        made = relations.split(parent, count, counts_parts=factor is None, is_exact=exact)
        self.relations.append(made)
        self.leaf_iter_vars[place : place + 1] = made.outer, made.inner
        self._move_producers([parent], made.inner)
        return made.outer, made.inner

    def fuse(self, *axes: Axis) -> Axis:
        """Makes one loop of adjacent ones. With none, it adds a loop of one trip::

        for i in range(4):           for i.j.fused in range(32):
            for j in range(8):           i, j = divmod(i.j.fused, 8)
        """
        self._need_loops("fuse")
        places = [self._unmarked(axis, "fuse") for axis in axes]
        if len(axes) == 1:
            return axes[0]
        first = places[0] if places else 0
        if places != list(range(first, first + len(places))):
            raise ScheduleError(f"Only adjacent loops can be fused, outermost first. {self._loops()}")
        if len({axis.kind for axis in axes}) > 1:
            raise ScheduleError(f"A reduction axis cannot be fused with a spatial one. {self._loops()}")
        for axis in axes:
            if varies(axis.extent):
                raise ScheduleError(f"{axis.name!r} cannot be fused: its length `{axis.extent}` varies.")
        made = relations.fuse(axes)
        self.relations.append(made)
        self.leaf_iter_vars[first : first + len(places)] = [made.fused]
        self._move_producers(axes, made.fused)
        return made.fused

    def reorder(self, *axes: Axis) -> None:
        """Puts these loops in this order, in the places that they held among them::

        for i in range(4):           for j in range(8):
            for j in range(8):           for i in range(4):
        """
        places = [self._place(axis, "reorder") for axis in axes]
        if len(set(places)) != len(places):
            raise ScheduleError(f"reorder is given one loop twice: {list(axes)}.")
        order = list(self.leaf_iter_vars)
        for place, axis in zip(sorted(places), axes, strict=True):
            order[place] = axis
        before, after = ([id(a) for a in way if a.kind == "reduce"] for way in (self.leaf_iter_vars, order))
        if before != after and self.op.reduction is None:
            raise ScheduleError(f"The order of {self.op.name!r}'s writes would change. {self._loops()}")
        self.leaf_iter_vars = order

    def tile(
        self, x_parent: Axis, y_parent: Axis, x_factor: Size, y_factor: Size
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Splits two loops, and orders the four as it returns them::

        for i in range(64):          for i.outer in range(8):
            for j in range(64):          for j.outer in range(4):
                                             for i.inner in range(8):
                                                 for j.inner in range(16):
        """
        if self._unmarked(x_parent, "tile") == self._unmarked(y_parent, "tile"):
            raise ScheduleError(f"tile needs two different loops. {self._loops()}")
        before = list(self.leaf_iter_vars), list(self.relations)
        attachments = [(producer, producer.attachment) for producer in self.producers]
        x_factor, y_factor = _split_count(x_parent, x_factor), _split_count(y_parent, y_factor)
        x_outer, x_inner = self.split(x_parent, x_factor)
        y_outer, y_inner = self.split(y_parent, y_factor)
        try:
            self.reorder(x_outer, y_outer, x_inner, y_inner)
        except ScheduleError:
            self.leaf_iter_vars, self.relations = before
            for producer, attachment in attachments:
                producer.attachment = attachment
            raise
        return x_outer, y_outer, x_inner, y_inner

    def parallel(self, var: Axis) -> None:
        """Shares the loop's trips among the CPU's threads: ``for i in parallel(64)``."""
        self._mark(var, "parallel", "parallel")

    def vectorize(self, var: Axis) -> None:
        """Runs the loop, of any length, in vectors of the machine's width: ``for j in vectorized(64)``.

        On a target with no explicit vectors, a short loop is unrolled instead.
        """
        for other, mark in self.marks.items():
            if mark == "vectorized" and other is not var:
                raise ScheduleError(f"{other.name!r} is vectorized already, and a stage has one such loop.")
        self._mark(var, "vectorize", "vectorized")

    def unroll(self, var: Axis) -> None:
        """Repeats the body once for each trip of a loop of constant length: ``for k in unrolled(4)``."""
        self._place(var, "unroll")
        if self.is_output or var.kind == "reduce":  # Attaching any other would shorten its loops.
            check_unrolling(var, var.extent)
        self._mark(var, "unroll", "unrolled")

    def bind(self, ivar: Axis, thread_ivar: ThreadAxis) -> None:
        """Gives each trip to one of a GPU's blocks or threads: ``for i in threadIdx.x(256)``.

        The threads that share a reduction axis join their results, through a warp or shared memory.
        """
        if not isinstance(thread_ivar, ThreadAxis):
            raise ScheduleError(f"bind takes a te.thread_axis(...), not {thread_ivar!r}.")
        for other, mark in self.marks.items():
            if mark == thread_ivar.tag and other is not ivar:
                raise ScheduleError(f"{mark} is bound to {other.name!r} already. Fuse the loops first.")
        self._mark(ivar, "bind", thread_ivar.tag)

    def spread(self, var: Axis) -> None:
        """Gives each trip of the innermost loop, of a reduction, an accumulator of its own, in vectors::

        for k.outer in range(8):         for k.outer in range(8):
            for k.inner in range(16):        for k.inner in vectorized(16): totals[k.inner] += x[...]
                total += x[...]          total = the sum of totals
        """
        is_innermost = self._unmarked(var, "spread") == len(self.leaf_iter_vars) - 1
        if not is_innermost or self.op.reduction is None or var.kind != "reduce":
            raise ScheduleError(
                f"spread takes the innermost loop, which must be of a reduction. {self._loops()}"
            )
        if not isinstance(var.extent, Const) or var.extent.value > MAX_UNROLL:
            raise ScheduleError(
                f"spread takes a loop of at most {MAX_UNROLL} trips. Split {var.name!r} first."
            )
        self.marks[var] = "spread"

    def tensorize(self, var: Axis, tensor_intrin: Intrinsic) -> None:
        """Calls an intrinsic in place of the loops from `var` in, which must mean the same. Edges keep the loops::

        for i in range(4):
            for k in range(8):               gemv(&total[0], &a[...], &x[...])
                total[i] += a[...] * x[...]
        """
        self._unmarked(var, "tensorize")
        if not isinstance(tensor_intrin, Intrinsic):
            raise ScheduleError(f"tensorize takes a te.intrinsic(...), not {tensor_intrin!r}.")
        self.tensorized = var, tensor_intrin

    def write_kernels(
        self, writer: Callable[[Any], None], inside: Sequence["Stage"] = (), *, when: Expr | None = None
    ) -> None:
        """Has `writer` write its kernels statement by statement, with a `schedules.loops.StageBuilder`.

        It is for what no directive expresses, and nothing checks it. The stages `inside` are never stored: the
        kernels compute those too. Given `when`, a condition on the sizes, the stage's own loops run where it fails.
        """
        self._need_loops("write")
        self.writer, self.written_when = (writer, Target.current()), when
        for stage in inside:
            stage.compute_at(self, self.leaf_iter_vars[0] if self.leaf_iter_vars else self.fuse())

    def compute_at(self, parent: "Stage", scope: Axis) -> None:
        """Computes, in each trip of a loop of `parent`, just the region that is read there::

        for i in range(10): b[i] = a[i] * 2       for i in range(8):
        for i in range(8):                            for r in range(3): b[r] = a[i + r] * 2
            c[i] = b[i] + b[i + 2]                    c[i] = b[0] + b[2]
        """
        if not isinstance(parent, Stage):
            raise ScheduleError(f"compute_at takes a stage, schedule[tensor], not {parent!r}.")
        if type(self.op) is not ComputeOp or self.is_output:
            other = "an input, an extern, or a part of a scan or a scatter"
            reason = "an output of the schedule" if self.is_output else other
            raise ScheduleError(f"{self.op.name!r} cannot be attached: it is {reason}.")
        parent._place(scope, "attach at")
        self.compute_root()
        self.attachment = parent, scope
        parent.producers.append(self)

    def set_scope(self, scope: str) -> None:
        """Once attached, ``"shared"`` covers what all of a block's threads read, and ``"local"`` what one does."""
        if scope not in SCOPES:
            raise ScheduleError(f"There is no scope {scope!r}. {close_names(str(scope), SCOPES)}")
        self.scope = scope

    def storage_align(self, axis: Axis, factor: int, offset: int) -> None:
        """Pads an attached stage's buffer, until the stride of `axis` leaves `offset` when divided by `factor`::

        shared tile[32, 32]              shared tile[32, 32], strides (33, 1)
        """
        self._need_loops("storage_align")
        place = next((at for at, own in enumerate(self.op.axis) if own is axis), None)
        are_whole = all(isinstance(number, int | np.integer) for number in (factor, offset))
        if place is None or not (are_whole and 0 <= offset < factor):
            names = ", ".join(own.name for own in self.op.axis)
            raise ScheduleError(
                f"storage_align takes an axis of {self.op.name!r} ({names}), and 0 <= offset < factor."
            )
        self.alignments[place] = int(factor), int(offset)

    def double_buffer(self) -> None:
        """Fills the next trip's region while this trip's is read, which on a GPU also saves a barrier::

        for k in range(8):               fill(tile[0], 0)
            fill(tile, k)                for k in range(8):
            use(tile)                        if k < 7: fill(tile[(k + 1) % 2], k + 1)
                                             use(tile[k % 2])
        """
        self._need_loops("double_buffer")
        self.is_double_buffered = True

    def slide(self) -> None:
        """Keeps an attached stage's region from one trip to the next, and computes only what is new in it::

        for i in range(8):                            for i in range(8):
            for r in range(3): b[r] = f(i + r)            for r in range(2 if i else 0, 3): b[(i + r) % 3] = f(i + r)
            c[i] = b[0] + b[2]                            c[i] = b[i % 3] + b[(i + 2) % 3]

        The region must move forward along one axis that has no directive. Any other is computed in each trip.
        """
        self._need_loops("slide")
        self.slides = True

    def prefetch(self, tensor: Tensor, var: Axis, position: Expr) -> None:
        """Has each trip of `var` ask the CPU's cache for the element at a flat `position` of a stored tensor.

        `position` is in terms of the stage's own axes, and may lie outside the tensor.
        """
        self._place(var, "prefetch in")
        self.prefetches[var] = tensor, as_index(position, "The position of a prefetch")

    def set_store_predicate(self, predicate: object) -> None:
        """TVM needs this after a cross-thread reduction. Here the first thread always stores, so it does nothing."""

    def compute_inline(self) -> None:
        """Computes each element where it is read, and stores nothing::

        for i in range(8): b[i] = a[i] + 1
        for i in range(8): c[i] = b[i] * 2        for i in range(8): c[i] = (a[i] + 1) * 2
        """
        if (reason := self.inlining_obstacle()) is not None:
            raise ScheduleError(f"{self.op.name!r} cannot be inlined: {reason}.")
        self.compute_root()
        self.is_inlined = True

    def compute_root(self) -> None:
        """Computes the whole tensor, in a kernel of its own, before its readers. That is the default."""
        if self.attachment is not None:
            self.attachment[0].producers.remove(self)
        self.is_inlined, self.attachment, self.known_spans = False, None, {}

    def inlining_obstacle(self) -> str | None:
        """Why it cannot be inlined; None if it can."""
        if not isinstance(self.op, ComputeOp):
            return "it is not a te.compute"
        if self.is_output:
            return "it is an output of the schedule"
        if self.op.reduction is not None:
            return "it is a reduction, which would be repeated for each element that is read"
        if isinstance(self.op, WriteOp) and not self.op.is_intermediate:
            return "it writes the result of a scan or a scatter"
        return None

    def refuse(self, schedule: str, reason: str, advice: str) -> None:
        """Records that it nearly has the structure for a faster `schedule`, for `explain` and a module's report::

        stage.refuse("tiling", "the range of 'k' comes from data", "Give it a fixed range, and use where=.")
        """
        self.refusals[schedule] = Refusal(self.origin_op.name, schedule, reason, advice)

    def __repr__(self) -> str:
        return f"Stage({self.op.name!r})"

    def _move_producers(self, axes: Sequence[Axis], new: Axis) -> None:
        for producer in self.producers:
            if producer.attachment is not None and producer.attachment[1] in set(axes):
                producer.attachment = self, new

    def _loops(self) -> str:
        return f"The loops of {self.op.name!r} are {', '.join(axis.name for axis in self.leaf_iter_vars) or 'none'}."

    def _need_loops(self, directive: str) -> None:
        if not isinstance(self.op, ComputeOp):
            raise ScheduleError(f"{self.op.name!r} is not a te.compute, so it has no loops to {directive}.")

    def _place(self, axis: Axis, directive: str) -> int:
        self._need_loops(directive)
        if not isinstance(axis, Axis):
            hint = " Spread several with *." if isinstance(axis, tuple | list) else ""
            raise ScheduleError(f"{directive} takes loops, not {type(axis).__name__}.{hint} {self._loops()}")
        for place, leaf in enumerate(self.leaf_iter_vars):
            if leaf is axis:
                return place
        raise ScheduleError(
            f"Cannot {directive} {axis!r}: it is another stage's, or has been split or fused. {self._loops()}"
        )

    def _unmarked(self, axis: Axis, directive: str) -> int:
        place = self._place(axis, directive)
        if axis in self.marks or (self.tensorized and self.tensorized[0] is axis):
            raise ScheduleError(
                f"Cannot {directive} {axis.name!r}: it is {self.marks.get(axis, 'tensorized')} already."
            )
        return place

    def _mark(self, axis: Axis, directive: str, mark: str) -> None:
        self._place(axis, directive)
        if self.marks.get(axis) == mark:
            return
        self._unmarked(axis, directive)
        is_joined = mark.startswith("threadIdx") and self.op.reduction is not None
        if axis.kind == "reduce" and directive != "unroll" and not is_joined:
            if self.op.reduction is None:
                raise ScheduleError(
                    f"{directive} cannot take {axis.name!r}: its trips may write to one place in "
                    f"{self.op.name!r}, so they are taken in order."
                )
            raise ScheduleError(
                f"{directive} cannot take {axis.name!r}, a reduction axis of {self.op.name!r}: its trips would "
                "race. Use schedule.rfactor(tensor, axis) to make a spatial axis of it first."
            )
        self.marks[axis] = mark


def with_producers(stage: Stage) -> list[Stage]:
    """The stage, and all that run inside its loops."""
    return [stage, *(member for producer in stage.producers for member in with_producers(producer))]


def check_unrolling(axis: Axis, extent: Expr) -> None:
    if not isinstance(extent, Const) or extent.value > MAX_UNROLL:
        raise ScheduleError(
            f"{axis.name!r} has `{extent}` trips, and only a constant number up to {MAX_UNROLL} can be "
            "unrolled. Split it, and unroll the inner loop."
        )


def _split_count(axis: Axis, given: object) -> Expr:
    count = as_index(given, "The factor of a split")
    if varies(count) or (isinstance(count, Const) and count.value < 1):
        raise ScheduleError(f"{axis.name!r} cannot be split by `{count}`: use a size of at least 1.")
    return count

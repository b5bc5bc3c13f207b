"""How a GPU arranges one stage: neighbouring threads on neighbouring elements, and a few elements each."""

from schedules import te
from schedules.analysis import access_pattern, trip_count
from targets import facts
from targets.gpu import transpose
from targets.gpu.tiling import WARP, cores, power_of_two
from targets.gpu.wide_access import WIDEST, itemsize, widest_run

_THREADS = 256
_ENOUGH_BLOCKS = 1024
_COSTLIEST_UNROLLED = 300


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    stage = s[out]
    pattern = access_pattern(s, stage)
    axes = pattern.in_memory_order(stage.op.axis)
    if len(stage.leaf_iter_vars) != len(axes) + len(stage.op.reduce_axis) or stage.is_arranged:
        return
    is_light = not stage.op.reduce_axis and pattern.cost <= _COSTLIEST_UNROLLED
    if is_light and transpose.arrange(s, stage):
        return
    if axes:
        stage.reorder(*axes)
    count, varies = trip_count(axes), any(axis.extent.variables for axis in axes)
    is_large = is_light and (count >= _ENOUGH_BLOCKS * _THREADS or varies)
    threads = min(_THREADS // 2 if varies else max(power_of_two(count // cores()), WARP), _THREADS)
    threads = min(threads, facts().max_num_threads)
    *_, inner = pattern.runs(axes) or [[]]
    if is_large and stage.op.time is None and (run := widest_run(s, stage, inner)) > 1:
        runs, lane = stage.split(stage.fuse(*inner), run, exact=True)
        blocks, thread = stage.split(stage.fuse(*axes[: -len(inner)], runs), threads)
        stage.unroll(lane)
    else:
        blocks, thread = stage.split(stage.fuse(*axes), threads)
        if is_large:  # So many bytes in flight keep the memory busy.
            blocks, element = stage.split(blocks, min(max(WIDEST // itemsize(out.dtype), 2), 8))
            stage.reorder(blocks, thread, element)
            stage.unroll(element)
    stage.bind(blocks, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))

"""How a GPU arranges one stage: neighbouring threads on neighbouring elements, and a few elements each."""

from schedules import dtypes, te
from schedules.analysis import access_pattern, trip_count
from targets import facts

_THREADS = 256
_BYTES_A_THREAD = 16  # So many in flight keep the memory busy.
_SECTOR = 32  # The bytes that memory serves at once.
_ENOUGH_BLOCKS = 1024
_COSTLIEST_UNROLLED = 300


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    stage = s[out]
    pattern = access_pattern(s, stage)
    axes = pattern.in_memory_order(stage.op.axis)
    if len(stage.leaf_iter_vars) != len(axes) + len(stage.op.reduce_axis) or stage.is_arranged:
        return
    if axes:
        stage.reorder(*axes)
    threads, size = min(_THREADS, facts().max_num_threads), dtypes.bits(out.dtype) // 8
    is_light = not stage.op.reduce_axis and pattern.cost <= _COSTLIEST_UNROLLED
    is_large = trip_count(axes) >= _ENOUGH_BLOCKS * threads or any(axis.extent.variables for axis in axes)
    across = pattern.crossing(axes[-1], axes[:-1]) if is_light and is_large and axes else None
    if across is not None:
        # A thread takes a whole sector of the transposed input, so that none is fetched twice.
        rows, element = stage.split(across, min(_SECTOR // size, 8))
        axes = [rows if axis is across else axis for axis in axes]
        stage.reorder(*axes, element)
        stage.unroll(element)
    blocks, thread = stage.split(stage.fuse(*axes), threads)
    if across is None and is_light and is_large:
        blocks, element = stage.split(blocks, min(max(_BYTES_A_THREAD // size, 2), 8))
        stage.reorder(blocks, thread, element)
        stage.unroll(element)
    stage.bind(blocks, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))

"""How a GPU arranges a scan: a thread takes a column through all steps, or one part of a long total."""

from genericfunc import GenericFunc
from schedules import analysis, te

_FEW_COLUMNS = 256
_PARTS, _SHORTEST_PART = 1024, 256


def arrange(s: te.Schedule, out: te.Tensor) -> None:
    scan = analysis.match_scan(s, s[out])
    assert scan is not None
    if (stage := scan.fuse()) is None:
        return
    total = analysis.match_accumulator(s, stage)
    is_long = analysis.may_exceed(scan.time.extent, 16 * _SHORTEST_PART)
    if total is not None and is_long and analysis.trip_count(stage.op.axis) < _FEW_COLUMNS:
        for reduction in total.split(_PARTS, _SHORTEST_PART):
            GenericFunc.get("schedule_reduce_from_existing")(s, reduction.op.output(0))

"""How loops are arranged: the tensor expression language, its schedules, and their lowering."""

from schedules import te  # isort: split

from schedules import analysis, dtypes, loops
from schedules.errors import BoundsError, DefinitionError, ExpressionTypeError, RangeError, ScheduleError
from schedules.generic.hooks import (
    schedule_auto,
    schedule_contraction,
    schedule_contraction_from_existing,
    schedule_extern,
    schedule_injective,
    schedule_injective_from_existing,
    schedule_reduce,
    schedule_reduce_from_existing,
    schedule_scan_from_existing,
    schedule_scatter_from_existing,
    schedule_stencil_from_existing,
)
from schedules.knobs import knob
from schedules.lowering.pipeline import lower

__all__ = [
    "BoundsError",
    "DefinitionError",
    "ExpressionTypeError",
    "RangeError",
    "ScheduleError",
    "analysis",
    "dtypes",
    "knob",
    "loops",
    "lower",
    "schedule_auto",
    "schedule_contraction",
    "schedule_contraction_from_existing",
    "schedule_extern",
    "schedule_injective",
    "schedule_injective_from_existing",
    "schedule_reduce",
    "schedule_reduce_from_existing",
    "schedule_scan_from_existing",
    "schedule_scatter_from_existing",
    "schedule_stencil_from_existing",
    "te",
]

"""How loops are arranged: the tensor expression language, its schedules, and their lowering."""

from schedules import te  # isort: split

from schedules.errors import BoundsError, DefinitionError, ExpressionTypeError, RangeError, ScheduleError
from schedules.generic.auto import schedule_auto
from schedules.generic.extern import schedule_extern
from schedules.generic.injective import schedule_injective, schedule_injective_from_existing
from schedules.lowering.pipeline import lower

__all__ = [
    "BoundsError",
    "DefinitionError",
    "ExpressionTypeError",
    "RangeError",
    "ScheduleError",
    "lower",
    "schedule_auto",
    "schedule_extern",
    "schedule_injective",
    "schedule_injective_from_existing",
    "te",
]

"""Measures an operator's implementations and knobs, and records the fastest."""

from targets.tuning.records import TuningWarning, add_records
from topi.dispatch.autotune import autotune
from topi.tuning.measure import Trial
from topi.tuning.search import Report, tune

__all__ = ["Report", "Trial", "TuningWarning", "add_records", "autotune", "tune"]

"""Measures an operator's implementations and knobs, and records the fastest."""

from targets.tuning.records import TuningWarning, add_records
from topi.dispatch.autotune import autotune
from topi.tuning.report import Report, Trial
from topi.tuning.search import tune

__all__ = ["Report", "Trial", "TuningWarning", "add_records", "autotune", "tune"]

"""Measures the implementations and knobs of an operator or a graph, and records the fastest."""

from targets.tuning.records import TuningWarning, add_records
from topi.dispatch.autotune import autotune
from topi.tuning.api import tune
from topi.tuning.measure import Trial
from topi.tuning.search import Report

__all__ = ["Report", "Trial", "TuningWarning", "add_records", "autotune", "tune"]

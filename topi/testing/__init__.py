"""Holds what a target runs against an operator's definition.

`check` does it for one operator. ``pytest -p topi.testing.suite --target=KIND`` does it for every built-in one.
"""

from topi.testing.api import CheckError, Report, check

__all__ = ["CheckError", "Report", "check"]

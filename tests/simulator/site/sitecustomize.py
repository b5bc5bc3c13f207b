"""Python runs this at its start, if the folder is on PYTHONPATH. It leaves `sys.path` alone."""

import importlib.util
import os
import sys

_tests = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_spec = importlib.util.spec_from_file_location("tests", os.path.join(_tests, "__init__.py"))
sys.modules["tests"] = importlib.util.module_from_spec(_spec)
importlib.import_module("tests.simulator.hooks").install()

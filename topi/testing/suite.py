"""Checks every built-in operator on one target: ``pytest -p topi.testing.suite --target=acme``.

This module is both the tests and the plugin that gives them their options and their table. It has no entry point,
so that no other run of pytest imports it or has its options.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest

import topi
from genericfunc import Error, Target
from genericfunc.explanation import table_lines
from schedules.ir import dtypes
from targets.runtime.arrays import device_for
from topi.core.keys import Filter
from topi.testing import CheckError, check
from topi.testing.cases import Case
from topi.testing.examples import EXAMPLES, Example

pytest_plugins = [__name__]  # For the table, in a run by --pyargs alone.

_STATES = ("native", "falls back", "wrong")
_PROPERTY = "topi.testing"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("topi")
    group.addoption("--target", dest="topi_target", help="the target to check; by default cpu")
    group.addoption(
        "--dtypes",
        dest="topi_dtypes",
        help="such as float16,int8, or all; by default one for each operator, and those that its overrides name",
    )


def pytest_configure(config: pytest.Config) -> None:
    try:
        device_for(_target(config), [])
        _asked_dtypes(config)
    except Error as error:
        raise pytest.UsageError(str(error)) from None
    if config.args_source != config.ArgsSource.ARGS:
        config.args = [__file__]


def _target(config: pytest.Config) -> Target:
    return Target(config.getoption("topi_target", None) or Target.current() or "cpu")


def _asked_dtypes(config: pytest.Config) -> list[str]:
    asked = config.getoption("topi_dtypes", None)
    names = dtypes.STORED if asked == "all" else asked.split(",") if asked else ()
    return [dtypes.named(name.strip()) for name in names]


def _examples(name: str, dtype: str) -> Iterator[Example]:
    """Yields the examples that the definition accepts in this dtype."""
    for example in (blank.of(dtype) for blank in EXAMPLES[name]):
        with contextlib.suppress(Error):
            Case.of(getattr(topi, name), *example).definition  # noqa: B018
            yield example


def _usual_dtypes(name: str, target: Target) -> list[str]:
    first = next(dtype for dtype in ("float32", "int32") if any(_examples(name, dtype)))
    filters = (override.when for chain in getattr(topi, name).candidates(target) for override in chain)
    named = (dtype for condition in filters if isinstance(condition, Filter) for dtype in condition.dtypes)
    return list(dict.fromkeys([first, *named]))


def _rows(config: pytest.Config) -> list[tuple[str, str]]:
    target, asked = _target(config), _asked_dtypes(config)
    rows = ((name, dtype) for name in EXAMPLES for dtype in asked or _usual_dtypes(name, target))
    return [row for row in rows if any(_examples(*row))]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # As a plugin that is also a module of tests, this is called twice for its own test.
    if metafunc.function.__module__ == __name__ and not hasattr(metafunc, "topi_rows"):
        metafunc.topi_rows = rows = _rows(metafunc.config)  # type: ignore[attr-defined]
        metafunc.parametrize(("name", "dtype"), rows)


def test_operator(
    name: str, dtype: str, pytestconfig: pytest.Config, record_property: Callable[[str, object], None]
) -> None:
    native, fallbacks = collections.Counter[str](), collections.Counter[str]()
    try:
        for args, kwargs in _examples(name, dtype):
            report = check(getattr(topi, name), args, target=_target(pytestconfig), **kwargs)
            native.update(report.native)
            fallbacks.update(report.fallbacks)
    except Exception as error:
        chosen = error.chosen if isinstance(error, CheckError) else None
        detail = f"{chosen.name} at {chosen.location}" if chosen else f"{type(error).__name__}, before it ran"
        record_property(_PROPERTY, [name, dtype, "wrong", detail])
        raise
    parts = [f"{what} ({count} inputs)" for what, count in (native + fallbacks).items()]
    record_property(_PROPERTY, [name, dtype, "falls back" if fallbacks else "native", "; ".join(parts)])


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    # From the reports, which reach this process from those of xdist too.
    reports = [*terminalreporter.stats.get("passed", ()), *terminalreporter.stats.get("failed", ())]
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    rows = [row for key, row in properties if key == _PROPERTY]
    if not rows:
        return
    rows.sort(key=lambda row: (_STATES.index(row[2]), row))
    table = [["operator", "dtype", "state", "what ran, or why not"], *rows]
    terminalreporter.section(f"the operators on {_target(config)}")
    for row, line in zip(table, table_lines(table), strict=True):
        terminalreporter.line(line, red=row[2] == "wrong")
    counts = collections.Counter(row[2] for row in rows)
    terminalreporter.line(", ".join(f"{state}: {counts[state]}" for state in _STATES))

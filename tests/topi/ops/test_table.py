"""Holds each row of the files ``table_*.py`` against its oracle, on every target.

By default this is a seeded sample. ``FULL_SWEEP=1`` takes every dtype, in ``SWEEP_DRAWS`` draws each, and
``SWEEP_SEED`` gives other draws.
"""

import collections
import functools
import importlib
import os
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules.ir.dtypes import promote
from tests.conftest import CARD_SIZED_OPENCL
from tests.topi.ops.drawing import LAYOUTS, Draw
from tests.topi.ops.rows import FLOATS

IS_FULL = os.environ.get("FULL_SWEEP", "0") not in ("", "0")
DRAWS = int(os.environ.get("SWEEP_DRAWS", "3")) if IS_FULL else 1
SEED = os.environ.get("SWEEP_SEED", "0")
WRITABLE = [layout for layout in LAYOUTS if layout != "broadcast"]


def named_rows():
    seen = collections.Counter()
    for path in sorted(Path(__file__).parent.glob("table_*.py")):
        for row in importlib.import_module(f"tests.topi.ops.{path.stem}").ROWS:
            name = row.operator.__name__
            seen[name] += 1
            yield name if seen[name] == 1 else f"{name}.{seen[name]}", row


ROWS = dict(named_rows())


def cases():
    for name, row in ROWS.items():
        for kind in ("cpu", "reference", "opencl", "cuda"):
            sample = random.Random(f"{SEED} {name} {kind}")
            if kind == "opencl" and not IS_FULL and sample.random() > 0.25:
                continue
            marks = [getattr(pytest.mark, kind)] if kind in ("opencl", "cuda") else []
            for dtype in row.dtypes if IS_FULL else [sample.choice(row.dtypes)]:
                yield pytest.param(name, kind, dtype, id=f"{name}-{kind}-{dtype}", marks=marks)


def mapped(function, value):
    """`value` with `function` of each array in it."""
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(mapped(function, each) for each in value)
    return function(value) if isinstance(value, np.ndarray) else value


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def expectations(row, args, kwargs):
    """For each output, the oracle's values and the dtype that the operator must give."""
    floats = []

    def for_oracle(array):
        if not (row.accumulates and array.dtype.name in FLOATS):
            return array.copy()
        floats.append(array.dtype.name)
        return array.astype(np.float64, order="C")

    with np.errstate(all="ignore"):
        wanted = row.oracle(*mapped(for_oracle, args), **mapped(for_oracle, kwargs))
    narrow = kwargs.get("dtype") or (functools.reduce(promote, floats) if floats else "float64")
    return [
        (each, np.dtype(narrow) if row.accumulates and each.dtype == np.float64 else each.dtype)
        for each in map(np.asarray, listed(wanted))
    ]


def wrong_places(row, found, wanted):
    if found.dtype.name not in FLOATS:
        return found != wanted
    info = ml_dtypes.finfo(found.dtype)
    found, wanted = found.astype(np.float64), wanted.astype(found.dtype).astype(np.float64)
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    sizes = np.maximum(sizes.max(initial=0) if row.accumulates else sizes, float(info.tiny))
    last_place = np.ldexp(float(info.eps), np.frexp(sizes)[1] - 1)
    is_close = np.abs(found - wanted) <= row.ulps * last_place
    return ~(is_close | (found == wanted) | (np.isnan(found) & np.isnan(wanted)))


def check_results(row, results, expected, call):
    assert len(listed(results)) == len(expected), call
    for found, (wanted, dtype) in zip(listed(results), expected, strict=True):
        assert isinstance(found, np.ndarray), call
        assert (found.dtype, found.shape) == (dtype, wanted.shape), call
        with np.errstate(all="ignore"):
            wrong = wrong_places(row, found, wanted)
        assert not wrong.any(), (
            f"{call} gives {found[wrong][:5]}, not {wanted[wrong][:5]}, at {np.argwhere(wrong)[:5].tolist()}"
        )


def sorts_one_row(name, args, kwargs):
    if name not in ("sort", "argsort"):
        return name == "unique_padded" or (name == "non_max_suppression_padded" and args[1].ndim == 1)
    x, axis = (*args, kwargs.get("axis", -1))[:2]
    return axis is None or x.ndim == 1


def check_path(calls, kind, *, is_sort):
    (call,) = (each for each in calls if hasattr(each, "dispatch_key"))
    assert call.target.kind.name == kind
    assert call.fallback is None, call.fallback
    if kind != "reference":  # There the whole definition is one step of NumPy.
        assert bool(call.externs) == (is_sort and kind == "cuda")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "kind", "dtype"), list(cases()))
def test_an_operator_agrees_with_its_oracle(name, kind, dtype):
    row = ROWS[name]
    for number in range(DRAWS):
        draw = Draw(dtype, f"{SEED} {name} {kind} {dtype} {number}", accumulates=row.accumulates)
        args, kwargs = row.example(draw)
        shown = mapped(lambda each: f"{each.dtype}{list(each.shape)} by {each.strides}", (args, kwargs))
        call, before = f"{name}{shown}", mapped(np.ndarray.tobytes, [args, list(kwargs.values())])
        expected = expectations(row, args, kwargs)
        with Target(CARD_SIZED_OPENCL if kind == "opencl" else kind), topi.fallback("allow"):
            with genericfunc.trace() as calls:
                results = row.operator(*args, **kwargs)
            check_results(row, results, expected, call)
            check_path(calls, kind, is_sort=sorts_one_row(row.operator.__name__, args, kwargs))

            outs = tuple(draw.laid_out(np.full(each.shape, 77).astype(t), WRITABLE) for each, t in expected)
            out = outs if isinstance(results, tuple | list) else outs[0]
            returned = row.operator(*args, **kwargs, out=out)
            assert list(map(id, listed(returned))) == list(map(id, outs))
            check_results(row, out, expected, f"With out=, {call}")
        assert mapped(np.ndarray.tobytes, [args, list(kwargs.values())]) == before, f"{call} changed an input"


def test_every_operator_has_a_row():
    operators = {name for name in topi.__all__ if isinstance(getattr(topi, name), topi.Operator)}
    assert operators - {row.operator.__name__ for row in ROWS.values()} == set()


def test_every_operator_is_exported_under_its_own_name_with_a_docstring():
    for path in Path(topi.__file__).with_name("ops").glob("[a-z]*.py"):
        for name, value in vars(importlib.import_module(f"topi.ops.{path.stem}")).items():
            if (
                isinstance(value, topi.Operator) and value.name != f"{value.__module__}.{name}"
            ):  # Not internal.
                assert name in topi.__all__
                assert getattr(topi, name) is value is genericfunc.GenericFunc.get(f"topi.{name}")
                assert value.__doc__

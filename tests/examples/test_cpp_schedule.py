"""The C++ example, installed and then found by its entry point alone."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KINDS = [
    "cpu",
    pytest.param("opencl", marks=pytest.mark.opencl),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
PRELUDE = """
import sys
import numpy as np
import schedules, targets, topi
from genericfunc import GenericFunc, Target, trace
from schedules import te

def library_copy(ins, outs):
    outs[0][:] = ins[0]

def around_a_library_call(x):
    before = te.compute(x.shape, lambda i: x[i] + 1, name="before")
    copied = te.extern(x.shape, [before], library_copy, name="copied")
    doubled = te.compute(x.shape, lambda i: copied[i] * 2, name="doubled")
    return te.compute(x.shape, lambda i: doubled[i] - 3, name="after")

data = np.arange(1001, dtype="float32")
expected = (data + 1) * 2 - 3
"""


@pytest.fixture
def run(python, installed):
    return lambda source, **environment: python(
        PRELUDE + textwrap.dedent(source), PYTHONPATH=installed("cpp_schedule"), **environment
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_reaches_the_cpp_schedule_which_reaches_the_back_ends_python(run, kind):
    assert run(f"""
        Target({kind!r})
        print("cpp_schedule" in sys.modules)
        with Target("{kind} -device=cpp"):
            print(np.array_equal(topi.operator(around_a_library_call)(data), expected))
            with trace() as calls:
                schedules.schedule_auto(around_a_library_call(te.placeholder((8,))))
        for call in calls[1:]:
            print(call.name, call.key, call.implementation.__module__)
    """) == [
        "False",
        "True",
        "schedule_extern cpp cpp_schedule",
        *2
        * ["schedule_injective_from_existing " + ("cpu targets.cpu" if kind == "cpu" else "gpu targets.gpu")],
    ]


@pytest.mark.parametrize(
    ("kind", "pure"), [("cpu", "1"), pytest.param("opencl", "0", marks=pytest.mark.opencl)]
)
def test_the_cpp_schedule_reaches_a_users_python_override(run, kind, pure):
    script = f"""
        import cpp_schedule
        hook = GenericFunc.get("schedule_injective_from_existing")
        seen = []

        @hook.register({kind!r})
        def mine(s, out):
            seen.append((s, out))
            return hook.resolve(after=mine)(s, out)

        x, result = te.placeholder(data.shape), np.empty_like(data)
        y = around_a_library_call(x)
        with Target({kind!r}):
            s = cpp_schedule.schedule_extern(y)
            targets.build(s, [x, y])(data, result)
        print([out.name for _, out in seen], seen[-1][0] is s, seen[-1][1] is y, np.array_equal(result, expected))
    """
    assert run(script, GENERICFUNC_PURE_PYTHON=pure) == ["['before', 'after'] True True True"]


def test_explain_shows_the_line_of_cpp(run):
    (location,) = run(
        "with Target('cpu -device=cpp'): print(schedules.schedule_extern.explain().chosen.location)"
    )
    line = int(re.fullmatch(r"cpp_schedule\.cpp:(\d+) \(cpp_schedule\)", location)[1])
    source = (ROOT / "examples/cpp_schedule/cpp_schedule.cpp").read_text().splitlines()
    assert "schedule_extern_in_cpp" in source[line - 1]


def test_the_manual_quotes_the_example_as_it_is():
    source = (ROOT / "examples/cpp_schedule/cpp_schedule.cpp").read_text()
    first_block = re.search(
        r"^```cpp\n(.*?)^```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL | re.MULTILINE
    )
    assert first_block[1] in source

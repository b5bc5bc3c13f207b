"""Runs ONNX's node cases, which come from the installed package, on one target.

Each must pass, except that those in ``onnx_refused.txt`` must be refused as unsupported. Else the status is 1.
"""

import argparse
import collections
import concurrent.futures
import copy
import functools
import multiprocessing
import random
import re
import sys
import traceback
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.reference

import topi
from topi.core.pytree import leaves_like
from topi.onnx import backend
from topi.onnx.registry import converted
from topi.onnx.schemas import has_body

REFUSED = Path(__file__).with_name("onnx_refused.txt")
# Releases of onnx before 1.24 store answers for these that it has since corrected, so they are left out.
CORRECTED = re.compile(
    "adam_multiple|attention_.*(gqa|qk_matmul_(bias|softcap))|averagepool_3d_dilations_large|l2normalization_axis_0"
    "|maxunpool_export_with_output_shape|qlinearmatmul_.D_int8|resize_downsample_scales_.*_align_corners"
    "|rotary_embedding_.*rotary_dim"
)
DISPUTED = {
    name: lambda x, *_: (lambda y: np.stack([y.real, y.imag], -1))(
        np.fft.ifft(x.astype(float) @ [1, 1j], axis=1)
    )
    for name in ("test_dft_inverse", "test_dft_inverse_opset19")
}
"""These store their author's float32 rounding, 1.9e-7, where the answer is 0, and allow an error of 1e-7. They are
held against these formulas in float64 instead, and never count as passes."""
DRAWN = re.compile("test_bernoulli|test_training_dropout(?!_zero_ratio)")
"""These store what NumPy's generator drew, which no other draws. They are held against the distribution that ONNX's
reference gives instead, and never count as passes."""
COPIES = 4000
PAGE = """\
# ONNX's operators

`make onnx` writes this page. {summary}

Not supported: {absent}.

The column "Calls" lists the `topi` operators that the converter records for ONNX's own test cases. An override
of one of them applies to that ONNX operator too. A name in parentheses is an internal operator, which has no
public equivalent. The column is empty if the result is known while the model loads, or if no case runs.

| Operator | Through | Calls | Cases that pass |
| --- | --- | --- | --- |
{rows}
"""


@functools.cache
def cases():
    # Older releases of onnx also ship them as files, for which their loader gives only the paths.
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    is_corrected = onnx.defs.onnx_opset_version() >= 29
    return {case.name: case for case in found if is_corrected or not CORRECTED.search(case.name)}


@functools.cache
def pinned_refusals():
    return frozenset(REFUSED.read_text().split())


def sample(names, count, target):
    """The same each time, and another for each target."""
    return sorted(random.Random(target).sample(sorted(names), min(count, len(names))))


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, target):
    """Raises `unittest.SkipTest` for a refusal. The tolerances are the case's own, as ONNX's runner applies them."""
    prepared = backend.prepare(case.model, target=target)
    for inputs, expected in case.data_sets:
        outputs = prepared.run(list(inputs))
        if case.name in DISPUTED:
            expected = [DISPUTED[case.name](*inputs).astype(expected[0].dtype)]
        for ours, theirs in zip(
            leaves_like(expected, outputs), map(array, leaves_like(expected, expected)), strict=True
        ):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (
                f"{ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
            )
            if DRAWN.match(case.name):
                continue
            if ours.dtype.kind in "iub":
                np.testing.assert_array_equal(ours, theirs)
            else:
                rtol = max(case.rtol, 2**-6) if ours.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    ours.astype(float), theirs.astype(float), rtol=rtol, atol=case.atol
                )


def check_distribution(case, target):
    """On many copies of the first input, each element's mean and mean square must be the reference's."""
    model, (first, *others) = copy.deepcopy(case.model), map(array, case.data_sets[0][0])
    for value in model.graph.input[0], *model.graph.output:
        value.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=COPIES))
    inputs = dict(
        zip((value.name for value in model.graph.input), [np.stack([first] * COPIES), *others], strict=True)
    )
    expected = onnx.reference.ReferenceEvaluator(model).run(None, inputs)
    for pair in zip(backend.prepare(model, target=target).run(inputs), expected, strict=True):
        for power in 1, 2:
            ours, theirs = (each.astype(float) ** power for each in pair)
            error = np.sqrt((ours.var(0) + theirs.var(0)) / COPIES)
            assert (abs(ours.mean(0) - theirs.mean(0)) <= 6 * error).all(), "it has another distribution"


def outcome(name, target, verbose=False):
    """``passed``, ``fell back``, ``disputed``, ``drawn``, ``refused`` or ``failed``, and the cause."""
    try:
        with warnings.catch_warnings(record=True) as caught, topi.fallback("warn"):
            warnings.simplefilter("always", topi.FallbackWarning)
            check(cases()[name], target)
            if DRAWN.match(name):
                check_distribution(cases()[name], target)
    except unittest.SkipTest as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", traceback.format_exc() if verbose else " ".join(
            f"{type(error).__name__}: {error}".split()
        )[:300]
    fallbacks = [str(warning.message) for warning in caught if warning.category is topi.FallbackWarning]
    if name in DISPUTED:
        return "disputed", "its stored answer is off"
    if DRAWN.match(name):
        return "drawn", "it stores NumPy's random numbers"
    return ("fell back", fallbacks[0]) if fallbacks else ("passed", "")


def held_to_the_list(name, kind, cause):
    """An outcome, as a failure if the list of refusals says otherwise."""
    if kind == "failed" or (kind == "refused") == (name in pinned_refusals()):
        return kind, cause
    if kind == "refused":
        return "failed", f"it is refused, and is not in {REFUSED.name}: {cause}"
    return "failed", f"it is no longer refused. Take it out of {REFUSED.name}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--sample", type=int, metavar="N", help="run only so many, the same each time")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks, and why cases are refused")
    parser.add_argument("--table", type=Path, help="write the table of operators to this file")
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.pattern, name)]
    if not names:
        parser.error(f"no case's name matches {options.pattern!r}")
    if options.sample:
        names = sample(names, options.sample, options.target)
    run, results = functools.partial(outcome, target=options.target, verbose=options.verbose), {}
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        found = pool.map(run, names, chunksize=8) if options.jobs > 1 else map(run, names)
        for name, result in zip(names, found, strict=True):
            kind, cause = held_to_the_list(name, *result)
            results[name] = kind
            if kind == "failed" or (options.verbose and kind != "passed"):
                print(f"{name} {kind}: {cause}", flush=True)
    counts = collections.Counter(results.values())
    summary = (
        f"Of {len(names):,} node cases in onnx {onnx.__version__}, on `{options.target}`: "
        f"{counts['passed'] + counts['fell back']:,} pass ({counts['passed']:,} with no fallback), "
        f"{counts['refused']:,} are refused as unsupported, and {counts['failed']:,} fail. "
        f"{counts['disputed']} inverse DFTs agree with float64, and not with the rounding error that their cases store."
        f" {counts['drawn']} cases store NumPy's random numbers, and agree with them in distribution only."
    )
    print(summary)
    if options.table:
        options.table.write_text(table(results, summary))
    return 1 if counts["failed"] else 0


@functools.cache
def cases_by_operator():
    """The names of each operator's cases. An expanded case counts for the operator that it was expanded from."""
    names = collections.defaultdict(list)
    for name, case in cases().items():
        node = cases().get(re.sub(r"_expanded(_ver\d+)?$", "", name), case).model.graph.node[-1]
        names[f"{node.domain}.{node.op_type}".lstrip(".")].append(name)
    return names


def operators_recorded(case):
    """The operators in a case's graph. Inputs become constants, from the last, until no shape depends on data."""
    model = copy.deepcopy(case.model)
    inputs = list(zip(model.graph.input, case.data_sets[0][0], strict=True))
    while ((graph := topi.onnx.load(model)).deferral or graph.produced) and inputs:
        declared, value = inputs.pop()
        if not declared.type.HasField("tensor_type"):
            continue
        model.graph.initializer.append(onnx.numpy_helper.from_array(array(value), declared.name))
    return {node.operator for node in graph.nodes if not node.control}


def convertible_cases(op_type):
    names = (name for name in cases_by_operator()[op_type] if "_expanded" not in name)
    return [cases()[name] for name in names if name not in pinned_refusals()]


def calls_of(op_type):
    """What the converter records for this operator's cases. Internal operators come last, in parentheses."""
    recorded = set().union(*map(operators_recorded, convertible_cases(op_type)))
    public = {operator for operator in recorded if re.fullmatch(r"topi\.(random\.)?\w+", operator.name)}
    names = [f"`{name}`" for name in sorted(operator.name.removeprefix("topi.") for operator in public)]
    return ", ".join([*names, *sorted({f"({operator.__name__})" for operator in recorded - public})])


def table(results, summary):
    rows, absent = [], []
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: (schema.domain, schema.name)):
        has_converter = (schema.domain, schema.name) in converted()
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        if has_converter or has_body(schema):
            kinds = [results[case] for case in cases_by_operator()[name] if case in results]
            passed = sum(kind in ("passed", "fell back") for kind in kinds)
            way = "a converter" if has_converter else "its function body"
            rows.append(f"| {name} | {way} | {calls_of(name)} | {passed} of {len(kinds)} |")
        else:
            absent.append(name)
    return PAGE.format(summary=summary, absent=", ".join(absent), rows="\n".join(rows))


if __name__ == "__main__":
    sys.exit(main())

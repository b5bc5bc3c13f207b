"""Counts each launch on a simulated H100: its resources, and one block's sectors and bank conflicts."""

import argparse
import collections
import math
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np

import targets
import topi
from benchmarks.zoo import UNTRAINED
from tests import simulator
from topi.dispatch.variants import afresh

MOST_RATIO = 1.1
BYTES_FOR_A_BLOCK = 4096
"""A launch has work for as many blocks as would each move this much."""
TENSOR_CORES = ("mma", "ldmatrix", "cp.async")
N = 8192


@attrs.frozen
class Case:
    prepare: Callable[[], Callable[[], object]]
    """Makes the arrays, and gives the call."""
    instructions: Sequence[str] = ()
    """Those that it should use."""
    score_bytes: int = 0
    """Of an attention's scores, which should not be stored."""
    is_whole: bool = False
    """Whether every block must run, because some launches make the addresses of others."""
    is_model: bool = False


def random(shape, dtype):
    import cupy

    some = np.random.default_rng(0).standard_normal(min(math.prod(shape), 1_000_003))
    return cupy.asarray(np.resize((some * 30 if dtype == "int8" else some).astype(dtype), shape))


def on(function, *shapes, dtype="float32", **options):
    def prepare():
        arrays = [random(shape, dtype) for shape in shapes]
        return lambda: function(*arrays, **options)

    return prepare


def scatter_add(shape, count, dtype="float32"):
    """Of floats at random places; of integers, it is a histogram."""

    def prepare():
        import cupy

        indices = cupy.asarray(np.random.default_rng(0).integers(0, shape[0], (count, *shape[1:])))
        x, values = cupy.zeros(shape, dtype), random(indices.shape, dtype) if dtype == "float32" else 1
        return lambda: topi.scatter(x, indices, values, reduce="sum")

    return Case(prepare, is_whole=True)


def model(path: Callable[[], Path], inputs: Callable[[], dict[str, np.ndarray]]) -> Case:
    def prepare():
        import cupy

        module = topi.compile(topi.onnx.load(path()), "cuda")
        arrays = {name: cupy.asarray(array) for name, array in inputs().items()}
        return lambda: module(**arrays)

    return Case(prepare, is_model=True)


def ones_for(path: Path, size: int) -> dict[str, np.ndarray]:
    """A symbolic size is 1 on the first axis, and `size` on any other."""
    import onnx

    graph, arrays = onnx.load(path, load_external_data=False).graph, {}
    weights = {weight.name for weight in graph.initializer}
    for port in (port for port in graph.input if port.name not in weights):
        tensor = port.type.tensor_type
        shape = [axis.dim_value or (size if at else 1) for at, axis in enumerate(tensor.shape.dim)]
        arrays[port.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return arrays


def of_floats(dtype: str) -> dict[str, Case]:
    used, heads, attend = (
        TENSOR_CORES * (dtype == "float16"),
        (8, 12, 1024, 64),
        topi.scaled_dot_product_attention,
    )
    scores = math.prod(heads[:3]) * heads[2] * np.dtype(dtype).itemsize
    return {
        "add": Case(on(topi.add, (N, N), (N, N), dtype=dtype)),
        "softmax": Case(on(topi.softmax, (N, N), dtype=dtype)),
        "matmul": Case(on(topi.matmul, (1024, 1024), (1024, 1024), dtype=dtype), used),
        "matmul4k": Case(on(topi.matmul, (4096, 4096), (4096, 4096), dtype=dtype), used),
        "gemv": Case(on(topi.linear, (1, 4096), (4096, 4096), dtype=dtype)),
        "skinny": Case(on(topi.matmul, (16, 4096), (4096, 4096), dtype=dtype), used),
        "deep": Case(on(topi.matmul, (64, 16384), (16384, 64), dtype=dtype), used),
        "conv": Case(on(topi.conv2d, (32, 128, 28, 28), (128, 128, 3, 3), dtype=dtype, padding=1), used),
        "attention": Case(on(attend, *[heads] * 3, dtype=dtype), used, scores),
        "causal_attention": Case(on(attend, *[heads] * 3, dtype=dtype, is_causal=True), used, scores),
        "one_query_attention": Case(on(attend, (1, 32, 1, 128), *[(1, 32, 4096, 128)] * 2, dtype=dtype)),
    }


CASES = {
    **of_floats("float32"),
    **{f"{name}_f16": case for name, case in of_floats("float16").items()},
    "layer_norm": Case(on(lambda x, w, b: topi.layer_norm(x, (1024,), w, b), (N, 1024), (1024,), (1024,))),
    "sum": Case(on(topi.sum, (N, N))),
    "column_sum": Case(on(topi.sum, (N, N), axis=0)),
    "transpose": Case(on(lambda x, out: topi.negative(x.T, out=out), (N, N), (N, N))),
    "matmul_i8": Case(
        on(lambda a, b: topi.matmul(a, b, dtype="int32"), (1024, 1024), (1024, 1024), dtype="int8"),
        TENSOR_CORES,
    ),
    "cumsum": Case(on(topi.cumulative_sum, (1 << 20,)), is_whole=True),
    "row_cumsum": Case(on(topi.cumulative_sum, (4096, 4096), axis=1)),
    "short_cumsum": Case(on(topi.cumulative_sum, (1 << 18, 64), axis=1)),
    "column_cumsum": Case(on(topi.cumulative_sum, (4096, 4096), axis=0)),
    "scatter_add": scatter_add((1 << 16,), 1 << 20),
    "row_scatter_add": scatter_add((1 << 14, 128), 1 << 13),
    "histogram": scatter_add((256,), 1 << 20, "int32"),
    "row_sort": Case(on(topi.sort, (256, 2048)), is_whole=True),
    "long_argsort": Case(on(topi.argsort, (1, 1 << 20)), is_whole=True),
    "long_topk": Case(on(topi.topk, (1 << 20,), k=50), is_whole=True),
    "row_topk": Case(on(topi.topk, (256, 2048), k=8), is_whole=True),
    **{name: model(each.path, each.inputs) for name, each in UNTRAINED.items()},
}


def _joined(separator: str, things) -> str:
    return separator.join(map(str, things))


def described(launch) -> str:
    grid, block = (
        _joined("x", sizes).removesuffix("x1").removesuffix("x1") for sizes in (launch.grid, launch.block)
    )
    parts = (launch.resources, launch.occupancy or "", " ".join(sorted(launch.instructions)))
    traffic = ", ".join(
        f"{kind} {_joined('/', sorted(each.widths))} B {each.ratio:.2f}"
        for kind, each in launch.traffic.items()
    )
    return (
        f"{launch.name[:60]} <<<{grid}, {block}>>> {_joined('; ', filter(str, parts))}\n"
        f"      sectors {launch.sectors.ratio:.2f} x, passes {launch.passes.ratio:.2f} x: {traffic}"
    )


def misses(case: Case, launches, made_bytes: int, warm_calls) -> Iterator[str]:
    """The floors that it is below."""
    enough = targets.facts("cuda").cores // 2
    tests = {
        f"fewer than {enough} blocks": lambda each: (
            each.blocks < enough <= each.blocks * each.sectors.least * 32 // BYTES_FOR_A_BLOCK
        ),
        f"sectors above {MOST_RATIO} x": lambda each: each.sectors.ratio > MOST_RATIO,
        f"passes above {MOST_RATIO} x": lambda each: each.passes.ratio > MOST_RATIO,
        "spills or stack": lambda each: bool(each.resources.spill_bytes or each.resources.stack_bytes),
        "CuPy's kernels": lambda each: each.resources.registers is None,
    }
    for floor, fails in tests.items():
        if failed := sum(map(fails, launches)):
            yield f"{floor} in {failed} of {len(launches)} launches"
    used = {name for launch in launches for name in launch.instructions}
    used |= {"mma", "ldmatrix"} if "wgmma" in used else set()  # It does the work of both.
    yield from (f"no {name}" for name in case.instructions if name not in used)
    if made_bytes >= case.score_bytes > 0:
        yield "scores in global memory"
    if case.is_model:
        calls = {**warm_calls, "launches": warm_calls["launches"] + warm_calls["graph launches"]}
        for kind, most in (("launches", 1), ("allocations", 0), ("waits", 1)):
            if calls.get(kind, 0) > most:
                yield f"{calls[kind]} {kind} in a warm call"


def measure(case: Case, is_whole: bool):
    """Its launches, the bytes of the arrays that it makes, and for a model the calls of CUDA once it is warm."""
    import cupy

    from tests.simulator.counting import calls_of, count

    class Sizes(cupy.cuda.MemoryHook):
        name, total = "sizes", 0

        def malloc_preprocess(self, size, **_):
            self.total += size

    call, warm_calls = case.prepare(), None
    with Sizes() as sizes:
        counts = count(call, whole=is_whole or case.is_whole)
    if case.is_model:
        for _ in range(2):  # The first of these may record a graph.
            warm_calls = count(call, whole=True).calls if is_whole else calls_of(call)
    return counts.launches, sizes.total, warm_calls


def report(name: str, case: Case, options: argparse.Namespace) -> None:
    launches, made_bytes, warm_calls = measure(case, options.whole)
    sources = list(dict.fromkeys(launch.source for launch in launches))
    print(f"{name}: {len(launches)} launch{'es' * (len(launches) != 1)}")
    for launch, repeats in collections.Counter(launches).items():
        stem = f"{name}.{sources.index(launch.source)}"
        print(f"  {f'{repeats} x ' * (repeats > 1)}{f'{stem}: ' * bool(options.save)}{described(launch)}")
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{stem}.cu").write_text(launch.source)
            (options.save / f"{stem}.ptx").write_text(launch.ptx)
    if warm_calls is not None:
        print(f"  a warm call: {', '.join(f'{kind} {number}' for kind, number in warm_calls.items())}")
    print(
        f"  floors missed: {'; '.join(misses(case, launches, made_bytes, warm_calls)) or 'none'}", flush=True
    )


def chosen(words: Sequence[str], size: int) -> Iterator[tuple[str, Case]]:
    for word in words or [""]:
        if word.endswith(".onnx"):
            if not (path := Path(word)).is_file():
                raise SystemExit(f"There is no file {word}.")
            yield path.stem, model(lambda path=path: path, lambda path=path: ones_for(path, size))
        elif names := [word] if word in CASES else [name for name in CASES if word in name]:
            yield from ((name, CASES[name]) for name in names)
        else:
            raise SystemExit(f"No case has {word!r} in its name. The cases are {', '.join(CASES)}.")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    add = parser.add_argument
    add(
        "words", nargs="*", metavar="CASE", help=f"an ONNX file, or all or part of a name: {', '.join(CASES)}"
    )
    add("--save", type=Path, metavar="FOLDER", help="write each kernel's CUDA source and PTX there")
    add("--size", type=int, default=128, help="for an ONNX file's symbolic sizes, except on the first axis")
    add("--whole", action="store_true", help="run every block, for a model whose kernels compute indices")
    options = parser.parse_args(arguments)
    cases = list(chosen(options.words, options.size))
    if not simulator.is_on():
        command = [sys.executable, "-m", "tests.simulator", sys.executable, "-m", "benchmarks.launches"]
        if status := subprocess.run([*command, *arguments]).returncode:
            raise SystemExit(status)
        return
    import cupy

    for name, case in cases:
        with afresh():  # Or an operator would take symbolic sizes from its second case on.
            report(name, case, options)
        cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main(sys.argv[1:])

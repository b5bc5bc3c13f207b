"""Operators on a CUDA card, beside a copy on the card, CuPy and torch.compile."""

import importlib.util
from collections.abc import Callable, Iterator

import numpy as np

import targets
import topi
from benchmarks import injective, reductions, sparse
from benchmarks.harness import Case, Figure
from targets.machine import why_unavailable

CALLS = 20
SMALL_CALLS = 1000


def obstacle() -> str | None:
    if (problem := why_unavailable("cuda")) is not None:
        return str(problem)
    return "A simulator gives no timing." if "Simulator" in targets.facts("cuda").model else None


def torch_on_the_card():
    """PyTorch, if it is installed and was built for CUDA; else None."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def queued(function: Callable[[], object], calls: int = CALLS) -> Callable[[], None]:
    """Many launches and one wait, so that the card and not the launching is timed."""

    def run():
        for _ in range(calls):
            function()
        targets.synchronize("cuda")

    return run


def check(name: str, ours, theirs) -> None:
    """No test has arrays this large, so a result is compared on the card before it is timed."""
    tolerance = {"float16": 2e-3, "float32": 1e-4, "int32": 0}[ours.dtype.name]
    error, largest = (float(abs(array).max()) for array in (ours - theirs, theirs))
    if not error <= tolerance * largest:
        raise SystemExit(f"{name}: ours differs from CuPy's by {error:.3g}, in values up to {largest:.3g}.")


def case(name, operator, formula, *arrays, copies=True):
    """The copy moves as many bytes as the operator must, so its ratio is the share of the bandwidth reached."""
    import cupy

    check(name, result := operator(*arrays), formula(cupy, *arrays))
    peers = {"CuPy": lambda: formula(cupy, *arrays)}
    if copies:
        source = cupy.zeros((sum(array.nbytes for array in arrays) + result.nbytes) // 2, "uint8")
        peers["copy"] = source.copy
    if torch := torch_on_the_card():
        torch.compiler.reset()
        compiled, tensors = (
            torch.compile(formula, dynamic=False),
            [torch.from_dlpack(array) for array in arrays],
        )
        peers["torch.compile"] = lambda: compiled(torch, *tensors)
    return Case(
        name, queued(lambda: operator(*arrays)), {label: queued(peer) for label, peer in peers.items()}, CALLS
    )


def small_call() -> Case:
    """The card is idle, so this is the cost of launching."""
    import cupy

    a, b = cupy.ones(16, "float32"), cupy.ones(16, "float32")
    peers = {"CuPy": queued(lambda: cupy.add(a, b), SMALL_CALLS)}
    if torch := torch_on_the_card():
        c, d = torch.from_dlpack(a), torch.from_dlpack(b)
        peers["torch"] = queued(lambda: torch.add(c, d), SMALL_CALLS)
    return Case("add, 16 elements", queued(lambda: topi.add(a, b), SMALL_CALLS), peers, SMALL_CALLS)


def sparse_products() -> Iterator[Case]:
    import cupy
    import cupyx.scipy.sparse

    for rows, matrix in sparse.matrices():
        for columns, dense in sparse.operands():
            a, x = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(dense)
            check("CSR", topi.matmul(a, x), a @ x)
            ours, theirs = queued(lambda a=a, x=x: topi.matmul(a, x)), queued(lambda a=a, x=x: a @ x)
            yield Case(f"CSR {sparse.SIZE}, {rows} rows, x {columns}", ours, {"CuPy": theirs}, CALLS)


def product_of_bytes() -> Case:
    import cupy

    a, b = cupy.asarray(np.random.default_rng(0).integers(-128, 128, (2, 1024, 1024), "int8"))
    check("int8", topi.matmul(a, b, dtype="int32"), a.astype(float) @ b.astype(float))
    peers = {}
    if torch := torch_on_the_card():
        c, d = torch.from_dlpack(a), torch.from_dlpack(b)
        by_columns = d.T.contiguous().T  # cuBLAS has its best integer kernels for this layout.
        peers["torch._int_mm"] = queued(lambda: torch._int_mm(c, d))
        peers["torch._int_mm, second by columns"] = queued(lambda: torch._int_mm(c, by_columns))
    return Case("matmul 1024, int8", queued(lambda: topi.matmul(a, b, dtype="int32")), peers, CALLS)


def clamped_heat(xp, u):
    rows = xp.concatenate([u[:1], u, u[-1:]])
    return injective.heat_of_padded(u, xp.concatenate([rows[:, :1], rows, rows[:, -1:]], 1))


def cases() -> Iterator[Case | Figure]:
    if problem := obstacle():
        yield Figure("not run", problem)
        return
    import cupy

    yield Figure("card", targets.facts("cuda").model)
    yield small_call()
    x, r = cupy.asarray(np.random.default_rng(0).standard_normal((2, 8192, 8192), "float32"))
    yield case(
        "gelu(x + b) + r, 8192 x 8192",
        injective.bias_gelu_residual,
        lambda xp, x, b, r: injective.gelu(xp, x + b) + r,
        x,
        x[0].copy(),
        r,
    )
    yield case("heat step, 8192 x 8192", injective.heat, clamped_heat, x)
    yield case("swiglu, 8192 x 8192", injective.swiglu, lambda xp, a, b: a / (1 + xp.exp(-a)) * b, x, r)
    yield case("softmax, 8192 x 8192", topi.softmax, reductions.softmax, x)
    yield case("sum of rows, 8192 x 8192", lambda x: topi.sum(x, axis=1), lambda xp, x: x.sum(1), x)
    yield case("sum of columns, 8192 x 8192", lambda x: topi.sum(x, axis=0), lambda xp, x: x.sum(0), x)
    for dtype in ("float32", "float16"):
        a = x[:4096, :4096].astype(dtype, order="C")
        yield case(
            f"matmul 4096, {dtype} (CuPy's is cuBLAS)",
            topi.matmul,
            lambda xp, a, b: a @ b,
            a,
            a.copy(),
            copies=False,
        )
    yield product_of_bytes()
    yield from sparse_products()

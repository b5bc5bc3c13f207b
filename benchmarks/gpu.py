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
        raise SystemExit(
            f"{name}: ours differs from its peer's by {error:.3g}, in values up to {largest:.3g}."
        )


def device_copy(nbytes: int) -> Callable[[], None]:
    """CUDA's own, which reads half of so many bytes and writes the other half."""
    import cupy

    source, destination = (cupy.zeros(nbytes // 2, "uint8") for _ in range(2))
    return lambda: destination.data.copy_from_device_async(
        source.data, source.nbytes, cupy.cuda.get_current_stream()
    )


def case(name, operator, formula, *arrays, copies=True, in_torch=None, is_compiled=True):
    """The copy moves as many bytes as the operator must, so its ratio is the share of the bandwidth reached.

    `formula` takes CuPy or PyTorch, and then the arrays. `in_torch` is PyTorch's own function for it, if there is one.
    """
    import cupy

    check(name, result := operator(*arrays), formula(cupy, *arrays))
    peers = {"CuPy": lambda: formula(cupy, *arrays)}
    if copies:
        peers["copy"] = device_copy(sum(array.nbytes for array in arrays) + result.nbytes)
    if torch := torch_on_the_card():
        tensors = [torch.from_dlpack(array) for array in arrays]
        if in_torch:
            check(f"{name}, in PyTorch", result, cupy.from_dlpack(in_torch(torch, *tensors)))
            peers["torch"] = lambda: in_torch(torch, *tensors)
        if is_compiled:
            torch.compiler.reset()
            compiled = torch.compile(formula, dynamic=False)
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


def normal(*shape: int, dtype: str = "float32"):
    import cupy

    return cupy.asarray(np.random.default_rng(0).standard_normal(shape, "float32").astype(dtype, copy=False))


def bound_by_memory(n: int) -> Iterator[Case]:
    import cupy

    (x, r), size = normal(2, n, n), f"{n} x {n}"
    w, b, out = x[0].copy(), r[0].copy(), cupy.empty_like(x)
    yield case(
        f"gelu(x + b) + r, {size}",
        injective.bias_gelu_residual,
        lambda xp, x, b, r: injective.gelu(xp, x + b) + r,
        *(x, w, r),
    )
    yield case(f"heat step, {size}", injective.heat, clamped_heat, x)
    yield case(f"swiglu, {size}", injective.swiglu, lambda xp, a, b: a / (1 + xp.exp(-a)) * b, x, r)
    yield case(f"softmax, {size}", topi.softmax, reductions.softmax, x)
    yield case(f"sum of rows, {size}", lambda x: topi.sum(x, axis=1), lambda xp, x: x.sum(1), x)
    yield case(f"sum of columns, {size}", lambda x: topi.sum(x, axis=0), lambda xp, x: x.sum(0), x)
    yield case(
        f"layer norm, {size}",
        lambda x, w, b: topi.layer_norm(x, (n,), w, b),
        reductions.layer_norm,
        *(x, w, b),
        in_torch=lambda torch, x, w, b: torch.nn.functional.layer_norm(x, (n,), w, b),
    )
    yield case(
        f"RMS norm, {size}",
        lambda x, w: topi.rms_norm(x, (n,), w, 1e-6),
        lambda xp, x, w: x / xp.sqrt((x * x).mean(1) + 1e-6)[:, None] * w,
        *(x, w),
    )
    yield case(
        f"transposition, {size}",
        lambda x: topi.positive(x.T, out=out),
        lambda xp, x: xp.ascontiguousarray(x.T),
        x,
        in_torch=lambda torch, x: x.T.contiguous(),
        is_compiled=False,
    )
    for name, array in ((f"running sum of rows, {size}", x), (f"running sum, {n * n}", x.ravel())):
        yield case(
            name,
            lambda x: topi.cumulative_sum(x, axis=-1),
            lambda xp, x: xp.cumsum(x, -1),
            array,
            in_torch=lambda torch, x: torch.cumsum(x, -1),
        )


def products(n: int) -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        name = f"matmul {n}, {dtype} (CuPy's is cuBLAS)"
        yield case(name, topi.matmul, lambda xp, a, b: a @ b, *normal(2, n, n, dtype=dtype), copies=False)


def causal_attention(*shape: int) -> Case:
    def written_out(xp, *arrays):
        q, k, v = (array.astype("float32") for array in arrays)
        scores = xp.where(xp.tri(shape[2], dtype=bool), q @ k.swapaxes(2, 3) / shape[3] ** 0.5, -np.inf)
        return reductions.softmax(xp, scores.reshape(-1, shape[2])).reshape(scores.shape) @ v

    return case(
        f"causal attention, {' x '.join(map(str, shape))}, float16",
        lambda *arrays: topi.scaled_dot_product_attention(*arrays, is_causal=True),
        written_out,
        *normal(3, *shape, dtype="float16"),
        copies=False,
        in_torch=lambda torch, *arrays: torch.nn.functional.scaled_dot_product_attention(
            *arrays, is_causal=True
        ),
        is_compiled=False,
    )


def convolution(batch: int, channels: int, side: int) -> Case:
    def by_taps(xp, x, w):
        x, w = xp.pad(x.astype("float32"), [(0, 0), (0, 0), (1, 1), (1, 1)]), w.astype("float32")
        windows = {(i, j): x[:, :, i : i + side, j : j + side] for i, j in np.ndindex(3, 3)}
        terms = (w[:, :, i, j] @ window.reshape(batch, channels, -1) for (i, j), window in windows.items())
        return sum(terms).reshape(batch, channels, side, side)

    return case(
        f"3 x 3 convolution, {batch} x {channels} x {side} x {side}, float16",
        lambda x, w: topi.conv2d(x, w, padding=1),
        by_taps,
        normal(batch, channels, side, side, dtype="float16"),
        normal(channels, channels, 3, 3, dtype="float16"),
        copies=False,
        in_torch=lambda torch, x, w: torch.nn.functional.conv2d(x, w, padding=1),
        is_compiled=False,
    )


def scatter_add(size: int, count: int) -> Case:
    """The peers add with atomics, in an order that changes from run to run. Ours keeps one order."""
    import cupy

    def added(xp, x, indices, values):
        xp.add.at(result := x.copy(), indices, values)
        return result

    return case(
        f"scatter-add, {count} into {size}",
        lambda *arrays: topi.scatter(*arrays, reduce="sum"),
        added,
        *(normal(size), cupy.asarray(np.random.default_rng(0).integers(0, size, count)), normal(count)),
        copies=False,
        in_torch=lambda torch, x, indices, values: x.scatter_add(0, indices, values),
        is_compiled=False,
    )


def sort(*shape: int) -> Case:
    return case(
        f"sort, {' x '.join(map(str, shape))}",
        topi.sort,
        lambda xp, x: xp.sort(x),
        normal(*shape),
        copies=False,
        in_torch=lambda torch, x: torch.sort(x, stable=True).values,
        is_compiled=False,
    )


def top_k(k: int, *shape: int) -> Case:
    return case(
        f"top {k} of {' x '.join(map(str, shape))}",
        lambda x: topi.topk(x, k)[0],
        lambda xp, x: xp.sort(x)[..., : -k - 1 : -1],
        normal(*shape),
        copies=False,
        in_torch=lambda torch, x: torch.topk(x, k).values,
        is_compiled=False,
    )


def cases() -> Iterator[Case | Figure]:
    if problem := obstacle():
        yield Figure("not run", problem)
        return
    yield Figure("card", targets.facts("cuda").model)
    yield small_call()
    yield from bound_by_memory(8192)
    yield from products(4096)
    yield product_of_bytes()
    yield causal_attention(8, 12, 1024, 64)
    yield convolution(32, 128, 28)
    yield scatter_add(1 << 16, 1 << 20)
    yield sort(4096, 1024)
    yield sort(64, 1 << 16)
    yield sort(1 << 22)
    yield top_k(8, 4096, 1024)
    yield top_k(50, 32, 50_000)
    yield from sparse_products()

"""Operators on a CUDA card, beside a copy on the card, CuPy and torch.compile."""

import functools
import importlib.util
from collections.abc import Callable, Iterator

import targets
import topi
from benchmarks import injective, reductions, sparse
from benchmarks.harness import Case, Figure
from benchmarks.zoo import MODELS
from targets.machine import why_unavailable

CALLS = 20
SMALL_CALLS = 1000


def queued(function: Callable[[], object], calls: int = CALLS) -> Callable[[], None]:
    """Many launches and one wait, so that the card and not the launching is timed."""

    def run():
        for _ in range(calls):
            function()
        targets.synchronize("cuda")

    return run


def case(name, operator, formula, *arrays, copies=True):
    """The copy moves as many bytes as the operator must, so its ratio is the share of the bandwidth reached."""
    import cupy

    peers = {"CuPy": lambda: formula(cupy, *arrays)}
    if copies:
        source = cupy.zeros((sum(each.nbytes for each in arrays) + operator(*arrays).nbytes) // 2, "uint8")
        peers["copy"] = source.copy
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        torch.compiler.reset()
        compiled, tensors = (
            torch.compile(formula, dynamic=False),
            [torch.from_dlpack(each) for each in arrays],
        )
        peers["torch.compile"] = lambda: compiled(torch, *tensors)
    return Case(
        name, queued(lambda: operator(*arrays)), {label: queued(each) for label, each in peers.items()}, CALLS
    )


def small_call() -> Case:
    """The card is idle, so this is the cost of launching."""
    import cupy

    a, b = cupy.ones(16, "float32"), cupy.ones(16, "float32")
    peers = {"CuPy": queued(lambda: cupy.add(a, b), SMALL_CALLS)}
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        c, d = torch.from_dlpack(a), torch.from_dlpack(b)
        peers["torch"] = queued(lambda: torch.add(c, d), SMALL_CALLS)
    return Case("add, 16 elements", queued(lambda: topi.add(a, b), SMALL_CALLS), peers, SMALL_CALLS)


def sparse_products() -> Iterator[Case]:
    import cupy
    import cupyx.scipy.sparse

    for rows, matrix in sparse.matrices():
        for columns, dense in sparse.operands():
            a, x = cupyx.scipy.sparse.csr_matrix(matrix), cupy.asarray(dense)
            ours, theirs = queued(lambda a=a, x=x: topi.matmul(a, x)), queued(lambda a=a, x=x: a @ x)
            yield Case(f"CSR {sparse.SIZE}, {rows} rows, x {columns}", ours, {"CuPy": theirs}, CALLS)


def product_of_bytes() -> Case:
    import cupy

    a, b = (cupy.random.randint(-128, 128, (1024, 1024)).astype("int8") for _ in range(2))
    peers = {}
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        c, d = torch.from_dlpack(a), torch.from_dlpack(b)
        by_columns = d.T.contiguous().T  # cuBLAS has its best integer kernels for this layout.
        peers["torch._int_mm"] = queued(lambda: torch._int_mm(c, d))
        peers["torch._int_mm, second by columns"] = queued(lambda: torch._int_mm(c, by_columns))
    return Case("matmul 1024, int8", queued(lambda: topi.matmul(a, b, dtype="int32")), peers, CALLS)


def whole_models() -> Iterator[Case | Figure]:
    """Ours comes from the ONNX file, and PyTorch's from the same weights. Inputs and outputs stay on the card."""
    import cupy

    try:
        import torch
        import transformers

        originals = {"resnet50": "microsoft/resnet-50", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
        found = {
            name: (MODELS[name].path(), getattr(transformers, MODELS[name].kind).from_pretrained(repository))
            for name, repository in originals.items()
        }
    except (ImportError, OSError) as error:
        yield Figure("models not run", str(error).splitlines()[0])
        return
    for name, (path, network) in found.items():
        module = topi.compile(topi.onnx.load(path), "cuda")
        inputs = {key: cupy.asarray(each) for key, each in MODELS[name].inputs(1).items()}
        peers = {}
        if torch.cuda.is_available():
            eager = network.eval().requires_grad_(False).cuda()
            tensors = {key: torch.from_dlpack(each) for key, each in inputs.items()}
            for label, each in (("torch", eager), ("torch.compile", torch.compile(eager))):
                peers[label] = queued(functools.partial(each, **tensors))
        yield Case(name, queued(functools.partial(module, **inputs)), peers, CALLS)


def clamped_heat(xp, u):
    rows = xp.concatenate([u[:1], u, u[-1:]])
    return injective.heat_of_padded(u, xp.concatenate([rows[:, :1], rows, rows[:, -1:]], 1))


def cases() -> Iterator[Case | Figure]:
    if (problem := why_unavailable("cuda")) is not None:
        yield Figure("not run", str(problem))
        return
    import cupy

    yield Figure("card", targets.facts("cuda").model)
    yield small_call()
    yield from sparse_products()
    yield product_of_bytes()
    yield from whole_models()
    x, r = (cupy.random.standard_normal((8192, 8192), "float32") for _ in range(2))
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

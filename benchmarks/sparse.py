"""Products with a CSR matrix, beside SciPy and PyTorch."""

import importlib.util
import warnings
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case

SIZE, PER_ROW = 20_000, 40


def matrices():
    """0.2% full. In the uneven one, row r has about 1 / r of the first's non-zeros, so the long rows lie together."""
    import scipy.sparse

    random, shares = np.random.default_rng(0), 1 / np.arange(5, SIZE + 5)
    uneven = np.rint(shares / shares.sum() * SIZE * PER_ROW).astype(int)
    for name, lengths in (("even", random.poisson(PER_ROW, SIZE)), ("uneven", uneven)):
        columns = np.concatenate([np.sort(random.choice(SIZE, each, replace=False)) for each in lengths])
        pointers = np.cumsum([0, *lengths]).astype("int32")
        parts = random.standard_normal(len(columns), "float32"), columns.astype("int32"), pointers
        yield name, scipy.sparse.csr_array(parts, (SIZE, SIZE))


def operands():
    random = np.random.default_rng(1)
    yield "a vector", random.standard_normal(SIZE, "float32")
    yield "64 columns", random.standard_normal((SIZE, 64), "float32")


def case(name, a, x) -> Case:
    peers = {"SciPy": lambda: a @ x}
    if importlib.util.find_spec("torch"):
        import torch

        with warnings.catch_warnings(action="ignore"):  # That its sparse tensors are in beta.
            theirs = torch.sparse_csr_tensor(*map(torch.from_numpy, (a.indptr, a.indices, a.data)), a.shape)
        dense = torch.from_numpy(x)
        peers["torch"] = lambda: theirs @ dense
    return Case(name, lambda: topi.matmul(a, x), peers, tolerance=1e-4)


def cases() -> Iterator[Case]:
    for rows, a in matrices():
        for columns, x in operands():
            yield case(f"CSR {SIZE}, {rows} rows, x {columns}", a, x)

"""Sparse matrices reach their own kernels, and malformed ones an error."""

import numpy as np
import pytest
import scipy.sparse

import genericfunc
import topi
from genericfunc import ArgumentError, Target
from schedules import BoundsError, te
from tests.conftest import GPUS
from topi.sparse import CSR, as_csr, sampled_matmul, to_dense

RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.integers(-4, 5, shape).astype("float32")  # Sums of these are exact.


def uneven(lengths=(3, 0, 1700, 17, 1024, 0), width=20, index="int32"):
    """With unsorted and repeated columns."""
    pointers = np.cumsum([0, *lengths]).astype(index)
    matrix = scipy.sparse.csr_array((len(lengths), width), dtype="float32")
    matrix.data, matrix.indptr = random(pointers[-1]), pointers
    matrix.indices = RANDOM.integers(0, width, pointers[-1]).astype(index)
    return matrix


A = uneven()
DENSE, VECTOR, WIDE, LEFT = A.toarray(), random(20), random(20, 70), random(5, 6)
ROWS = np.repeat(np.arange(6), np.diff(A.indptr))
PRODUCTS = {
    "vector": (lambda a: topi.matmul(a, VECTOR), DENSE @ VECTOR),
    "dense": (lambda a: topi.matmul(a, WIDE), DENSE @ WIDE),
    "from the left": (lambda a: topi.matmul(LEFT, a), LEFT @ DENSE),
    "linear": (lambda a: topi.linear(WIDE.T.copy(), a, LEFT[0]), WIDE.T @ DENSE.T + LEFT[0]),
    "sampled": (lambda a: sampled_matmul(a, LEFT.T, WIDE.T[:5]), (LEFT.T @ WIDE.T[:5])[ROWS, A.indices]),
    "copy": (to_dense, DENSE),
}


@topi.operator
def row_maxima(a, x):
    def row(i):
        k = te.reduce_axis((a.pointers[i], a.pointers[i + 1]))
        return te.max(a.values[k] * x[a.columns[k]], k, init=0)

    return te.compute((a.shape[0],), row)


@pytest.mark.parametrize("target", ["reference", "cpu", *GPUS])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_match_dense_ones(name, target):
    function, expected = PRODUCTS[name]
    with Target(target):
        np.testing.assert_array_equal(function(A), expected)


@pytest.mark.parametrize("lengths", [(), (0, 0), (512, 512, 1025, 0, 2048), (5000,)])
def test_rows_may_be_empty_or_end_where_a_part_does(lengths):
    a, batch = uneven(lengths, index="int64"), random(2, 20, 3)
    with Target("reference"):
        np.testing.assert_array_equal(topi.matmul(a, batch), a.toarray() @ batch)
        np.testing.assert_array_equal(to_dense(a), a.toarray())


def test_new_sizes_wide_indices_and_doubles_run_on_the_cpu():
    for rows in (3, 9, 40):
        a, x = uneven(RANDOM.integers(0, 1500, rows), rows + 7, "int64"), random(rows + 7).astype("float64")
        np.testing.assert_array_equal(topi.matmul(a, x), a.toarray() @ x)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_jit_takes_a_matrix(target):
    layer = topi.jit(lambda a, x: topi.relu(a @ (x + 1)))
    with Target(target):
        for a in (A, uneven(), as_csr(A)):
            np.testing.assert_array_equal(layer(a, WIDE), np.maximum(as_dense(a) @ (WIDE + 1), 0))


def as_dense(a):
    return (scipy.sparse.csr_array(a[:3], a.shape) if isinstance(a, CSR) else a).toarray()


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_users_operator_writes_its_own_loops(target):
    expected = np.zeros(6, "float32")
    np.maximum.at(expected, ROWS, A.data * VECTOR[A.indices])
    with Target(target):
        np.testing.assert_array_equal(row_maxima(A, VECTOR), expected)


def test_explain_names_the_layout_and_the_implementation():
    with Target("reference"):
        told = [topi.matmul.explain(*pair) for pair in ((A, VECTOR), (A, WIDE), (LEFT, A))]
    names = [each.chosen.function.__name__ for each in told]
    assert names == ["sparse_times_vector", "sparse_times_dense", "dense_times_sparse"]
    assert told[0].dispatch_key.layouts == ("csr", "contiguous")
    assert not told[0].copies
    assert as_csr(A).values is A.data


@pytest.mark.parametrize("matmul", [topi.matmul, topi.jit(topi.matmul)])
def test_the_trace_shows_a_conversion(matmul):
    with Target("reference"), genericfunc.trace() as calls:
        np.testing.assert_array_equal(matmul(A.tocoo(), VECTOR), DENSE @ VECTOR)
    copies = [each for call in calls for each in getattr(call, "copies", ())]
    assert [(each.source, each.destination) for each in copies] == [("coo", "csr")]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pytorch_gets_tensors_back():
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(DENSE)
    with Target("reference"):
        for a in (dense.to_sparse_csr(), dense.to_sparse_coo(), dense.to_sparse_csc()):
            assert torch.equal(topi.matmul(a, torch.from_numpy(VECTOR)), torch.from_numpy(DENSE @ VECTOR))


@pytest.mark.cuda
def test_cupys_matrices_are_multiplied_on_their_card():
    import cupy
    import cupyx.scipy.sparse

    parts = tuple(map(cupy.asarray, (A.data, A.indices, A.indptr)))
    result = topi.matmul(cupyx.scipy.sparse.csr_matrix(parts, shape=A.shape), cupy.asarray(WIDE))
    np.testing.assert_array_equal(result.get(), DENSE @ WIDE)


def test_only_an_override_that_asks_for_csr_gets_it():
    seen = []

    def dense_only(x1, x2):
        raise AssertionError

    def by_scipy(x1, x2):
        seen.append(x1)
        return scipy.sparse.csr_array(x1[:3], x1.shape) @ x2

    topi.matmul.register_kernel("reference", dense_only, priority=5, name="dense_only")
    topi.matmul.register_kernel("reference", by_scipy, layout="csr", dtype="float32", name="by_scipy")
    try:
        with Target("reference"):
            np.testing.assert_array_equal(topi.matmul(A, VECTOR), DENSE @ VECTOR)
            assert "does not ask for the layout csr" in str(topi.matmul.explain(A, VECTOR))
    finally:
        for name in ("dense_only", "by_scipy"):
            topi.matmul.unregister("reference", name)
    assert np.shares_memory(seen[0].values, A.data)


@pytest.mark.parametrize(
    "call",
    [topi.relu, topi.concat, topi.jit(topi.sum), lambda a: topi.add(DENSE, a), lambda a: topi.matmul(a, a)],
)
def test_no_dense_copy_is_made_unasked(call):
    with pytest.raises(ArgumentError, match=r"topi\.sparse\.to_dense"):
        call(A)


@pytest.mark.parametrize("target", ["reference", "cpu", *GPUS])
@pytest.mark.parametrize(
    ("part", "place", "value"),
    [
        ("pointers", 0, 1),
        ("pointers", 2, 1),
        ("pointers", 3, -(2**31)),
        ("pointers", 6, 2**31 - 1),
        ("columns", 1, 20),
        ("columns", 1500, -1),
        ("columns", 1710, 2**31 - 1),
    ],
)
def test_malformed_indices_are_an_error(part, place, value, target):
    bad = as_csr(A.copy())
    getattr(bad, part)[place] = value
    with Target(target):
        for name, (function, _) in PRODUCTS.items():
            words = "row pointers" if part == "pointers" else "column index"
            if target == "reference" or name in ("vector", "dense", "from the left"):
                with pytest.raises(BoundsError, match=words):
                    function(bad)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_what_lies_beyond_the_last_pointer_is_ignored(target):
    longer = CSR(np.append(A.data, np.float32("nan")), np.append(A.indices, np.int32(-7)), A.indptr, A.shape)
    with Target(target):
        for name, (function, expected) in PRODUCTS.items():
            if target == "reference" or name == "from the left":
                np.testing.assert_array_equal(function(longer)[: len(expected)], expected)


def test_the_matmul_sign_takes_a_matrix_on_its_right():
    with Target("reference"):
        for a in (A, as_csr(A)):
            np.testing.assert_array_equal((topi.asarray(LEFT) @ a).numpy(), LEFT @ DENSE)
            np.testing.assert_array_equal(topi.jit(lambda x, a: x @ a)(LEFT, a), LEFT @ DENSE)


def test_a_users_operator_has_its_pointers_checked():
    bad = A.copy()
    bad.indptr[2] = 1
    with pytest.raises(BoundsError, match="never decrease"):
        row_maxima(bad, VECTOR)


@pytest.mark.parametrize(
    "change",
    [
        {"pointers": A.indptr[1:]},
        {"columns": A.indices[1:]},
        {"columns": A.data},
        {"values": [1.0]},
        {"shape": (6,)},
        {"shape": (6, 21)},
    ],
)
def test_parts_that_do_not_fit_are_an_error(change):
    with pytest.raises(genericfunc.Error, match=r"sparse matrix|CSR"):
        topi.matmul(as_csr(A)._replace(**change), VECTOR)


@pytest.mark.parametrize("product", [topi.matmul, topi.jit(topi.matmul)])
def test_a_warm_call_sees_the_matrix_as_it_is_now(product):
    matrix = uneven()
    for _ in range(3):
        matrix.data = matrix.data + 1
        for given in (matrix, as_csr(matrix)):
            assert np.array_equal(product(given, VECTOR), matrix.toarray() @ VECTOR)
    matrix.indices[5] = 20
    with pytest.raises(BoundsError, match="column index"):
        product(matrix, VECTOR)


def test_a_long_row_keeps_its_digits_whichever_way_it_is_summed():
    values, count = np.full(5000, 0.1, "float32"), np.array([0, 1000, 5000], "int32")
    a = CSR(values, np.zeros(5000, "int32"), count, (2, 1))
    np.testing.assert_allclose(topi.matmul(a, np.ones(1, "float32")), [100, 400], rtol=1e-6)
    np.testing.assert_allclose(topi.matmul(np.ones(2, "float32"), a), [500], rtol=1e-6)
    np.testing.assert_allclose(to_dense(a), [[100], [400]], rtol=1e-6)


def test_the_parts_of_a_row_of_a_half_type_are_not_rounded():
    @topi.operator
    def totals(a):
        return topi.sparse.row_sums(a, lambda i, k: a.values[k])

    values = np.repeat(np.array([200, -200], "float16"), 1024)
    with Target("reference"):
        found = totals(CSR(values, np.zeros(2048, "int32"), np.array([0, 2048], "int32"), (1, 1)))
    assert found.dtype == "float16" and found == 0

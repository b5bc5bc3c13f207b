"""Any library's array goes in with no copy, and the same kind comes out."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import te

LAYOUTS = {
    "row-major": lambda a: a,
    "transposed": lambda a: a.T,
    "offset": lambda a: a[1:],
    "stepped": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
}
GRID = np.arange(35, dtype=np.float32).reshape(5, 7)


def addresses_seen(operator, array):
    """Where a kernel that takes arrays finds this one."""
    seen = []

    @operator.register_kernel("cpu")
    def noting(x):
        seen.append(x.ctypes.data)
        return x

    operator(array)
    return seen


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_numpy_arrays_may_lie_in_any_way(target, double):
    unaligned = np.zeros(GRID.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(GRID.shape)
    unaligned[...] = GRID
    others = [np.broadcast_to(GRID[0], (3, 7)), GRID.astype(">f4"), unaligned, GRID[:0], GRID[0, 1, ...]]
    for array in [*(lay(GRID) for lay in LAYOUTS.values()), *others]:
        result = double(array)
        assert type(result) is np.ndarray and result.dtype == np.float32 and result.flags.writeable
        assert np.array_equal(result, 2 * array) and not np.shares_memory(result, array)


@pytest.mark.parametrize("side", [5, 300])
def test_an_elementwise_result_keeps_the_order_of_its_inputs(double, side):
    array = np.arange(3.0 * side * side).reshape(3, side, side).transpose(1, 2, 0)
    result = double(array)
    assert result.strides == (2 * array).strides and np.array_equal(result, 2 * array)


def test_no_call_keeps_its_arrays_alive(target, double):
    array = GRID.copy()
    watched = [weakref.ref(array), weakref.ref(double(array))]
    double.explain(array)
    del array
    gc.collect()
    assert [each() for each in watched] == [None, None]


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ma.masked_less(GRID, 3), "mask"),
        (GRID.astype(complex), "complex128 is not supported"),
        (GRID.astype(object), "object is not supported"),
        (np.array(["a"]), "is not supported"),
    ],
)
def test_what_would_be_lost_is_refused(double, array, cause):
    for _ in range(2):
        with pytest.raises(TypeError, match=cause) as caught:
            double(array)
        assert isinstance(caught.value, genericfunc.Error)


def test_an_array_that_has_only_dlpack_is_read_in_place(double):
    assert np.array_equal(double(OnlyDLPack(GRID.T)), 2 * GRID.T)
    assert addresses_seen(double, OnlyDLPack(GRID)) == [GRID.ctypes.data]


def test_an_array_of_ours_gives_another_which_dlpack_shares(double):
    result = double(topi.asarray(GRID))
    assert type(result) is topi.Array and np.shares_memory(np.from_dlpack(result), result.numpy())
    assert np.array_equal(np.from_dlpack(result), 2 * GRID)


def test_pytorch_tensors_of_any_strides_give_tensors(target, double, torch):
    whole = torch.from_numpy(GRID)
    negated = torch.complex(whole, whole).conj().imag
    parameter = torch.nn.Parameter(whole, requires_grad=False)
    for tensor in (
        whole,
        whole.T,
        whole[::2, 1::3],
        whole[0].expand(3, 7),
        whole[:0],
        whole[1, 1],
        negated,
        parameter,
    ):
        result = double(tensor)
        assert type(result) is torch.Tensor and torch.equal(result, 2 * tensor)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8", "int64", "bool"])
def test_pytorch_dtypes_survive(add, torch, dtype):
    tensor = torch.from_numpy(GRID).to(getattr(torch, dtype))
    result = add(tensor, tensor)
    assert result.dtype == tensor.dtype and torch.equal(result, tensor + tensor)


def test_a_pytorch_tensor_is_not_copied_and_may_still_be_resized(double, torch):
    tensor = torch.ones(8)
    assert addresses_seen(double, tensor[2:]) == [tensor[2:].data_ptr()]
    assert tensor.resize_(1000).shape == (1000,)


def test_the_first_array_decides_the_kind_of_the_result(add, torch):
    tensor = torch.from_numpy(GRID)
    assert (type(add(tensor, GRID)), type(add(GRID, tensor))) == (torch.Tensor, np.ndarray)


def test_writing_to_a_pytorch_tensor_is_known_to_autograd(double, torch):
    saved, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    product = (saved * weight).sum()
    assert double(saved, out=saved) is saved and saved.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_pytorch_tensors_that_would_lose_something_are_refused(double, torch):
    refused = {
        "requires gradients": torch.ones(3, requires_grad=True),
        "No dense copy is made unasked": torch.eye(3).to_sparse(),
        "has no dense": torch.ones(3, device="meta"),
        "complex64 is not supported": torch.ones(3, dtype=torch.complex64),
        "Computing with float8_e5m2 is not supported": torch.ones(3).to(torch.float8_e5m2),
    }
    for cause, tensor in refused.items():
        with pytest.raises(genericfunc.Error, match=cause):
            double(tensor)
    with pytest.raises(genericfunc.Error, match="cannot be read in place"):
        torch.vmap(double)(torch.ones(2, 3))


def test_views_of_a_pytorch_tensor_share_its_memory_where_pytorch_can_say_so(torch):
    tensor = torch.from_numpy(GRID.copy())
    assert topi.permute_dims(tensor, (1, 0)).data_ptr() == tensor.data_ptr()
    assert topi.broadcast_to(tensor, (2, 5, 7)).data_ptr() == tensor.data_ptr()
    assert torch.equal(topi.flip(tensor, axis=0), tensor.flip(0))


def test_bfloat16_passes_through_dlpack_both_ways(double, torch):
    tensor = torch.from_numpy(GRID).bfloat16()
    result = double(topi.from_dlpack(OnlyDLPack(tensor)))
    assert result.dtype == ml_dtypes.bfloat16 and torch.equal(torch.from_dlpack(result), 2 * tensor)


def test_jax_arrays_give_jax_arrays(double):
    jax = pytest.importorskip("jax")
    host = jax.devices("cpu")[0]
    for values in (GRID, GRID.astype(ml_dtypes.bfloat16), GRID[:0], GRID[1, 1, ...]):
        result = double(jax.device_put(values, host))
        assert isinstance(result, jax.Array) and result.dtype == values.dtype
        assert np.array_equal(result, values + values)
    array = jax.device_put(GRID, host)
    assert np.array_equal(topi.permute_dims(array, (1, 0)), GRID.T)
    with pytest.raises(ValueError, match="read-only"):
        double(array, out=array)
    assert addresses_seen(double, array) == [array.unsafe_buffer_pointer()]


def test_a_64_bit_result_is_not_narrowed_for_jax():
    jax = pytest.importorskip("jax")
    widen = topi.operator(lambda x: te.compute(x.shape, lambda i: x[i].astype("int64") << 40))
    result = widen(jax.device_put(np.arange(3, dtype=np.int32), jax.devices("cpu")[0]))
    assert isinstance(result, jax.Array) and np.asarray(result).tolist() == [0, 1 << 40, 2 << 40]


@pytest.mark.cuda
@pytest.mark.parametrize("lay", LAYOUTS.values(), ids=LAYOUTS)
def test_cupy_arrays_give_cupy_arrays_on_the_current_stream(double, lay):
    import cupy

    with cupy.cuda.Stream(non_blocking=True), genericfunc.trace() as calls:
        result = double(lay(cupy.asarray(GRID) + 1))
        assert type(result) is cupy.ndarray and np.array_equal(result.get(), 2 * lay(GRID + 1))
    assert calls[-1].target == Target("cuda") and not calls[-1].copies


@pytest.mark.cuda
def test_arrays_on_a_card_pass_through_dlpack_both_ways(double):
    import cupy

    result = double(topi.from_dlpack(OnlyDLPack(cupy.asarray(GRID))))
    assert np.array_equal(cupy.from_dlpack(result).get(), 2 * GRID)

"""The layers of networks that have a matrix for a weight."""

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from topi.core.shapes import same_size
from topi.dispatch.inner_calls import stands_for
from topi.errors import ShapeError
from topi.ops.declaring import builtin, element, tensor
from topi.ops.indexing import take
from topi.ops.linalg import Factor, contraction
from topi.ops.parameters import count, fits_within
from topi.ops.precision import common_dtype, converted, widened
from topi.ops.views import made


@builtin
def linear(input: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
    """``input @ weight.T + bias``, for a `weight` of shape (outputs, inputs), or (inputs,) for just one."""
    x, w = tensor(input, "input"), tensor(weight, "weight")
    shifts = None if bias is None else tensor(bias, "bias")
    if not x.ndim or w.ndim not in (1, 2) or not same_size(x.shape[-1], w.shape[-1]):
        raise ShapeError(
            f"linear takes an input of shape (..., inputs) and a weight of (outputs, inputs), "
            f"not {x.shape} and {w.shape}."
        )
    dtype, batch, outputs = common_dtype(x, w, shifts), tuple(range(x.ndim - 1)), ("j",) * (w.ndim - 1)
    factors = [Factor(x, (*batch, "k"), dtype), Factor(w, (*outputs, "k"), dtype)]
    product = contraction(factors, (*batch, *outputs), "product", dtype)
    return with_bias(product, shifts, dtype)


def with_bias(product: te.Tensor, shifts: te.Tensor | None, dtype: str) -> te.Tensor:
    """The end of `linear`: adds the bias in the type that `product` was summed in, and rounds once."""
    if shifts is None:
        return converted(product, dtype, "linear")
    if not fits_within(shifts.shape, product.shape):
        raise ShapeError(
            f"A bias of shape {shifts.shape} does not broadcast to the result's {product.shape}."
        )

    def at_point(*at: te.Expr) -> te.Expr:
        return (product(*at) + widened(element(shifts, product.shape, at), dtype)).astype(dtype)

    return made("linear", product.shape, at_point)


@builtin
def embedding(input: te.Tensor, weight: te.Tensor, padding_idx: int | None = None) -> te.Tensor:
    """The rows of `weight` that the integers of `input` name. One that names none, as -1 does, is an IndexError.

    As in PyTorch, `padding_idx` does not change the result.
    """
    indices, table = tensor(input, "input"), tensor(weight, "weight")
    if not dtypes.is_integer(indices.dtype):
        raise ArgumentError(f"'input' must hold the integers that name rows, not {indices.dtype}.")
    if table.ndim != 2:
        raise ShapeError(f"'weight' must have the shape (rows, features), not {table.shape}.")
    rows, features = table.shape
    if padding_idx is not None and rows - 1 < count(padding_idx, "padding_idx", -rows):
        raise InvalidValueError(f"'padding_idx' is {padding_idx}, and 'weight' has {rows} rows.")

    def operands() -> tuple[te.Tensor, te.Tensor, int]:
        # Reading the number of each row refuses the negative indices that `take` would count from the end.
        numbers = made(table.name, [rows], lambda row: row.astype(indices.dtype))
        return table, made(indices.name, indices.shape, lambda *at: numbers(indices(*at))), 0

    picked = made("embedding", (*indices.shape, features), lambda *at: table(indices(*at[:-1]), at[-1]))
    return stands_for(picked, take, operands, lambda taken: taken)

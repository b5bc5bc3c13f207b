"""Dropout, which draws its mask from a key."""

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from topi.ops import philox
from topi.ops.declaring import builtin
from topi.ops.parameters import real
from topi.ops.stages import floats, made, widened


@builtin
def dropout(
    x: te.Tensor, p: float = 0.5, training: bool = True, *, key: te.Tensor | None = None
) -> te.Tensor:
    """`x` with each element zeroed with the probability `p`, and the others scaled by ``1 / (1 - p)``.

    The zeros are where ``topi.random.bernoulli(key, p, x.shape)`` is true. Without `training`, the result is `x`.
    """
    x, p = floats(x, "x"), philox.probability(real(p, "p"))
    if not training:
        return made("dropout", x.shape, x)
    if key is None:
        raise ArgumentError("In training, dropout needs key=. topi.random.key(seed) makes one.")
    fraction = philox.fractions(key, x.shape, "float32")
    # Below 1, no probability is so near it as this floor. At 1, nothing is kept.
    scale = te.const(1 / te.maximum(1.0 - p, 2.0**-64), dtypes.widened(x.dtype))

    def at_point(*at: te.Expr) -> te.Expr:
        is_dropped = fraction(*at) < te.const(p, "float32")
        return te.if_then_else(is_dropped, 0, widened(x(*at)) * scale).astype(x.dtype)

    return made("dropout", x.shape, at_point)

"""The samples of a deformable convolution: the input, interpolated where each tap of each window has moved."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from schedules import te
from schedules.ir.promotion import as_index
from topi.onnx.resizing import check_neighbours, weighted
from topi.ops.declaring import internal
from topi.ops.precision import widened


@internal
def deformed_samples(
    x: te.Tensor,
    offset: te.Tensor,
    mask: te.Tensor | None,
    kernel: Sequence[Any],
    steps: Any,
    gaps: Any,
    before: Any,
) -> te.Tensor:
    """As (batch, channels, taps, space...), from an `offset` of (batch, groups, taps, axes, space...)."""
    kernel, space = list(map(int, kernel)), x.shape[2:]
    check_neighbours(2, len(space))
    members = x.shape[1] // int(offset.shape[1])

    def sample(n: Any, c: Any, tap: Any, *at: Any) -> Any:
        group, neighbours = c // members, []
        for axis, size in enumerate(space):
            along = tap // math.prod(kernel[axis + 1 :]) % kernel[axis]
            moved = widened(offset(n, group, tap, axis, *at))
            place = moved + (at[axis] * steps[axis] + along * gaps[axis] - before[axis]).astype(moved.dtype)
            # Everything far outside is alike, and this keeps the conversion to an integer defined.
            place = te.minimum(te.maximum(place, -2), te.const(size + 1).astype(place.dtype))
            low = te.if_then_else(te.isnan(place), 0, te.floor(place))
            index = as_index(low.astype("int64"), "A position")
            neighbours.append([(index, 1 - (place - low)), (index + 1, place - low)])
        terms = []
        for corner in itertools.product(*neighbours):
            indices, shares = zip(*corner, strict=True)
            inside = te.all(*(te.all(i >= 0, i < size) for i, size in zip(indices, space, strict=True)))
            terms.append(weighted(math.prod(shares), te.if_then_else(inside, widened(x(n, c, *indices)), 0)))
        total = sum(terms[1:], terms[0])
        return total if mask is None else total * widened(mask(n, group, tap, *at))

    result: te.Tensor = te.compute((*x.shape[:2], math.prod(kernel), *offset.shape[4:]), sample, "samples")
    return result

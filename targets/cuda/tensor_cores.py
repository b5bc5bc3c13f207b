"""A warp's matrix instruction, as what one of its threads gets from it.

``mma.m16n8k16`` multiplies 16 x 16 by 16 x 8. Thread ``4 * g + t`` of a warp holds the results in the rows ``g`` and
``g + 8`` and the columns ``2 * t`` and ``2 * t + 1``. Of each operand it supplies the terms ``2 * t``, ``2 * t + 1``
and the two that are 8 further on: from its own two rows, and from the column ``g``.
"""

import functools

import attrs

from schedules import te
from targets.gpu import WarpInstruction

# The terms of both operands are neighbours in memory, and each pair is aligned.
CODE = """
int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
const unsigned *upper = (const unsigned *)rows + t, *lower = (const unsigned *)(rows + rows_stride0) + t;
const unsigned *column = (const unsigned *)(columns + (g - 2 * t) * columns_stride0) + t;
MMA(sums[0], sums[sums_stride1], sums[sums_stride0], sums[sums_stride0 + sums_stride1],
    upper[0], lower[0], upper[4], lower[4], column[0], column[4]);
"""
_INSTRUCTION = """
static __device__ inline void MMA(float &d0, float &d1, float &d2, float &d3,
    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
"""
_TYPES = {"float16": "f16", "bfloat16": "bf16"}


@functools.cache
def mma(dtype: str) -> te.Intrinsic:
    rows, columns = (te.placeholder((2, 16), dtype, name) for name in ("rows", "columns"))
    k = te.reduce_axis((0, 16))
    sums = te.compute(
        (2, 2), lambda i, j: te.sum(rows[i, k].astype("float32") * columns[j, k].astype("float32"), k), "sums"
    )
    name = f"mma_{_TYPES[dtype]}"
    prelude = _INSTRUCTION.replace("MMA", name).replace("TYPE", _TYPES[dtype])
    intrinsic = te.intrinsic(sums, CODE.replace("MMA", name), name, prelude=prelude)
    return WarpInstruction(*attrs.astuple(intrinsic, recurse=False))

"""The sorts' kernels on a GPU, where the threads of a block share each row."""

import functools

from genericfunc.registry import BUILT_IN_PRIORITY
from schedules import te
from schedules.ir import dtypes
from schedules.ir.builder import Array, Builder
from topi.ops.sort_kernels import first_of_rows, sort_key, sort_rows


def _unsigned_key(value: te.Expr, descending: bool) -> te.Expr:
    key = sort_key(value, descending)
    return (key ^ dtypes.limits(key.dtype)[0]).astype(f"u{key.dtype}")


def _by_blocks(b: Builder, x: Array, *outputs: Array | None, descending: bool) -> None:
    from targets import gpu

    values, indices = (None if output is None else output.merged(1) for output in outputs)
    gpu.sort_rows(b, x.merged(1), functools.partial(_unsigned_key, descending=descending), values, indices)


def _has_blocks(*args: object, **kwargs: object) -> bool:
    from targets import gpu

    return gpu.can_sort()


@sort_rows.register("gpu", when=_has_blocks, priority=BUILT_IN_PRIORITY)
def gpu_sort_rows(b: Builder, x: Array, out: Array, *, descending: bool, gives_indices: bool) -> None:
    _by_blocks(b, x, *((None, out) if gives_indices else (out, None)), descending=descending)


@first_of_rows.register("gpu", when=_has_blocks, priority=BUILT_IN_PRIORITY)
def gpu_first_of_rows(b: Builder, x: Array, values: Array, indices: Array, *, descending: bool) -> None:
    _by_blocks(b, x, values, indices, descending=descending)

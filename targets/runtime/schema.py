"""The schema of a compiled program as it is stored, which msgspec checks.

This is a stored format: a field may be added with a default, but none may go or change its meaning. Expressions lie
in one table of rows, each after those that it refers to, and everything else refers to them by their row.
"""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from schedules.ir import dtypes

DTYPES = (*dtypes.HELD, dtypes.INDEX, dtypes.REAL)
DTypeName: TypeAlias = Annotated[str, Meta(pattern=rf"^({'|'.join(DTYPES)})\Z")]
Index: TypeAlias = Annotated[int, Meta(ge=0)]


class Tagged(Struct, tag_field="kind"):
    """A record whose key ``kind`` says which subclass it is."""


class ConstRow(Tagged, tag="const"):
    dtype: DTypeName
    value: bool | int | str
    """A float is in hexadecimal, since strict JSON has no infinity or NaN, and may lose the sign of a zero."""


class VarRow(Tagged, tag="var"):
    dtype: DTypeName
    name: str


class AxisRow(Tagged, tag="axis"):
    name: str
    start: Index
    extent: Index
    reduces: bool


class CallRow(Tagged, tag="call"):
    dtype: DTypeName
    op: str
    operands: list[Index]


class ReadRow(Tagged, tag="read"):
    dtype: DTypeName
    tensor: int
    """Tells apart tensors that have the same name."""
    name: str
    shape: list[Index]
    indices: list[Index]


Row: TypeAlias = ConstRow | VarRow | AxisRow | CallRow | ReadRow


class ArrayRecord(Tagged, tag="array"):
    name: str
    dtype: DTypeName
    shape: list[Index]
    strides: list[Index] | None


class ScalarRecord(Tagged, tag="scalar"):
    variable: Index


class KernelRecord(Tagged, tag="kernel"):
    name: str
    label: str
    arrays: list[Index]
    """Positions among the array parameters, then the temporaries, then the status."""
    scalars: list[Index]
    extents: list[Index]
    threads: dict[str, Index]
    work: Index


class RepeatRecord(Tagged, tag="repeat"):
    variable: Index
    start: Index
    stop: Index
    kernels: list[KernelRecord]


class AccessRecord(Struct):
    stage: str
    read: Index
    dimension: Index
    axes: list[Index]
    path: list[Index]


class ProgramRecord(Struct):
    name: str
    requires: list[str]
    max_num_threads: int
    parameters: list[ArrayRecord | ScalarRecord]
    temporaries: list[ArrayRecord]
    steps: list[KernelRecord | RepeatRecord]
    faults: list[str]
    accesses: list[AccessRecord]
    limits: list[Index] = []

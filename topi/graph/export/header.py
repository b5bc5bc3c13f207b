"""The schema of a saved module's header, which msgspec checks. docs/formats.md describes it.

This is a stored format, and so are the fields of `Partition`, `Choice`, `Batching` and `Group`. A reader ignores
keys that it does not know, so a new key needs a default, and whatever an older reader must not ignore needs a new
version.
"""

from typing import TypeAlias

from msgspec import Struct

from targets.runtime.schema import Index, Tagged
from topi.dispatch.choices import Choice
from topi.graph.ir.results import Group
from topi.graph.runtime.program import Batching, Partition

Blob: TypeAlias = tuple[Index, Index]
"""A start and a length in bytes, counted from the end of the header."""


class PortRecord(Struct):
    name: str
    storage: Index
    shape: list[Index]
    strides: list[Index] | None


class StorageRecord(Struct):
    name: str
    home: str | None
    shape: list[Index]
    dtype: str
    data: Blob | None


class ExecutableRecord(Struct):
    target: str
    description: object
    """`targets.runtime.serialization` checks this, and the expressions."""
    binary: Blob
    source: Blob


class StepRecord(Tagged):
    name: str
    partition: Index
    inputs: list[tuple[Index, Index]]
    """Each is a storage and an offset."""
    outputs: list[tuple[Index, Index]]


class ComputeRecord(StepRecord, tag="compute"):
    operator: str
    program: Index
    in_place: list[Index]
    is_resumed: bool = False


class DelegatedRecord(StepRecord, tag="delegated"):
    target: str
    compiled: Blob
    shapes: list[list[Index]]


class SendRecord(StepRecord, tag="send"): ...


class FetchRecord(StepRecord, tag="fetch"): ...


class ArriveRecord(StepRecord, tag="arrive"):
    fetch: Index


class AssignRecord(StepRecord, tag="assign"):
    values: list[tuple[Index, Index]]


class MeasureRecord(StepRecord, tag="measure"):
    sizes: list[Index]


class CountRecord(StepRecord, tag="count"):
    size: Index


class RequireRecord(StepRecord, tag="require"):
    condition: Index


class ReserveRecord(StepRecord, tag="reserve"): ...


class BranchRecord(StepRecord, tag="branch"):
    condition: Index
    then: "list[AnyStep]"
    otherwise: "list[AnyStep]"


class WhileRecord(StepRecord, tag="while"):
    condition: Index
    body: "list[AnyStep]"


AnyStep: TypeAlias = (
    ComputeRecord
    | DelegatedRecord
    | SendRecord
    | FetchRecord
    | ArriveRecord
    | AssignRecord
    | MeasureRecord
    | CountRecord
    | RequireRecord
    | ReserveRecord
    | BranchRecord
    | WhileRecord
)


class CarryRecord(Struct):
    output: str
    input: str
    flag: Index
    axis: Index | None
    capacity: Index | None


class HostCodeRecord(Struct):
    binary: Blob
    variables: list[Index]


class Header(Struct):
    name: str
    target: str
    inputs: list[PortRecord]
    outputs: list[PortRecord]
    is_single: bool
    requirements: list[tuple[Index, str]]
    storages: list[StorageRecord]
    programs: list[ExecutableRecord]
    steps: list[AnyStep]
    partitions: list[Partition]
    choices: list[Choice]
    refusals: dict[str, dict[str, str]]
    expressions: object
    origin: str = ""
    batchings: list[Batching] = []
    groups: list[Group] = []
    carries: list[CarryRecord] = []
    host_code: HostCodeRecord | None = None

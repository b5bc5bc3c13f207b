"""Holds a task to what its operator meant at the call: what a definition reads may change, or differ on a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir.expr import Call, Const, walk
from schedules.te.tensor import operations_behind
from targets.cache import keep
from topi.core.code import is_followed
from topi.core.operator import Operator
from topi.state.tracking import check_for

_MOST_KEPT = 256
# A worker gets a new copy of a `DefinitionGuard` with each task.
_confirmed: dict[tuple[str, str], bool] = {}


class DefinitionGuard:
    def __init__(self, operator: Operator, outputs: Sequence[te.Tensor]) -> None:
        """`outputs` are what the definition has just given."""
        self._name = operator.name
        self.digest = _digest(outputs) if is_followed(operator.fdefault) else ""
        """It is empty for a built-in definition, which reads nothing outside its arguments."""
        self._check = check_for([operator.fdefault], ())
        self._is_here = True

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_check": None, "_is_here": False}

    def confirm(self, trace: Callable[[], Sequence[te.Tensor]]) -> None:
        """Raises unless the definition still gives the same. It is traced again only if it might not."""
        if not self.digest or (self._is_here and (self._check is None or self._check() is not None)):
            return
        if not self._is_here and (self._name, self.digest) in _confirmed:
            return
        if _digest(trace()) != self.digest:
            raise InvalidValueError(
                f"{self._name} reads something outside its arguments that has changed since its call on Dask's "
                "arrays, or that is different on this worker. Pass that as an argument."
            )
        keep(_confirmed, (self._name, self.digest), True, _MOST_KEPT)


def _digest(outputs: Sequence[te.Tensor]) -> str:
    """Hashes the constants and the operations, in an order that every process agrees on."""
    stages = [part for op in operations_behind(output.op for output in outputs) for part in op.parts]
    nodes = walk(
        *(value for stage in stages if isinstance(stage, te.ComputeOp) for value in stage.expressions)
    )
    words = [
        node.op if isinstance(node, Call) else repr(node.value)
        for node in nodes
        if isinstance(node, Call | Const)
    ]
    return hashlib.sha256(ascii((sorted(words), [output.shape for output in outputs])).encode()).hexdigest()

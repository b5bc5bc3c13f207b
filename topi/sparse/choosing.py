"""Says which definition and which registrations serve a call that has a sparse argument."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from genericfunc import ArgumentError, registry
from genericfunc.registry import Registration
from topi.core.csr import CSR, HOW_TO_ASK, LAYOUT
from topi.core.keys import Filter
from topi.core.operator import Operator
from topi.ops.layers import linear
from topi.ops.linalg import matmul
from topi.sparse import products

_described = functools.cache(registry.describe_default)


def definition_for(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Registration | None:
    """None if the operator's own is to get the matrix, as a user's does."""
    function: Callable[..., Any]
    if operator is matmul:
        x1, x2 = operator.bound(args, kwargs).args
        is_vector = getattr(x2, "ndim", None) == 1
        function = products.sparse_times_vector if is_vector else products.sparse_times_dense
        return _described(function if type(x1) is CSR else products.dense_times_sparse)
    if operator is linear:
        return _described(products.sparse_linear)
    # A compound, whose name joins those of its members, leaves the matrix to them.
    if operator.name.startswith("topi.") and not (
        operator.name.startswith("topi.sparse.") or "+" in operator.name
    ):
        raise ArgumentError(f"{operator.name} has no kernel for a sparse matrix. {HOW_TO_ASK}")
    return None


def asks_for_csr(registration: Registration) -> bool:
    return isinstance(registration.when, Filter) and LAYOUT in registration.when.layouts

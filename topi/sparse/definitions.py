"""Tells dispatch which definition serves a call that has a sparse argument."""

import functools
from collections.abc import Callable, Mapping, Sequence

from genericfunc import ArgumentError, registry
from genericfunc.registry import Registration
from topi.core.csr import CSR, HOW_TO_ASK
from topi.core.operator import Operator
from topi.dispatch.implementations import SparseSupport
from topi.ops.layers import linear
from topi.ops.linalg import matmul
from topi.sparse import products
from topi.sparse.checking import checked

_described = functools.cache(registry.describe_default)


def definition_for(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> Registration | None:
    """None if the operator's own is to get the matrix, as a user's does."""
    function: Callable[..., object]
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


SparseSupport.definition_for = definition_for
SparseSupport.checked = lambda value: checked(value) if type(value) is CSR else value

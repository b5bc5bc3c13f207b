"""Connects the dispatcher to the layers above it. Those that few programs need load on first use."""

import importlib
from collections.abc import Callable
from typing import Any

from topi.array import Array
from topi.core.operator import Operator
from topi.dispatch import hooks
from topi.dispatch.call_cache import bind_calls, explain_call


def _on_first_use(module: str, name: str) -> Callable[..., Any]:
    def call(*arguments: object) -> object:
        # The package comes first, or this could deadlock with a thread that imports the package.
        importlib.import_module(module.rpartition(".")[0])
        return getattr(importlib.import_module(module), name)(*arguments)

    return call


Operator._bind = bind_calls  # type: ignore[method-assign, assignment]
Operator._explain_call = explain_call
hooks.make_array = Array
hooks.tune = _on_first_use("topi.tuning.search", "at_first_dispatch")
hooks.map_chunks = _on_first_use("topi.cluster.blockwise", "lazily")
hooks.map_batches = _on_first_use("topi.cluster.batching", "over_batches")
hooks.sparse_definition = _on_first_use("topi.sparse.products", "definition_for")
hooks.check_sparse = _on_first_use("topi.sparse.checking", "check_all")

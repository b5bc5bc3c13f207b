"""Connects the dispatcher to the layers above it. Those that few programs need load on first use."""

import importlib
from collections.abc import Callable
from typing import Any

from topi.array import Array
from topi.core.operator import Operator
from topi.dispatch import hooks
from topi.dispatch.call_cache import bind_calls, explain_call


def _on_first_use(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments: getattr(importlib.import_module(module), name)(*arguments)


Operator._bind = bind_calls  # type: ignore[method-assign, assignment]
Operator._explain_call = explain_call
hooks.make_array = Array
hooks.tune = _on_first_use("topi.tuning.search", "at_first_dispatch")
hooks.map_chunks = _on_first_use("topi.cluster.blockwise", "lazily")
hooks.map_batches = _on_first_use("topi.cluster.batching", "over_batches")
hooks.sparse_definition = _on_first_use("topi.sparse.products", "definition_for")
hooks.check_sparse = _on_first_use("topi.sparse.checking", "check_all")

"""Converters: a generic function for each domain, operator and first opset."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import onnx.defs

from genericfunc import ArgumentError, GenericFunc, InvalidValueError, scope
from genericfunc.locking import LOCK
from targets.backend import or_current
from topi.graph.ir.nodes import Value
from topi.onnx.contrib import contrib_schema
from topi.onnx.parser import domain_of

Outputs = Value | Sequence[Value | None]
"""What a converter returns."""
F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The last whose meanings the converters were written for."""

_table: dict[tuple[str, str], dict[int, GenericFunc[..., Any]]] = {}
_defaults: dict[str, int] = {}


def _absent(*inputs: Any, **attributes: Any) -> Any:
    """The default of a converter that only some targets have."""


def register(
    op_type: str,
    *,
    domain: str = "",
    since: int = 1,
    key: str | Iterable[str] | None = None,
    priority: int = 0,
) -> Callable[[F], F]:
    """Registers a converter, for the opsets from `since` up to the next that has one.

    It takes the node's inputs by position, with None for one that is left out, and its attributes by keyword. It
    calls operators, and returns their results. It may also name the keywords ``opset``, and ``outputs`` for how
    many are wanted. With `key` it overrides on those targets; without, it replaces the default.
    """
    if not (isinstance(op_type, str) and isinstance(domain, str) and isinstance(since, int)):
        raise ArgumentError(
            'A converter is registered as in register("Gelu", domain="com.example", since=1).'
        )
    converted()  # The built-in ones must not come later, and replace this one.
    domain = domain_of(domain)

    def add(converter: F) -> F:
        with LOCK:
            versions = _table.setdefault((domain, op_type), {})
            if since not in versions:
                versions[since] = GenericFunc(_absent, f"onnx:{domain}:{op_type}:{since}")
            if key is None:
                versions[since].set_default(converter)
            else:
                versions[since].register(key, converter, priority=priority)
        return converter

    return add


def converted() -> Mapping[tuple[str, str], Mapping[int, GenericFunc[..., Any]]]:
    """The converters of each domain and operator, by their first opsets. This loads the built-in ones."""
    importlib.import_module("topi.onnx.converters")
    return _table


def converter_of(domain: str, op_type: str, opset: int) -> Callable[..., Any] | None:
    """The converter that the current target uses for this opset, if there is one."""
    target, versions = or_current(None), converted().get((domain, op_type), {})
    found = (versions[since].resolve(target) for since in sorted(versions, reverse=True) if since <= opset)
    return next((converter for converter in found if converter is not _absent), None)


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return contrib_schema(domain, op_type)


def newest_opset(domain: str) -> int | None:
    """The newest supported opset, or None for a domain that is not the standard's."""
    if domain not in NEWEST_OPSETS:
        return None
    return min(NEWEST_OPSETS[domain], int(onnx.defs.C.schema_version_map().get(domain, (1, 1))[1]))


def opset_problem(domain: str, opset: object) -> str | None:
    if not isinstance(opset, int) or isinstance(opset, bool):
        return f"An opset is an integer, not {opset!r}."
    newest, name = newest_opset(domain), domain or "ai.onnx"
    if opset < 1:
        return f"The opset of {name} is at least 1, not {opset}."
    if newest is not None and opset > newest:
        problem = f"The opset {opset} of {name} is newer than {newest}, the newest that"
        if opset <= NEWEST_OPSETS[domain]:
            return f"{problem} onnx {onnx.__version__} knows. Run `pip install --upgrade onnx`."
        return f"{problem} is known here."
    return None


def default_opset(domain: str = "") -> int:
    """What `dispatch` takes when it is given none: the one that was set, else the newest."""
    domain = domain_of(domain)
    registered = (max(versions) for (owner, _), versions in converted().items() if owner == domain)
    return _defaults.get(domain) or newest_opset(domain) or max(registered, default=1)


def set_default_opset(opset: int | None, domain: str = "") -> None:
    """Sets the default opset of `dispatch` for this process. None goes back to the newest."""
    if opset is not None and (problem := opset_problem(domain_of(domain), opset)):
        raise InvalidValueError(problem)
    _defaults[domain_of(domain)] = opset or 0
    scope.invalidate()

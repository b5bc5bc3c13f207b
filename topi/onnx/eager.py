"""One ONNX operator, run at once."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from genericfunc import ArgumentError, GenericFunc, InvalidValueError, scope
from genericfunc.tracing import is_tracing
from schedules.ir import dtypes
from targets.cache import keep
from targets.errors import DeviceError
from targets.runtime.arrays import common_device, device_for, view_of
from targets.runtime.native import call_table
from topi.core.arguments import is_chunked
from topi.core.tracer import Tracer
from topi.onnx import schemas
from topi.onnx.errors import MissingKernelError, MixedDevicesError
from topi.onnx.importer import Model, described
from topi.onnx.parser import Body, OnnxNode, Parser, check_closed, domain_of
from topi.onnx.registry import default_opset, opset_problem, schema_of
from topi.onnx.single_node import SingleNode
from topi.onnx.tensors import Tensors

_MOST_PROGRAMS = 1024
_programs: dict[Hashable, SingleNode] = {}


def dispatch(
    op_type: str,
    inputs: Sequence[object],
    attrs: Mapping[str, object] | None = None,
    *,
    domain: str = "",
    opset: int | None = None,
    num_outputs: int | None = None,
) -> list[Any]:
    """The outputs of one operator, computed where its inputs are. None stands for an input that is left out.

    Without `num_outputs` it gives those that the operator must have, or all if the schema cannot tell.
    """
    try:
        name, items = sys.intern(op_type), tuple(attrs.items()) if attrs else None
    except (TypeError, AttributeError):
        raise ArgumentError(
            'dispatch takes a name, a list and a dict, as in dispatch("Elu", [x], {"alpha": 2.0}).'
        ) from None
    return list(_dispatch(name, inputs, items, domain, opset, num_outputs))


def _run(*call: Any) -> Any:
    """The implementation of `dispatch`, with the attributes as pairs."""
    single, arrays = _prepared(*call)
    return single.run(arrays)


def _describe(call: Sequence[Any], keywords: Mapping[str, object]) -> Any:
    if any(view_of(value) for _, value in call[2] or ()):  # C would take it for an input.
        return None
    single, arrays = _prepared(*call)
    return single.launch(arrays) if all(given is None or view_of(given) for given in call[1]) else None


class _Dispatch(GenericFunc[..., Any]):
    def _bind(self) -> Callable[..., Any]:
        bound = super()._bind()
        return call_table(bound, _describe) if bound is _run and not is_tracing() else bound


_dispatch = _Dispatch(_run, "topi.onnx.dispatch")


def _prepared(
    op_type: str, inputs: Sequence[object], items: Any, domain: str, opset: int | None, outputs: int | None
) -> tuple[SingleNode, list[Any]]:
    if not isinstance(inputs, list | tuple) or not isinstance(domain, str):
        raise ArgumentError(f"The inputs of {op_type} are a list of arrays, and its domain is a string.")
    if outputs is not None and (not isinstance(outputs, int) or outputs < 1):
        raise InvalidValueError(f"num_outputs= is a positive integer, not {outputs!r}.")
    domain = domain_of(domain)
    opset = default_opset(domain) if opset is None else opset
    given = {
        f"input{at}": np.asarray(array) if isinstance(array, np.generic) else array
        for at, array in enumerate(inputs)
        if array is not None
    }
    _check_arrays(given, lambda device: described(op_type, domain, opset, device))
    key = op_type, domain, opset, outputs, tuple(given), _hashable(items)
    if (single := _programs.get(key)) is None:
        what = described(op_type, domain, opset, scope.current_target() or "cpu")
        parser, schema = Parser(Tensors()), schema_of(domain, op_type, opset)
        attributes = {name: _attribute(parser.plain(value), schema, name) for name, value in items or ()}
        if problem := opset_problem(domain, opset) or next(iter(parser.unsupported), None):
            raise MissingKernelError(f"{what}: {problem}")
        read = tuple("" if array is None else f"input{at}" for at, array in enumerate(inputs))
        written = tuple(f"output{at}" for at in range(outputs or schemas.required_outputs(schema) or 1))
        node = OnnxNode(op_type, domain, op_type, read, written, attributes)
        for subgraph in node.bodies:
            check_closed(subgraph)
        body, opsets = Body(tuple(given), written, [node]), {"": default_opset(), domain: opset}
        model = Model(op_type, body, opsets, counts_outputs=outputs is not None)
        single = keep(_programs, key, SingleNode(model), _MOST_PROGRAMS)
    return single, list(given.values())


def _check_arrays(arrays: Mapping[str, object], what: Callable[[object], str]) -> None:
    views, target = [], scope.entered_target()
    for name, array in (
        (name, each) for name, given in arrays.items() for each in (given if type(given) is list else [given])
    ):
        if isinstance(array, np.ndarray) and array.dtype.name not in dtypes.HELD:
            raise MissingKernelError(
                f"{what(target or 'cpu')}: The element type {array.dtype} is not supported."
            )
        if not isinstance(array, Tracer):
            if (view := view_of(array)) is None:
                kind = "one of Dask's" if is_chunked(array) else type(array).__name__
                raise ArgumentError(f"{what(target or 'cpu')}: {name!r} must be an array, not {kind}.")
            views.append((name, view))
    try:
        if views and not (device := common_device(views)).is_host:
            device_for(target or device.target, views)
    except DeviceError as error:
        devices = " and ".join(dict.fromkeys(view.device.name for _, view in views))
        raise MixedDevicesError(f"{what(devices)}: {error}") from None


def _attribute(value: object, schema: onnx.defs.OpSchema | None, name: str) -> object:
    """An attribute as a parsed model has it, and safe from later changes."""
    if not isinstance(value, np.ndarray):
        return value
    declared = schema.attributes.get(name) if schema else None
    is_tensor = declared is None or "TENSOR" in declared.type.name
    return value.copy() if is_tensor else tuple(value.tolist()) if value.ndim else value.item()


def _hashable(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value.SerializeToString() if hasattr(value, "SerializeToString") else repr(value)

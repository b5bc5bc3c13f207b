"""One ONNX operator, run at once."""

from __future__ import annotations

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
from topi.onnx.staging import Stages
from topi.onnx.tensors import Tensors

_MOST_PROGRAMS = 1024
_programs: dict[Hashable, Stages] = {}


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
    stages, arrays = _prepared(*call)
    return stages.run(arrays)


def _describe(call: Sequence[Any], keywords: Mapping[str, object]) -> Any:
    if any(view_of(value) for _, value in call[2] or ()):  # C would take it for an input.
        return None
    stages, arrays = _prepared(*call)
    return stages.launch(arrays) if all(given is None or view_of(given) for given in call[1]) else None


class _Dispatch(GenericFunc[..., Any]):
    def _bind(self) -> Callable[..., Any]:
        bound = super()._bind()
        return call_table(bound, _describe) if bound is _run and not is_tracing() else bound


_dispatch = _Dispatch(_run, "topi.onnx.dispatch")


def _prepared(
    op_type: str, inputs: Sequence[object], items: Any, domain: str, opset: int | None, outputs: int | None
) -> tuple[Stages, list[Any]]:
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
    if (stages := _programs.get(key)) is None:
        what = described(op_type, domain, opset, scope.current_target() or "cpu")
        parser = Parser(Tensors())
        attributes = {
            name: _attribute(parser.plain(value), schema_of(domain, op_type, opset), name)
            for name, value in items or ()
        }
        if problem := opset_problem(domain, opset) or next(iter(parser.unsupported), None):
            raise MissingKernelError(f"{what}: {problem}")
        count = outputs or schemas.required_outputs(schema_of(domain, op_type, opset)) or 1
        names = tuple(f"output{at}" for at in range(count))
        call = OnnxNode(
            op_type,
            domain,
            op_type,
            tuple(f"input{at}" if f"input{at}" in given else "" for at in range(len(inputs))),
            names,
            attributes,
        )
        for body in call.bodies:
            check_closed(body)
        model = Model(
            op_type,
            Body(tuple(given), names, [call]),
            {"": default_opset(), domain: opset},
            counts_outputs=outputs is not None,
        )
        stages = keep(_programs, key, Stages(model), _MOST_PROGRAMS)
    return stages, list(given.values())


def _check_arrays(arrays: Mapping[str, object], what: Callable[[object], str]) -> None:
    views, target = [], scope.entered_target()
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.dtype.name not in dtypes.STORED:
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
    is_tensor = (
        schema is None or name not in schema.attributes or "TENSOR" in schema.attributes[name].type.name
    )
    return value.copy() if is_tensor else tuple(value.tolist()) if value.ndim else value.item()


def _hashable(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value.SerializeToString() if hasattr(value, "SerializeToString") else repr(value)

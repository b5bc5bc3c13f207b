"""The interface that ``onnx.backend`` defines, so that ONNX's own tests can run here."""

from __future__ import annotations

import contextlib
import itertools
import unittest
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import onnx
from onnx.backend.base import BackendRep

from genericfunc import Error, InvalidValueError, Target
from genericfunc.target import TargetLike
from targets.backend import or_current
from targets.errors import UnsupportedError
from targets.machine import why_unavailable
from topi.graph import Module, compile
from topi.onnx.eager import dispatch
from topi.onnx.errors import MissingKernelError
from topi.onnx.loader import load

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class _RefusalError(MissingKernelError, unittest.SkipTest):
    """ONNX's runner would count its own exception for this as a pass."""


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise _RefusalError(str(error)) from error


class Prepared(BackendRep):  # type: ignore[misc]
    def __init__(self, module: Module) -> None:
        self.module = module

    def run(self, inputs: Any, **options: object) -> tuple[Any, ...]:
        """`inputs` is a list, a dict by name, or one array."""
        with _refusing():
            if isinstance(inputs, Mapping):
                outputs = self.module(**{name: _array(array) for name, array in inputs.items()})
            else:
                listed = inputs if isinstance(inputs, list | tuple) else [inputs]
                outputs = self.module(*map(_array, listed))
        return _Outputs(outputs if isinstance(outputs, tuple) else [outputs], self.module.output_names)


class _Outputs(tuple[Any, ...]):
    """A tuple that can also be indexed by the outputs' names."""

    _names: Sequence[str]

    def __new__(cls, arrays: Sequence[Any], names: Sequence[str] = ()) -> Self:
        made = super().__new__(cls, arrays)
        made._names = names
        return made

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


def _array(value: object) -> object:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _target(device: str, target: TargetLike | None) -> Target:
    kind, _, index = str(device).upper().partition(":")
    if kind not in ("CPU", "CUDA") or not (index or "0").isdecimal():
        raise InvalidValueError(
            f'A device is "CPU", "CUDA" or "CUDA:1", not {device!r}. For any other, pass target=.'
        )
    if target is not None or kind == "CPU":
        return or_current(target)
    return Target(f"cuda -index={index}" if index else "cuda")


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, target: TargetLike | None = None, **options: object
) -> Prepared:
    """Compiles a model for `target`, else for `device`. What is unsupported also raises ``unittest.SkipTest``."""
    with _target(device, target), _refusing():
        return Prepared(compile(load(model)))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    target: TargetLike | None = None,
    opset_version: int | None = None,
    **options: object,
) -> tuple[Any, ...]:
    """`inputs` has an array for each input that the node names."""
    names = [name for name in node.input if name]
    arrays = [inputs[name] for name in names] if isinstance(inputs, Mapping) else list(inputs)
    if len(arrays) != len(names):
        raise InvalidValueError(
            f"The node {node.op_type} has {len(names)} inputs, and is given {len(arrays)}."
        )
    supply = map(_array, arrays)
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    given, count = [next(supply) if name else None for name in node.input], len(node.output)
    with _target(device, target), _refusing():
        outputs = dispatch(
            node.op_type, given, attributes, domain=node.domain, opset=opset_version, num_outputs=count
        )
    return _Outputs(list(itertools.compress(outputs, node.output)), list(filter(None, node.output)))


def supports_device(device: str) -> bool:
    try:
        return why_unavailable(_target(device, "cpu" if str(device).upper() == "CPU" else None)) is None
    except Error:
        return False

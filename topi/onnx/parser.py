"""Reads a model's protos into plain structures, and refuses what is malformed."""

from __future__ import annotations

import functools
import graphlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy.typing as npt
import onnx
from onnx import AttributeProto

from topi.onnx.errors import MissingKernelError, ModelError
from topi.onnx.files import Weights
from topi.onnx.limits import DEEPEST_NESTING
from topi.onnx.tensors import Tensors


@attrs.frozen
class Reference:
    """In a function's body, an attribute of the node that calls it."""

    name: str


@attrs.frozen(eq=False)
class OnnxNode:
    """A node. An input or an output that is left out has the empty name."""

    name: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    overload: str = ""

    @property
    def bodies(self) -> list[Body]:
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Body)]

    @functools.cached_property
    def needs(self) -> tuple[str, ...]:
        """Its inputs, and what its subgraphs read from around it."""
        names = (*self.inputs, *(name for subgraph in self.bodies for name in subgraph.free))
        return tuple(dict.fromkeys(filter(None, names)))


@attrs.frozen(eq=False)
class Body:
    """A graph or a function. Each call comes after those that it reads."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: Sequence[OnnxNode]
    constants: Mapping[str, npt.NDArray[Any]] = attrs.field(factory=dict)
    free: Mapping[str, str] = attrs.field(factory=dict)
    """The names that it reads and does not define, each with a reader."""


@attrs.frozen(eq=False)
class Function:
    body: Body
    opsets: Mapping[str, int]
    defaults: Mapping[str, Any]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The opset of each domain. If a domain is imported several times, the highest counts."""
    return dict(sorted((domain_of(opset.domain), opset.version) for opset in imports))


class Parser:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._depth = tensors, 0
        self.unsupported: list[str] = []
        """Why some of the tensors were left out."""

    def graph(self, graph: onnx.GraphProto, weights: Weights | None = None) -> Body:
        self._depth += 1
        if self._depth > DEEPEST_NESTING:
            raise ModelError(f"Its subgraphs are nested more than {DEEPEST_NESTING} deep.")
        raw = weights or {}
        constants = {
            dense.name: self._tensor(dense, raw.get(at)) for at, dense in enumerate(graph.initializer)
        }
        constants |= {sparse.values.name: self._tensor(sparse) for sparse in graph.sparse_initializer}
        inputs = tuple(declared.name for declared in graph.input if declared.name not in constants)
        outputs = tuple(declared.name for declared in graph.output)
        body = _sorted(inputs, outputs, self._calls(graph.node), constants)
        self._depth -= 1
        return body

    def function(self, function: onnx.FunctionProto) -> Function:
        body = _sorted(tuple(function.input), tuple(function.output), self._calls(function.node), {})
        defaults = {default.name: self.attribute(default) for default in function.attribute_proto}
        return Function(body, opsets_of(function.opset_import), defaults)

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == AttributeProto.UNDEFINED:
            raise ModelError(f"The attribute {attribute.name!r} has no type.")
        return self.plain(onnx.helper.get_attribute_value(attribute))

    def plain(self, value: Any) -> Any:
        """An attribute's value with no proto in it."""
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensor(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value)
        return tuple(map(self.plain, value)) if isinstance(value, list | tuple) else value

    def _tensor(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, raw: Any = None) -> Any:
        try:
            if isinstance(tensor, onnx.SparseTensorProto):
                return self._tensors.sparse(tensor)
            return self._tensors.dense(tensor, raw)
        except MissingKernelError as error:
            self.unsupported.append(str(error))
            return None

    def _calls(self, nodes: Sequence[onnx.NodeProto]) -> list[OnnxNode]:
        return [
            OnnxNode(
                node.name or f"{node.op_type}_{place}",
                domain_of(node.domain),
                node.op_type,
                tuple(node.input),
                tuple(node.output),
                {attribute.name: self.attribute(attribute) for attribute in node.attribute},
                node.overload,
            )
            for place, node in enumerate(nodes)
        ]


def check_closed(body: Body) -> None:
    for name, reader in body.free.items():
        raise ModelError(f"{reader} names the value {name!r}, which is missing: nothing defines it.")


def _sorted(
    inputs: tuple[str, ...], outputs: tuple[str, ...], calls: Sequence[OnnxNode], constants: Mapping[str, Any]
) -> Body:
    writers: dict[str, int | None] = {}
    written = [(name, place) for place, call in enumerate(calls) for name in call.outputs]
    for name, place in [*((name, None) for name in (*inputs, *constants)), *written]:
        if name and name in writers:
            raise ModelError(f"The value {name!r} is defined twice.")
        writers[name] = place
    free = {name: f"The node {call.name!r}" for call in calls for name in call.needs if name not in writers}
    free |= {name: "An output" for name in outputs if name not in writers and name not in free}
    sorter = graphlib.TopologicalSorter[int]()
    for place, call in enumerate(calls):
        sorter.add(place, *(writer for name in call.needs if (writer := writers.get(name)) is not None))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name = calls[error.args[1][0]].name
        raise ModelError(f"Its graph has a cycle, through the node {name!r}.") from None
    ready, ordered = list[int](), []
    while sorter.is_active():  # A file that is already in order keeps its own.
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        ordered.append(calls[place := heapq.heappop(ready)])
        sorter.done(place)
    return Body(inputs, outputs, ordered, constants, free)

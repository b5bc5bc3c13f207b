"""Holds a node against ONNX's schema for it, and finds the body that the standard defines it by."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.defs import OpSchema

from genericfunc.errors import close_names
from topi.graph.ir.nodes import Value
from topi.onnx.containers import Nothing
from topi.onnx.errors import InferenceError, MissingKernelError
from topi.onnx.parser import Function, OnnxNode, Parser
from topi.onnx.tensors import Tensors, code_of, type_name

_OPTION = OpSchema.FormalParameterOption
_NUMBER = (int, float, np.integer, np.floating)
_KINDS: dict[str, Any] = {"INT": (int, np.integer), "FLOAT": _NUMBER, "STRING": str, "TENSOR": np.ndarray}


def _check_count(side: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        wanted = f"at least {least}" if most > 1 << 30 else f"{least} to {most}"
        raise InferenceError(f"It has {least if least == most else wanted} {side}, not {count}.")


def check(
    schema: OpSchema, inputs: Sequence[Value | None], attributes: Mapping[str, object], outputs: int | None
) -> None:
    optional = (formal.option == _OPTION.Optional for formal in schema.inputs[len(inputs) : schema.min_input])
    _check_count("inputs", len(inputs) + sum(optional), schema.min_input, schema.max_input)
    if outputs is not None:
        _check_count("outputs", outputs, schema.min_output, schema.max_output)
    known, formals, chosen = schema.attributes, schema.inputs, dict[str, tuple[str, object]]()
    for name, value in attributes.items():
        if name not in known:
            raise InferenceError(f"It has no attribute {name!r}. {close_names(name, known)}")
        kind = known[name].type.name
        parts = value if isinstance(value, tuple) else [value]
        wanted = _KINDS.get(kind.removesuffix("S"), object)
        if kind.endswith("S") != (parts is value) or not all(isinstance(part, wanted) for part in parts):
            raise InferenceError(f"Its attribute {name!r} is of the type {kind}, not {value!r}.")
    for name in (name for name, attribute in known.items() if attribute.required and name not in attributes):
        raise InferenceError(f"It needs the attribute {name!r}.")
    for place, value in enumerate(inputs):
        formal = formals[min(place, len(formals) - 1)]
        if value is None:
            if formal.option != _OPTION.Optional and formal.is_homogeneous:
                raise InferenceError(f"Its input {formal.name!r} cannot be left out.")
            continue
        if not isinstance(value, Value):
            kind, name = (
                ("optional", "an empty optional") if isinstance(value, Nothing) else ("seq", "a sequence")
            )
            if not any(f"{kind}(" in spelling for spelling in formal.types):
                raise InferenceError(f"Its input {formal.name!r} cannot be {name}.")
            continue
        spelling = f"tensor({type_name(code_of(value.dtype))})"
        if spelling not in formal.types and f"optional({spelling})" not in formal.types:
            legal = sorted(each[7:-1] for each in formal.types if each.startswith("tensor("))
            choices = ", ".join(legal) or "no tensors"
            raise InferenceError(
                f"Its input {formal.name!r} cannot be {value.dtype}. The choices are {choices}."
            )
        other, dtype = chosen.setdefault(formal.type_str, (formal.name, value.dtype))
        if formal.is_homogeneous and dtype != value.dtype:
            raise InferenceError(
                f"Its inputs {other!r} and {formal.name!r} must have one type, not {dtype} and {value.dtype}."
            )


def wanted_outputs(schema: OpSchema, names: Sequence[str]) -> int:
    """How many a node has, but for the optional ones at the end that it leaves out by an empty name."""
    count, formals = len(names), schema.outputs
    while (
        1 < count <= len(formals) and not names[count - 1] and formals[count - 1].option == _OPTION.Optional
    ):
        count -= 1
    return count


def required_outputs(schema: OpSchema | None) -> int | None:
    """How many outputs a node must have, or None if the schema cannot tell."""
    options = [formal.option for formal in schema.outputs] if schema is not None else []
    return None if _OPTION.Variadic in options else options.count(_OPTION.Single) or None


@functools.cache
def defaults_of(schema: OpSchema) -> dict[str, Any]:
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {name: Parser(Tensors()).attribute(value) for name, value in defaults.items() if value.type}


def has_body(schema: OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def body_of(
    schema: OpSchema,
    call: OnnxNode,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    opset: int,
) -> Function:
    dependent = schema.context_dependent_function_opset_versions
    versions = [*dependent, *schema.function_opset_versions]
    version = max((candidate for candidate in versions if candidate <= opset), default=min(versions))
    if version in dependent:
        node = helper.make_node(call.op_type, call.inputs, call.outputs, domain=call.domain)
        for name, value in attributes.items():
            node.attribute.append(_attribute(name, value, schema))
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [_type(value).SerializeToString() for value in inputs]
            )
        except Exception as error:  # Whatever the schema's own C++ throws.
            raise InferenceError(
                f"ONNX's definition of it refuses these inputs and attributes: {error}"
            ) from None
    else:
        text = schema.get_function_with_opset_version(version)
    proto = onnx.FunctionProto.FromString(text)
    if not proto.node:
        raise MissingKernelError("ONNX gives no definition of it for these inputs and attributes.")
    parser = Parser(Tensors())
    function = parser.function(proto)
    if parser.unsupported:
        raise MissingKernelError(parser.unsupported[0])
    return Function(function.body, function.opsets, {**defaults_of(schema), **function.defaults})


def _attribute(name: str, value: Any, schema: OpSchema) -> onnx.AttributeProto:
    kind = int(schema.attributes[name].type.value)
    if kind == onnx.AttributeProto.GRAPH:
        raise MissingKernelError(f"Its attribute {name!r} is a graph, which is not supported here.")
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    return helper.make_attribute(
        name, float(value) if kind == onnx.AttributeProto.FLOAT else value, attr_type=kind
    )


def _type(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    # A size that varies must not decide the body.
    shape = [size if type(size) is int else None for size in value.shape]
    return helper.make_tensor_type_proto(code_of(value.dtype), shape)

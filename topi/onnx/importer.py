"""Records a model's nodes as calls of operators: by their converters, or by expanding the functions that they are."""

import collections
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self

import attrs
from onnx.defs import OpSchema

from genericfunc import Error, signatures
from genericfunc.scope import assigned
from schedules import ExpressionTypeError
from schedules.ir.expr import Expr
from targets.backend import or_current
from targets.errors import UnsupportedError
from topi.graph.ir import trace
from topi.graph.ir.nodes import Value
from topi.graph.ir.trace import Recorder
from topi.onnx import limits, partial_eval, schemas
from topi.onnx.containers import Appended, Items, Nothing, Rows
from topi.onnx.errors import InferenceError, MissingKernelError, ModelError
from topi.onnx.limits import DEEPEST_NESTING, FREE_NODES, MOST_FOLDED_BYTES, MOST_NODES, MOST_TRIPS
from topi.onnx.parser import Body, Function, OnnxNode, Reference
from topi.onnx.registry import OLDEST_OPSET, converter_of, schema_of
from topi.onnx.repeats import Repeats

Scope = MutableMapping[str, Any]
"""By name, a value or one of `containers`."""
_NO_ARRAYS = (type(None), Items, Rows, Appended, Nothing)
_MISTAKES = (Error, ValueError, TypeError, LookupError, ArithmeticError)


@attrs.frozen(eq=False)
class Model:
    name: str
    body: Body
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], Function] = attrs.field(factory=dict)
    """The local functions, by domain, name and overload."""
    weight_bytes: int = 0
    counts_outputs: bool = True
    """False for an eager call that leaves the number of its outputs to the operator."""

    @functools.cached_property
    def most_nodes(self) -> int:
        """How many nodes it may have once its functions are expanded and its loops unrolled."""
        written = sum(map(_written, (self.body, *(function.body for function in self.functions.values()))))
        return min(MOST_NODES, FREE_NODES + MOST_TRIPS * written)


def _written(body: Body) -> int:
    return len(body.calls) + sum(_written(subgraph) for call in body.calls for subgraph in call.bodies)


@attrs.frozen
class _Frame:
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    depth: int = 0

    def resolved(self, attributes: Mapping[str, object]) -> dict[str, object]:
        """A node's attributes, with the caller's in place of references. Those that it lacks are left out."""
        found = {
            name: self.attributes.get(value.name) if isinstance(value, Reference) else value
            for name, value in attributes.items()
        }
        return {name: value for name, value in found.items() if value is not None}


class GraphConverter:
    def __init__(self, model: Model, recorder: Recorder, evaluator: partial_eval.PartialEvaluator) -> None:
        self._model, self._recorder, self._evaluator = model, recorder, evaluator
        self._calls = self._checked = self._folded_bytes = 0
        self._places = itertools.count()
        self._fixed: set[Value] = set()
        self._named: set[Value] = set(recorder.inputs)
        self._repeats = {recorder: Repeats()}
        self._converters: dict[tuple[str, str, str, int], Callable[..., Any] | None] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        token = partial_eval.current.set(self._evaluator)
        try:
            yield self
        finally:
            partial_eval.current.reset(token)
            self._recorder.standing_for = ()

    def constants(self, body: Body) -> dict[str, Any]:
        made = {name: trace.constant(name, data) for name, data in body.constants.items()}
        self._named.update(made.values())
        return made

    def convert(self, call: OnnxNode, scope: Scope) -> list[Any]:
        """One of the model's own nodes. What it records has its name, and its outputs have theirs."""
        self._recorder.standing_for = (call.name,)
        self._evaluator.start_node(next(self._places))
        results = self._call(call, scope, _Frame(self._model.opsets))
        for name, value in zip(call.outputs, results, strict=False):
            if name and isinstance(value, Value) and value not in self._named:
                value.name = name
                self._named.add(value)
        return results

    def _count(self, frame: _Frame) -> None:
        self._calls += 1
        if self._calls > self._model.most_nodes or frame.depth > DEEPEST_NESTING:
            raise ModelError(
                f"It expands to more than {self._model.most_nodes:,} nodes, or more than {DEEPEST_NESTING} levels."
            )

    def _call(self, call: OnnxNode, scope: Scope, frame: _Frame) -> list[Any]:
        self._count(frame)
        opset = frame.opsets.get(call.domain) or self._model.opsets.get(call.domain, 1)
        with _in_the_name_of(call, opset):
            results = self._results(call, opset, scope, frame)
            for name, result in itertools.zip_longest(call.outputs, results):
                if name and result is not None:
                    scope[name] = result
                elif name:
                    raise InferenceError(
                        f"It gives {len(results)} outputs, and {len(call.outputs)} are asked for."
                    )
            sizes = (size for result in results if isinstance(result, Value) for size in result.shape)
            if any(limits.is_too_long(size) for size in sizes if isinstance(size, Expr) and size.operands):
                raise ExpressionTypeError("The size of its result is too long a formula of symbolic sizes.")
        self._limit_folding(call)
        return results

    def _results(self, call: OnnxNode, opset: int, scope: Scope, frame: _Frame) -> list[Any]:
        if (kind := (call.domain, call.op_type, call.overload, opset)) not in self._converters:
            if problem := missing(call, opset, self._model):
                raise MissingKernelError(problem)
            self._converters[kind] = converter_of(call.domain, call.op_type, opset)
        inputs, attributes = [scope.get(name) for name in call.inputs], frame.resolved(call.attributes)
        while inputs and inputs[-1] is None:
            inputs.pop()
        repeats = None if kind[:3] in self._model.functions else self._repeats.get(self._recorder)
        if repeats is None or (key := repeats.key(call, inputs, attributes)) is None:
            return self._converted(call, opset, inputs, attributes, scope, frame)
        if (results := repeats.recalled((key, opset))) is None:
            results = self._converted(call, opset, inputs, attributes, scope, frame)
            repeats.remember((key, opset), inputs, results)
        return results

    def _converted(
        self,
        call: OnnxNode,
        opset: int,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        scope: Scope,
        frame: _Frame,
    ) -> list[Any]:
        schema = schema_of(call.domain, call.op_type, opset)
        converter = self._converters[call.domain, call.op_type, call.overload, opset]
        function = self._model.functions.get((call.domain, call.op_type, call.overload))
        outputs = len(call.outputs) if frame.depth or self._model.counts_outputs else None
        if schema is not None and function is None:
            schemas.check(schema, inputs, attributes, outputs)
            outputs = outputs and schemas.wanted_outputs(schema, call.outputs)
        if converter is not None and (function is None or schema is None):
            subgraphs = {
                name: functools.partial(self._subgraph, body, scope, frame)
                for name, body in attributes.items()
                if isinstance(body, Body)
            }
            extras = {"opset": opset, "outputs": outputs}
            try:
                returned = _called(converter, inputs, attributes | subgraphs, extras, schema)
            except MissingKernelError:
                if function is None and not schemas.has_body(schema):
                    raise
            else:
                listed = returned if isinstance(returned, tuple | list) else [returned]
                return [
                    result if isinstance(result, _NO_ARRAYS) else self._recorder.value_of(result)
                    for result in listed
                ]
        function = function or schemas.body_of(schema, call, inputs, attributes, opset)
        inner = _Frame(function.opsets, {**function.defaults, **attributes}, frame.depth + 1)
        if len(inputs) > len(function.body.inputs):
            raise InferenceError(f"It has {len(function.body.inputs)} inputs, not {len(inputs)}.")
        pairs = zip(function.body.inputs, inputs, strict=False)
        return self._body(function.body, {name: value for name, value in pairs if value is not None}, inner)

    def _subgraph(self, body: Body, scope: Scope, frame: _Frame, /, *inputs: Value) -> list[Any]:
        if len(inputs) != len(body.inputs):
            raise InferenceError(f"Its subgraph has {len(body.inputs)} inputs, and is given {len(inputs)}.")
        self._count(frame)  # A trip of a loop costs time even if its body is empty.
        own = self.constants(body) | dict(zip(body.inputs, inputs, strict=True))
        inner, is_held = (
            attrs.evolve(frame, depth=frame.depth + 1),
            trace.current_recorder() is not self._recorder,
        )
        with self._recording_into(trace.current_recorder()):
            return self._body(body, collections.ChainMap(own, scope), inner, names_nodes=is_held)

    @contextlib.contextmanager
    def _recording_into(self, recorder: Recorder) -> Iterator[None]:
        outer = self._recorder, self._evaluator, self._checked
        if recorder is not self._recorder:
            self._recorder, self._evaluator, self._checked = recorder, self._evaluator.nested(recorder), 0
        try:
            with assigned(partial_eval.current, self._evaluator):
                yield
        finally:
            if recorder is not outer[0]:
                self._recorder, self._evaluator, self._checked = outer

    def _body(self, body: Body, scope: Scope, frame: _Frame, *, names_nodes: bool = False) -> list[Any]:
        for call in body.calls:
            if names_nodes:
                self._recorder.standing_for = (call.name,)
            self._call(call, scope, frame)
        return [scope.get(name) for name in body.outputs]

    def _limit_folding(self, call: OnnxNode) -> None:
        for node in self._recorder.nodes[self._checked :]:
            is_fixed = all(value.constant is not None or value in self._fixed for value in node.inputs)
            if is_fixed and not (node.call.has_symbols or node.control):
                self._fixed.update(node.outputs)
                self._folded_bytes += sum(output.size * output.dtype.itemsize for output in node.outputs)
        self._checked = len(self._recorder.nodes)
        limit = MOST_FOLDED_BYTES + 8 * self._model.weight_bytes
        if self._model.counts_outputs and self._folded_bytes > limit:
            raise ModelError(
                f"By the node {call.name!r}, it computes {self._folded_bytes:,} bytes from constants alone, and the "
                f"limit for folding them is {limit:,}."
            )


def missing(call: OnnxNode, opset: int, model: Model) -> str | None:
    """Why nothing implements this call, whatever its inputs."""
    if (call.domain, call.op_type, call.overload) in model.functions:
        return None
    at = functools.partial(schema_of, call.domain, call.op_type)
    schema, newest = at(opset), at(1 << 30)
    if schema is None and newest is not None and newest.since_version > opset:
        return "The operator came in a later opset."
    is_old = not call.domain and opset < OLDEST_OPSET and schema is not None
    if is_old and schema.since_version != at(OLDEST_OPSET).since_version:
        return f"Its meaning before opset {OLDEST_OPSET} is not supported. onnx.version_converter can raise the opset."
    if converter_of(call.domain, call.op_type, opset) is None and not schemas.has_body(schema):
        return "There is no kernel for it. topi.onnx.register adds one."
    return None


def described(op_type: str, domain: str, opset: int, device: object) -> str:
    return f"{op_type} (domain {domain or 'ai.onnx'}, opset {opset}, on {device})"


@contextlib.contextmanager
def _in_the_name_of(call: OnnxNode, opset: int) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except _MISTAKES as error:
        node = f"The node {call.name!r}, " if call.name != call.op_type else ""
        what = f"{node}{described(call.op_type, call.domain, opset, or_current(None))}"
        kind = MissingKernelError if isinstance(error, UnsupportedError) else InferenceError
        is_explained = isinstance(error, Error)
        cause = error if is_explained else f"Its inputs and attributes do not fit together ({error})."
        raise kind(f"{what}: {cause}") from error


_signature = functools.lru_cache(maxsize=1024)(signatures.of)


def _called(
    converter: Callable[..., Any],
    inputs: Sequence[Value | None],
    attributes: Mapping[str, object],
    extras: Mapping[str, object],
    schema: OpSchema | None,
) -> object:
    """An input or an attribute that the converter does not know is refused, never ignored."""
    parameters = _signature(converter).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if len(inputs) > positional and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise MissingKernelError(f"Its converter takes {positional} inputs, not {len(inputs)}.")
    keywords = {name: value for name, value in extras.items() if name in parameters}
    for name, value in attributes.items():
        if name in parameters or inspect.Parameter.VAR_KEYWORD in kinds:
            keywords[name] = value
        elif schema is None or repr(schemas.defaults_of(schema).get(name)) != repr(value):
            raise MissingKernelError(f"Its converter does not take {name}={value!r}.")
    return converter(*inputs, **keywords)

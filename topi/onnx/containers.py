"""ONNX's sequences and optionals. They exist only while a model is converted: a graph holds just their arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs

from topi.graph.ir.nodes import Value
from topi.graph.ir.results import Group
from topi.onnx.errors import MissingKernelError
from topi.ops import views


@attrs.frozen(eq=False)
class Items:
    """A sequence whose length is known."""

    values: tuple[Value, ...]


@attrs.frozen(eq=False)
class Rows:
    """A sequence of arrays of one shape, as the rows of one array. Its length may be symbolic."""

    stack: Value

    @property
    def values(self) -> tuple[Value, ...]:
        """This needs the value of its length."""
        return tuple(views.unstack(self.stack)) if int(self.stack.shape[0]) else ()


@attrs.frozen(eq=False)
class Appended:
    """In the body of a loop, the sequence at the place `origin` of the state, with what this trip has added."""

    origin: int
    added: tuple[Value, ...] = ()

    @property
    def values(self) -> tuple[Value, ...]:
        raise MissingKernelError(
            "A loop's body may only add to the end of a sequence, unless the loop is unrolled."
        )


class Nothing:
    """An optional with no element. One with an element is just that."""


OnnxSequence: TypeAlias = Items | Rows | Appended
Held: TypeAlias = Value | OnnxSequence | Nothing


def held(given: Any) -> Held:
    """What stands for a call's input: a value, a list of them, or None."""
    return Nothing() if given is None else Items(tuple(given)) if isinstance(given, list | tuple) else given


def as_result(value: Held) -> Any:
    """Undoes `held`."""
    return value if isinstance(value, Value) else None if isinstance(value, Nothing) else list(value.values)


def flattened(names: Sequence[str], results: Sequence[Held]) -> tuple[dict[str, Value], tuple[Group, ...]]:
    """A graph's outputs, and how they make up these results."""
    outputs, groups = dict[str, Value](), []
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Value | Rows):
            outputs[name] = result if isinstance(result, Value) else result.stack
            groups.append(Group(name, "array" if isinstance(result, Value) else "rows", 1))
        elif isinstance(result, Nothing):
            groups.append(Group(name, "none", 0))
        else:
            outputs |= {f"{name}[{at}]": value for at, value in enumerate(result.values)}
            groups.append(Group(name, "list", len(result.values)))
    return outputs, () if all(group.kind == "array" for group in groups) else tuple(groups)

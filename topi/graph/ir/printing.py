"""A graph as text, and as Graphviz's language."""

from collections.abc import Iterable, Sequence
from typing import Any

from topi.graph.ir.nodes import Graph, Node, Value, type_text

_WIDEST = 48
_COLOURS = ("#e5e7eb", "#bfdbfe", "#bbf7d0", "#fde68a", "#fbcfe8", "#ddd6fe", "#fed7aa", "#a5f3fc")


class _Name(str):
    __slots__ = ()
    __repr__ = str.__str__


def listing(graph: Graph) -> str:
    constants = [
        value for value in dict.fromkeys([*graph.readers, *graph.outputs]) if value.constant is not None
    ]
    lines = [f"{each!r} = constant" for each in constants]
    lines += [f"require {condition}  # {name}" for condition, name in graph.requirements.items()]
    for node in graph.nodes:
        if node.members:
            lines += [f"fused {node.operator.name}:", *(f"    {_line(graph, each)}" for each in node.members)]
        else:
            lines.append(_line(graph, node))
    lines.append(f"return {', '.join(each.name for each in graph.outputs)}")
    return "\n    ".join([f"graph {graph.name}({', '.join(map(repr, graph.inputs))}):", *lines])


def _line(graph: Graph, node: Node) -> str:
    args, kwargs = node.call.rebuilt([_Name(each.name) for each in node.inputs])
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    outputs = [
        f"{each!r}{f' in order {graph.orders[each]}' if each in graph.orders else ''}"
        for each in node.outputs
    ]
    return f"{', '.join(outputs)} = {node.operator.name}({', '.join(words)})"


def drawing(graph: Graph) -> str:
    places = {node: place for place, node in enumerate(graph.nodes)}
    boxes = [(node.name, node.operator.name, 0) for node in graph.nodes]
    arrows: list[tuple[int | str, int | str, str]] = [
        (places[graph.writers[value]] if value in graph.writers else value.name, places[node], _type(value))
        for node in graph.nodes
        for value in dict.fromkeys(node.inputs)
        if value.constant is None
    ]
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        arrows.append(
            (places[graph.writers[value]] if value in graph.writers else value.name, name, _type(value))
        )
    return digraph(graph.name, boxes, arrows)


def digraph(
    name: str,
    boxes: Sequence[tuple[str, str, int]],
    arrows: Iterable[tuple[int | str, int | str, str]],
    partitions: Sequence[str] = (),
) -> str:
    """A box has a name, a second line and a partition. An arrow's end is a box's number, or a port's name."""
    lines = ['node [shape=oval, fontname="sans-serif"];']
    for place, (title, detail, partition) in enumerate(boxes):
        label, colour = _quoted(f"{title}\n{detail}"), _COLOURS[partition % len(_COLOURS)]
        lines.append(f'n{place} [label={label}, shape=box, style=filled, fillcolor="{colour}"];')
    for partition, label in enumerate(partitions):
        inside = " ".join(f"n{place};" for place, box in enumerate(boxes) if box[2] == partition)
        lines.append(f"subgraph cluster_{partition} {{ label={_quoted(label)}; {inside} }}")
    ports: dict[Any, str] = {}
    for *ends, label in arrows:
        for side, end in enumerate(ends):
            if isinstance(end, str) and (side, end) not in ports:
                ports[side, end] = f"p{len(ports)}"
                lines.append(f"{ports[side, end]} [label={_quoted(end)}];")
        source, destination = (ports.get((side, end), f"n{end}") for side, end in enumerate(ends))
        lines.append(f"{source} -> {destination} [label={_quoted(str(label))}];")
    return "\n  ".join([f"digraph {_quoted(name)} {{", *lines]) + "\n}\n"


def _type(value: Value) -> str:
    return type_text(value.dtype, value.shape)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def table(rows: Sequence[Sequence[str]]) -> str:
    """Indented, in columns. A very long cell pushes only its own row aside."""
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

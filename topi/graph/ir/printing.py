"""A graph as text, and as Graphviz's language."""

from collections.abc import Iterable, Mapping, Sequence

from topi.graph.ir.nodes import Node, Order, Value, type_text

_WIDEST = 48
_COLOURS = ("#e5e7eb", "#bfdbfe", "#bbf7d0", "#fde68a", "#fbcfe8", "#ddd6fe", "#fed7aa", "#a5f3fc")


class _Name(str):
    __slots__ = ()
    __repr__ = str.__str__


def listing(nodes: Sequence[Node], orders: Mapping[Value, Order]) -> list[str]:
    lines = []
    for node in nodes:
        if node.members:
            lines.append(f"fused {node.operator.name}:")
            lines += [f"    {line}" for line in listing(node.members, orders)]
            continue
        if control := node.control:
            made = [*map(repr, node.outputs if control.bodies else ()), *map(str, control.sizes)]
            given = ", ".join(value.name for value in node.inputs)
            lines.append(f"{', '.join(made)} = {node.operator.__name__}({given}){':' * bool(control.bodies)}")
            lines += [f"    {line}" for body in control.bodies for line in repr(body).splitlines()]
            continue
        args, kwargs = node.call.rebuilt([_Name(value.name) for value in node.inputs])
        words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        outputs = [
            f"{value!r} in order {orders[value]}" if value in orders else repr(value)
            for value in node.outputs
        ]
        lines.append(f"{', '.join(outputs)} = {node.operator.name}({', '.join(words)})")
    return lines


def drawing(name: str, nodes: Sequence[Node], outputs: Iterable[tuple[str, Value]]) -> str:
    writers = {value: place for place, node in enumerate(nodes) for value in node.outputs}
    reads = [(place, value) for place, node in enumerate(nodes) for value in dict.fromkeys(node.inputs)]
    ends: list[tuple[int | str, Value]] = [(place, value) for place, value in reads if value.constant is None]
    arrows = [
        (writers.get(value, value.name), end, type_text(value.dtype, value.shape))
        for end, value in (*ends, *outputs)
    ]
    return digraph(name, [(node.name, node.operator.name, 0) for node in nodes], arrows)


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
    ports: dict[tuple[int, int | str], str] = {}
    for *ends, label in arrows:
        for side, end in enumerate(ends):
            if isinstance(end, str) and (side, end) not in ports:
                ports[side, end] = f"p{len(ports)}"
                lines.append(f"{ports[side, end]} [label={_quoted(end)}];")
        source, destination = (ports.get((side, end), f"n{end}") for side, end in enumerate(ends))
        lines.append(f"{source} -> {destination} [label={_quoted(str(label))}];")
    return "\n  ".join([f"digraph {_quoted(name)} {{", *lines]) + "\n}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def table(rows: Sequence[Sequence[str]]) -> str:
    """Indented, in columns. A very long cell pushes only its own row aside."""
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

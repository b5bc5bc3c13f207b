"""The C of each form of ``wgmma``. It names every accumulator, which is too many to write out among the snippets."""

import re

_NAME = re.compile(r"wgmma(\d+)_(b?f16)_(terms|lines|registers)_(terms|lines)")
_PANEL = "const void *{0}, unsigned {0}_offset, unsigned {0}_band"
_DESCRIPTOR = '"l"(descriptor_u64({0}, {0}_offset, {0}_band))'


def definition(name: str) -> str | None:
    """Of the function with this name, if it is one of these.

    The name has the columns, the type, and for each operand whether its terms or its lines are neighbours.
    """
    if (form := _NAME.fullmatch(name)) is None:
        return None
    width, dtype, rows, columns = int(form[1]), *form.groups()[1:]
    count = width // 2
    # For each eight columns, a thread has two sums of its upper row and then two of its lower one.
    places = [at % 4 // 2 * (width // 4) + at // 4 * 2 + at % 2 for at in range(count)]
    if rows == "registers":
        parameter, inputs = "const unsigned *rows", [f'"r"(rows[{at}])' for at in range(4)]
        first, transposed = f"{{{_numbered(count, 4)}}}", [columns]
    else:
        parameter, inputs = _PANEL.format("rows"), [_DESCRIPTOR.format("rows")]
        first, transposed = f"%{count}", [rows, columns]
    flags = ", ".join(str(int(order == "lines")) for order in transposed)
    outputs = [f'"+f"(sums[{place}])' for place in places]
    return "\n      ".join([
        f"static __device__ inline void {name}_u32(float *sums, {parameter}, {_PANEL.format('columns')}) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} {{"',
        *(f'"{_numbered(at, 16)}{", " * (at + 16 < count)}"' for at in range(0, count, 16)),
        f'"}}, {first}, %{count + len(inputs)}, 1, 1, 1, {flags};" :',
        ",\n      ".join(", ".join(outputs[at : at + 8]) for at in range(0, count, 8)),
        f': {", ".join(inputs)}, {_DESCRIPTOR.format("columns")} : "memory");\n}}',
    ])  # fmt: skip


def _numbered(first: int, count: int) -> str:
    return ", ".join(f"%{at}" for at in range(first, first + count))

"""x86's and Arm's instructions for products of small integers, as intrinsics that each work out a tile."""

import attrs

from schedules import te
from schedules.analysis import dot_intrinsic
from targets import Facts

_TILE = """
{S} tile[{height}][{vectors}];
{for_tile} tile[i][j] = load_{S}(sums + i * sums_stride0 + j * {lanes});
for (int k = 0; k < {depth}; k++) {{
  {for_tile} {{
    {U} row = splat_{U}(rows[i * rows_stride0 + k]), column = load_{U}(columns + k * columns_stride0 + j * {lanes});
    {S} sum = tile[i][j];
    {step}
    tile[i][j] = sum;
  }}
}}
{for_tile} store_{S}(sums + i * sums_stride0 + j * {lanes}, tile[i][j]);
"""
_UNROLL = '_Pragma("GCC unroll 8")'
_FOR_TILE = f"{_UNROLL} for (int i = 0; i < {{height}}; i++) {_UNROLL} for (int j = 0; j < {{vectors}}; j++)"


@attrs.frozen
class Instruction:
    name: str
    types: tuple[str, str]
    """The types of the integers in a row's words, and in a column's."""
    step: str
    """Adds the dots of ``row`` and ``column`` to ``sum``."""

    def tile(self, height: int, vectors: int, lanes: int, depth: int) -> te.Intrinsic:
        sizes = {"height": height, "vectors": vectors, "lanes": lanes, "depth": depth}
        code = _TILE.format(
            S=f"i32x{lanes}", U=f"u32x{lanes}", for_tile=_FOR_TILE.format(**sizes), step=self.step, **sizes
        )
        return dot_intrinsic(self.name, (height, vectors * lanes, depth), self.types, code)


def instruction_for(row: str, column: str, facts: Facts) -> Instruction | None:
    """For rows and columns of these 8-bit types. None leaves the product to plain 32-bit arithmetic."""
    return _on_arm(row, column, facts) if "neon" in facts.features else _on_x86(column, facts)


def _on_arm(row: str, column: str, facts: Facts) -> Instruction | None:
    if row != column and "i8mm" in facts.features:
        name, types = "usdot", (row, column)
    elif "dotprod" in facts.features:
        name, types = "sdot" if column == "int8" else "udot", (column, column)
    else:
        return None
    # Of two signs, the unsigned factor comes first.
    operands = '"w"(row), "w"(column)' if types[0] == "uint8" else '"w"(column), "w"(row)'
    return Instruction(name, types, f'__asm__("{name} %0.4s, %1.16b, %2.16b" : "+w"(sum) : {operands});')


def _on_x86(column: str, facts: Facts) -> Instruction | None:
    is_wide = facts.vector_bytes == 64
    if ("avx512vnni" if is_wide else "avxvnni") in facts.features:
        # It takes one factor of each sign, the unsigned one first.
        types = "uint8" if column == "int8" else "int8", column
        order = ("row", "column") if column == "int8" else ("column", "row")
        prefix, register = ("", "v") if is_wide else ("%{vex%} ", "x")
        operands = ", ".join(f'"{register}"({operand})' for operand in order)
        return Instruction(
            "vpdpbusd", types, f'__asm__("{prefix}vpdpbusd %2, %1, %0" : "+{register}"(sum) : {operands});'
        )
    if ("avx512bw" if is_wide else "avx2") in facts.features:
        # Not vpmaddubsw, which saturates at 16 bits.
        register = "v" if is_wide else "x"
        pairs = f'__asm__("vpmaddwd %2, %1, %0" : "={register}"(pairs) : "{register}"(row), "{register}"(column));'
        return Instruction(
            "vpmaddwd", ("int16", "int16"), f"__typeof__(sum) pairs;\n    {pairs}\n    sum += pairs;"
        )
    return None

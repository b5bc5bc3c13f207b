"""Spells PTX's operands in C. A register is a union, so an instruction reads it as whichever type it names."""

import math
import re
import struct

import attrs

from tests.simulator.ptx.parser import bits_of

HALVES = ("f16", "bf16")
_VECTORS = {
    "tid": "thread->index",
    "ntid": "launch.block",
    "ctaid": "launch.position",
    "nctaid": "launch.grid",
}
_SPECIAL = {
    **{
        f"%{name}.{axis}": f"{array}[{at}]"
        for name, array in _VECTORS.items()
        for at, axis in enumerate("xyz")
    },
    "%laneid": "(thread->number % 32)",
    "%clock64": "read_clock()",
    "WARP_SZ": "32",
}


def is_float(type_: str) -> bool:
    return "f" in type_


def c_type(type_: str) -> str:
    """What a value is computed in."""
    if type_ in HALVES:
        return "f32"
    return type_ if type_[0] in "sf" else unsigned(type_)


def unsigned(type_: str) -> str:
    return f"u{bits_of(type_)}"


def identifier(name: str) -> str:
    return "v_" + name.replace("%", "R").replace("$", "S")


def literal_bits(text: str) -> int:
    """Of an integer, or of a float such as ``0f3F800000``."""
    return int(text[2:], 16) if text[1:2] in tuple("fFdD") else int(text.rstrip("U"), 0) % 2**64


@attrs.define
class Scope:
    """The names that an instruction may use."""

    symbols: dict[str, str]
    """The address of each variable, as C."""
    registers: dict[str, int] = attrs.Factory(dict)
    """The bits of each."""

    def read(self, operand: str, type_: str, *, flush: bool = False) -> str:
        if operand[0] == "!":
            return f"(!{self.read(operand[1:], type_)})"
        if type_ in HALVES:
            return f"from_{type_}({self.read(operand, 'b16')})"
        if flush and type_ == "f32":
            return f"flushed({self.read(operand, type_)})"
        wanted = c_type(type_)
        if (bits := self.registers.get(operand)) is not None:
            if bits == bits_of(type_):
                return f"{identifier(operand)}.{wanted}"
            return f"(({wanted}){identifier(operand)}.u{bits})"
        if re.match(r"-?\d", operand):
            if type_ == "pred":
                return str(int(literal_bits(operand) != 0))
            return _float(operand, wanted) if is_float(wanted) else f"(({wanted}){literal_bits(operand)}ULL)"
        name, _, offset = operand.partition("+")
        if (known := _SPECIAL.get(name) or self.symbols.get(name)) is None:
            raise NotImplementedError(operand)
        return f"(({wanted})({known} + {offset or 0}))"

    def write(self, operand: str, type_: str, value: str) -> str:
        """An integer is extended to the register's width, as its type says."""
        if operand == "_":
            return ""
        name = identifier(operand)
        if type_ in HALVES:
            return f"{name}.u16 = to_{type_}({value});"
        if type_ in ("f32", "f64"):
            return f"{name}.{type_} = {value};"
        return f"{name}.u{self.registers[operand]} = ({c_type(type_)})({value});"

    def address(self, operand: str) -> str:
        base, _, offset = operand.strip("[]").partition("+")
        bits = self.registers.get(base := base.strip(), 64)
        return f"(u{bits})({self.read(base, f'u{bits}')} + {offset or 0})"


def _float(text: str, type_: str) -> str:
    if text[1:2] not in tuple("fFdD"):
        return f"(({type_}){text})"
    (value,) = struct.unpack(">f" if text[1] in "fF" else ">d", bytes.fromhex(text[2:]))
    if math.isfinite(value):
        return f"(({type_}){value.hex()})"
    return f"as_{type_}(0x{text[2:]}ULL)"

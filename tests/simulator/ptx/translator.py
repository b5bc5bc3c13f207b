"""Lays out a module's memory, and prints each of its functions as a C function of its parameters' addresses."""

import attrs

from tests.simulator.ptx import arithmetic, matrices  # noqa: F401 - They add their rules.
from tests.simulator.ptx.instructions import RULES
from tests.simulator.ptx.operands import Scope, identifier, literal_bits
from tests.simulator.ptx.parser import (
    Brace,
    Function,
    Instruction,
    Label,
    Module,
    Registers,
    Statement,
    Variable,
    bits_of,
)


@attrs.define
class Layout:
    """Variables side by side in one kind of memory."""

    size: int = 0
    places: dict[str, range] = attrs.Factory(dict)

    def add(self, variable: Variable) -> int:
        start = self.size + -self.size % variable.alignment
        self.size = start + variable.size
        self.places[variable.name] = range(start, self.size)
        return start


@attrs.frozen
class Entry:
    """What launching a kernel needs to know of it."""

    symbol: str
    parameter_sizes: list[int]
    shared_bytes: int
    max_threads: int | None


@attrs.define
class Translation:
    source: str = '#include "kernel.h"\n'
    entries: dict[str, Entry] = attrs.Factory(dict)
    globals: Layout = attrs.Factory(Layout)
    initial: bytearray = attrs.Factory(bytearray)
    """What the global and constant variables start as."""


def translate(module: Module, *, is_counted: bool = False) -> Translation:
    made, shared, symbols = Translation(), Layout(), {}
    for variable in module.variables:
        if variable.space == "shared":
            symbols[variable.name] = str(shared.add(variable)) if variable.size else "launch.dynamic_start"
            continue
        start, width = made.globals.add(variable), bits_of(variable.type) // 8
        symbols[variable.name] = f"(launch.globals + {start})"
        data = b"".join(literal_bits(literal).to_bytes(8, "little")[:width] for literal in variable.initial)
        made.initial = made.initial.ljust(start, b"\0") + data.ljust(variable.size, b"\0")
    defined = {function.name for function in module.functions if function.body is not None}
    # Helpers first, so that every kernel's own shared memory comes after theirs.
    for function in sorted(module.functions, key=lambda function: function.is_kernel):
        symbol = identifier(function.name)
        made.source += f"{'' if function.is_kernel else 'static '}void {symbol}(u8 **parameters)"
        if function.body is None:
            made.source += (
                ";\n" if function.name in defined else f' {{ fault("a call of {function.name}", 0); }}\n'
            )
            continue
        own = Layout(shared.size) if function.is_kernel else shared
        made.source += _body(function, Scope(dict(symbols)), own, is_counted)
        if function.is_kernel:
            sizes = [parameter.size for parameter in function.parameters]
            made.entries[function.name] = Entry(symbol, sizes, own.size, function.max_threads)
    return made


def _body(function: Function, scope: Scope, shared: Layout, is_counted: bool) -> str:
    scope.symbols |= {
        parameter.name: f"(u64)parameters[{at}]" for at, parameter in enumerate(function.parameters)
    }
    local = Layout()
    codes = (_statement(statement, scope, shared, local) for statement in function.body)
    if is_counted:
        from tests.simulator.ptx.counted import Notes  # It loads SciPy.

        notes = Notes(function.body)
        codes = [notes.start(), *(notes.around(at, code, scope) for at, code in enumerate(codes))]
    lines = "\n".join(codes)
    if not local.size:
        return f" {{\n{lines}\nleave:;\n}}\n"
    return f" {{\nu64 frame = push_frame({local.size});\n{lines}\nleave: pop_frame(frame);\n}}\n"


def _statement(statement: Statement, scope: Scope, shared: Layout, local: Layout) -> str:
    match statement:
        case Brace(text):
            return text
        case Label(name):
            return f"{identifier(name)}:;"
        case Registers(type_, names):
            scope.registers |= dict.fromkeys(names, bits_of(type_))
            return f"Register {', '.join(map(identifier, names))};"
        case Variable(name, "shared"):
            scope.symbols[name] = str(shared.add(statement))
        case Variable(name, "local"):
            scope.symbols[name] = f"(frame + {local.add(statement)})"
        case Variable(name, "param"):
            scope.symbols[name] = f"(u64){identifier(name)}"
            return f"_Alignas({statement.alignment}) u8 {identifier(name)}[{statement.size}];"
        case Instruction(text, guard, opcode):
            try:
                if opcode not in RULES:
                    raise NotImplementedError(opcode)
                code = f"{{ {RULES[opcode](statement, scope)} }}"
            except NotImplementedError as error:
                raise NotImplementedError(
                    f"The simulator has no rule for the instruction `{text}`."
                ) from error
            return f"if ({scope.read(guard, 'pred')}) {code}" if guard else code
    return ""

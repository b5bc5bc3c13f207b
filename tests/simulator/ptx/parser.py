"""Reads the text of a PTX module into functions, variables and instructions."""

import re
from collections.abc import Iterator

import attrs

_IGNORED = re.compile(
    r"/\*.*?\*/|//[^\n]*|^\s*\.(?:version|target|address_size|file|loc)\b[^\n]*|\.pragma[^;]*;", re.S | re.M
)
_USED_BYTES = re.compile(r'\.pragma "used_bytes_mask (\w+)";\s*((?:@\S+\s+)?ld)')
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_SPACE = re.compile(r"\.(global|const|shared|local|param)\b")
TYPE = re.compile(r"[bus](?:8|16|32|64)|f32|f64|b?f16(?:x2)?|pred")


def bits_of(type_: str) -> int:
    if type_ == "pred":
        return 8
    return 32 if type_.endswith("x2") else int(type_.lstrip("bfsu"))


@attrs.frozen
class Variable:
    name: str
    space: str
    type: str
    size: int
    """In bytes; 0 for dynamic shared memory."""
    alignment: int
    initial: list[str]


@attrs.frozen
class Registers:
    type: str
    names: list[str]


@attrs.frozen
class Label:
    name: str


@attrs.frozen
class Brace:
    text: str


@attrs.frozen
class Instruction:
    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list[str]

    @property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if TYPE.fullmatch(modifier)]

    def choice(self, among) -> str | None:
        """The modifier that is one of these."""
        return next((modifier for modifier in self.modifiers if modifier in among), None)


Statement = Variable | Registers | Label | Brace | Instruction


@attrs.frozen
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    """With the result first, if there is one."""
    body: list[Statement] | None
    """None where it is only declared."""
    max_threads: int | None


@attrs.frozen
class Module:
    arch: str
    variables: list[Variable]
    functions: list[Function]


def parse(text: str) -> Module:
    module = Module(re.search(r"^\.target\s+(\w+)", text, re.M)[1], [], [])
    text = _USED_BYTES.sub(
        r"\2.used::\1", text
    )  # It is of the load that follows, so it becomes a modifier of that.
    for head, braced in _declarations(_IGNORED.sub("", text)):
        if header := _HEADER.search(head):
            kind, result, name, given = header.groups("")
            limit = re.search(r"\.maxntid\s+(\d+)", head)
            parameters = [_variable(item) for item in items(result) + items(given)]
            body = None if braced is None else [_statement(line) for line in _STATEMENT.findall(braced)]
            module.functions.append(
                Function(name, kind == "entry", parameters, body, limit and int(limit[1]))
            )
        elif head:
            module.variables.append(_variable(head + (braced or "")))
    return module


def items(text: str) -> list[str]:
    """What the commas part, outside braces and parentheses."""
    found = re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", text)
    return [item.strip() for item in found if item.strip()]


def elements(operand: str) -> list[str]:
    """The parts of a vector or of a list of arguments; a plain operand has one."""
    return items(operand[1:-1]) if operand[0] in "{(" else [operand]


def _declarations(text: str) -> Iterator[tuple[str, str | None]]:
    """Each one's text up to its semicolon or its braces, and what the braces hold."""
    start, depth, head = 0, 0, ""
    for mark in re.finditer("[;{}]", text):
        before, depth = depth, depth + (mark[0] == "{") - (mark[0] == "}")
        if before and depth:
            continue
        piece, start = text[start : mark.start()].strip(), mark.end()
        if mark[0] == "{":
            head = piece
        else:
            yield (piece, None) if mark[0] == ";" else (head, piece)


def _statement(text: str) -> Statement:
    if text in "{}":
        return Brace(text)
    if text.endswith(":"):
        return Label(text[:-1])
    text = text[:-1]
    if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S):
        names = []
        for item in items(declared[2]):
            stem, _, count = item.rstrip(">").partition("<")
            names += [f"{stem}{at}" for at in range(int(count))] if count else [stem]
        return Registers(declared[1], names)
    if _SPACE.match(text):
        return _variable(text)
    guard, operation, operands = _INSTRUCTION.match(text).groups()
    opcode, *modifiers = operation.split(".")
    return Instruction(text, guard, opcode, modifiers, items(operands))


def _variable(text: str) -> Variable:
    declaration, _, initial = text.partition("=")
    name, count = re.search(r"([\w$%]+)\s*(?:\[(\d*)\])?\s*$", declaration).groups("1")
    type_ = re.search(rf"\.({TYPE.pattern})\b", declaration)[1]
    width = bits_of(type_) // 8
    aligned = re.search(r"\.align\s+(\d+)", declaration.partition(".ptr")[0])
    alignment = int(aligned[1]) if aligned else width
    return Variable(
        name, _SPACE.search(declaration)[1], type_, width * int(count or 0), alignment, items(initial)
    )

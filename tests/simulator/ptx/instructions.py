"""The C of each instruction that is not arithmetic: control flow, memory, moves, and work across threads.

A rule raises `NotImplementedError` for a form that it does not know.
"""

from collections.abc import Callable

from tests.simulator.ptx.operands import Scope, c_type, identifier, is_float, unsigned
from tests.simulator.ptx.parser import Instruction, bits_of, elements

Rule = Callable[[Instruction, Scope], str]
RULES: dict[str, Rule] = {}


def rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes, function))
        return function

    return register


def look_up(table: dict[str, str], key: str | None) -> str:
    if key not in table:
        raise NotImplementedError(key)
    return table[key]


@rule("bra")
def branch(instruction, scope):
    return f"goto {identifier(instruction.operands[0])};"


@rule("ret", "exit", "trap", "membar", "fence")
def plain(instruction, scope):
    """Threads take turns, so memory is always in order and a fence has nothing to do, but one for ``wgmma``."""
    if instruction.modifiers[:2] == ["proxy", "async"]:
        return "publish_copies();"
    spellings = {"ret": "goto leave;", "exit": "finish();", "trap": 'fault("a trap", 0);'}
    return spellings.get(instruction.opcode, "")


@rule("nanosleep")
def sleep(instruction, scope):
    return "wait_for_another_block();"


@rule("call")
def call(instruction, scope):
    (callee,) = (operand for operand in instruction.operands if operand[0] != "(")
    given = [operand for group in instruction.operands if group[0] == "(" for operand in elements(group)]
    addresses = ", ".join(f"(u8 *){scope.read(operand, 'u64')}" for operand in given)
    return f"{identifier(callee)}((u8 *[]){{{addresses or 0}}});"


def _pointer(instruction: Instruction, scope: Scope, operand: str, size: int) -> str:
    """Checked for bounds and alignment."""
    space = instruction.choice(("global", "const", "shared", "shared::cta", "local", "param")) or "generic"
    check = "IN_" + {"const": "global", "shared::cta": "shared"}.get(space, space).upper()
    address = scope.address(operand)
    if used := [int(modifier[6:], 0) for modifier in instruction.modifiers if modifier.startswith("used::")]:
        # The compiler widened this load, and the bytes that it added may lie outside the array.
        first, last = (used[0] & -used[0]).bit_length() - 1, used[0].bit_length() - 1
        return f"({check}({address} + {first}, 1), aligned((u64){check}({address} + {last}, 1) - {last}, {size}))"
    return f"{check}({address}, {size})"


@rule("ld", "ldu", "st")
def load_or_store(instruction, scope):
    is_store, (type_,) = instruction.opcode == "st", instruction.types
    values, where = instruction.operands[::-1] if is_store else instruction.operands[:2]
    values = elements(values)
    pointer = _pointer(instruction, scope, where, bits_of(type_) // 8 * len(values))
    moves = (
        f"p[{at}] = {scope.read(value, type_)};" if is_store else scope.write(value, type_, f"p[{at}]")
        for at, value in enumerate(values)
    )
    return f"{c_type(type_)} *p = {pointer}; {' '.join(moves)}"


@rule("atom", "red")
def atomic(instruction, scope):
    (type_,), operands = instruction.types, instruction.operands
    result, where, *given = operands if instruction.opcode == "atom" else ["_", *operands]
    if bits_of(type_) == 16 and is_float(type_):
        raise NotImplementedError(type_)
    x, last = scope.read(given[0], type_), scope.read(given[-1], type_)
    updates = {
        "add": f"old + {x}",
        "and": f"old & {x}",
        "or": f"old | {x}",
        "xor": f"old ^ {x}",
        "min": f"old < {x} ? old : {x}",
        "max": f"old > {x} ? old : {x}",
        "exch": x,
        "cas": f"old == {x} ? {last} : old",
    }
    pointer = _pointer(instruction, scope, where, bits_of(type_) // 8)
    new = look_up(updates, instruction.choice(updates))
    return f"{c_type(type_)} *p = {pointer}, old = *p; *p = {new}; {scope.write(result, type_, 'old')}"


@rule("mov")
def move(instruction, scope):
    """It also packs a vector into a register, and unpacks one."""
    (type_,) = instruction.types
    results, sources = map(elements, instruction.operands)
    if len(results) == len(sources):
        return scope.write(results[0], type_, scope.read(sources[0], type_))
    bits = bits_of(type_) // max(len(results), len(sources))
    if len(results) == 1:
        parts = (f"(u64){scope.read(source, f'b{bits}')} << {at * bits}" for at, source in enumerate(sources))
        return scope.write(results[0], type_, " | ".join(parts))
    whole = scope.read(sources[0], type_)
    return " ".join(
        scope.write(result, f"b{bits}", f"{whole} >> {at * bits}") for at, result in enumerate(results)
    )


@rule("selp")
def select(instruction, scope):
    type_, (result, first, second, test) = unsigned(instruction.types[0]), instruction.operands
    value = f"{scope.read(test, 'pred')} ? {scope.read(first, type_)} : {scope.read(second, type_)}"
    return scope.write(result, type_, value)


@rule("cvta")
def convert_address(instruction, scope):
    """An address in shared memory is an offset. All others are the host's own."""
    result, source = instruction.operands
    address = scope.read(source, "u64")
    if "shared" in instruction.modifiers:
        address += f" {'-' if 'to' in instruction.modifiers else '+'} (u64)shared_memory"
    return scope.write(result, "u64", address)


@rule("bar", "barrier")
def barrier(instruction, scope):
    if "warp" in instruction.modifiers:
        return f"sync_warp({scope.read(instruction.operands[0], 'b32')});"
    if "sync" not in instruction.modifiers or len(instruction.operands) > 1:
        raise NotImplementedError("a barrier for part of a block")
    return "sync_block(__LINE__);"


@rule("shfl")
def shuffle(instruction, scope):
    result, _, is_in_range = instruction.operands[0].partition("|")
    given = ", ".join(scope.read(operand, "b32") for operand in instruction.operands[1:])
    mode = instruction.choice(("up", "down", "bfly", "idx")).upper()
    value = scope.write(result, "b32", f"shuffle(SHUFFLE_{mode}, {given}, &is_in_range)")
    return f"u8 is_in_range; {value} {scope.write(is_in_range or '_', 'pred', 'is_in_range')}"


@rule("vote")
def vote(instruction, scope):
    result, opinion, mask = instruction.operands
    opinion, mask = scope.read(opinion, "pred"), scope.read(mask, "b32")
    outcomes = {
        "ballot": f"ballot({opinion}, {mask})",
        "any": f"ballot({opinion}, {mask}) != 0",
        "all": f"ballot(!{opinion}, {mask}) == 0",
    }
    return scope.write(result, instruction.types[0], look_up(outcomes, instruction.choice(outcomes)))

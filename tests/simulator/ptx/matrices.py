"""The C of the instructions that feed and use the tensor cores: ``cp.async``, ``ldmatrix``, ``mma`` and ``wgmma``."""

import itertools
import re

from tests.simulator.ptx.instructions import look_up, rule
from tests.simulator.ptx.parser import elements

_PRODUCTS = {
    "m16n8k16.row.col.f32.f16.f16.f32": "FACTOR_F16, FACTOR_F16",
    "m16n8k16.row.col.f32.bf16.bf16.f32": "FACTOR_BF16, FACTOR_BF16",
    "m16n8k8.row.col.f32.tf32.tf32.f32": "FACTOR_TF32, FACTOR_TF32",
    **{
        f"m16n8k32.row.col.s32.{a}.{b}.s32": f"FACTOR_{a}, FACTOR_{b}".upper()
        for a, b in itertools.product(("s8", "u8"), repeat=2)
    },
}


def _unpacked(call, results, scope):
    writes = (scope.write(result, "b32", f"words[{at}]") for at, result in enumerate(elements(results)))
    return f"const u32 *words = {call}; {' '.join(writes)}"


@rule("mma")
def multiply_matrices(instruction, scope):
    types = look_up(_PRODUCTS, ".".join(instruction.modifiers).removeprefix("sync.aligned."))
    results, *sources = instruction.operands
    words = ", ".join(scope.read(word, "b32") for source in sources for word in elements(source))
    return _unpacked(f"multiply_matrices((u32[]){{{words}, {types}}}, __LINE__)", results, scope)


@rule("wgmma")
def multiply_in_a_warpgroup(instruction, scope):
    form = ".".join(instruction.modifiers).replace(".sync.aligned", "")
    if not (shape := re.fullmatch(r"mma_async\.m64n(\d+)k16\.f32\.(b?f16)\.\2", form)):
        steps = {"fence": "", "commit_group": "commit_products();", "wait_group": "wait_for_products({});"}
        return look_up(steps, form).format(*instruction.operands)
    results, a, b, keeps_sums, *flags = instruction.operands
    if flags[:2] != ["1", "1"]:
        raise NotImplementedError("a negated operand")
    if a[0] == "{":
        words = f"(u32[]){{{', '.join(scope.read(word, 'b32') for word in elements(a))}}}"
        a, transposed = "0", ["0", flags[2]]
    else:
        words, transposed = "0", flags[2:]
    fields = scope.read(a, "u64"), scope.read(b, "u64"), shape[1], f"FACTOR_{shape[2].upper()}", *transposed
    sums = elements(results)
    return (
        f"f32 sums[] = {{{', '.join(scope.read(each, 'f32') for each in sums)}}};"
        f"start_product((Product){{{', '.join(fields)}}}, {words}, sums, {scope.read(keeps_sums, 'pred')}, __LINE__);"
        + " ".join(scope.write(each, "f32", f"sums[{at}]") for at, each in enumerate(sums))
    )


@rule("ldmatrix")
def load_matrices(instruction, scope):
    """Its modifiers come in any order. With no state space, the address is a generic one."""
    space = instruction.choice(("shared", "shared::cta"))
    form = set(instruction.modifiers) - {"sync", "aligned", "trans", "x1", "x2", "x4", space}
    if form != {"m8n8", "b16"}:
        raise NotImplementedError(form)
    results, where = instruction.operands
    address = scope.address(where) + ("" if space else " - (u64)shared_memory")
    count, is_transposed = len(elements(results)), int("trans" in instruction.modifiers)
    return _unpacked(f"load_matrices({address}, {count}, {is_transposed}, __LINE__)", results, scope)


@rule("cp")
def copy_asynchronously(instruction, scope):
    form, operands = ".".join(instruction.modifiers), instruction.operands
    if not re.fullmatch(r"async\.c[ag]\.shared(::cta)?\.global(\.L2::\d+B)?", form):
        waits = {
            "async.commit_group": "commit_copies();",
            "async.wait_group": "wait_for_copies({});",
            "async.wait_all": "commit_copies(); wait_for_copies(0);",
        }
        return look_up(waits, form).format(*operands)
    (to, source, size), read = operands[:3], bytes_read(instruction, scope)
    return f"start_copy(IN_SHARED({scope.address(to)}, {size}), {scope.address(source)}, {size}, {read}, __LINE__);"


def bytes_read(copy, scope):
    """Its last operand is their number, or a predicate that says to read none."""
    size, last = copy.operands[2], copy.operands[-1]
    is_predicate = scope.registers.get(last.lstrip("!")) == 8
    return f"({scope.read(last, 'pred')} ? 0 : {size})" if is_predicate else scope.read(last, "u32")

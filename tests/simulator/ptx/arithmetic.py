"""The C of the instructions that compute, compare and convert. In a formula, a, b, c and d are the operands.

An approximate instruction, such as ``ex2.approx``, gives the C library's answer, which is nearer than a card's.
"""

from tests.simulator.ptx.instructions import look_up, rule
from tests.simulator.ptx.operands import HALVES, c_type, is_float, unsigned
from tests.simulator.ptx.parser import bits_of

_FLOATS = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "fma": "__builtin_fma{f}({a}, {b}, {c})",
    "mad": "__builtin_fma{f}({a}, {b}, {c})",
    "neg": "-{a}",
    "abs": "__builtin_fabs{f}({a})",
    "copysign": "__builtin_copysign{f}({b}, {a})",
    "min": "least({a}, {b})",
    "max": "-least(-{a}, -{b})",
    "rcp": "1 / {a}",
    "sqrt": "__builtin_sqrt{f}({a})",
    "rsqrt": "1 / __builtin_sqrt({a})",
    "ex2": "__builtin_exp2{f}({a})",
    "lg2": "__builtin_log2{f}({a})",
    "sin": "__builtin_sin{f}({a})",
    "cos": "__builtin_cos{f}({a})",
    "tanh": "__builtin_tanh{f}({a})",
}
# A card's division does not trap, and a shift by the whole width or more shifts everything out.
_INTEGERS = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "div": "{b} == 0 ? -1 : {is_signed} && {b} == -1 ? -{a} : {a} / {b}",
    "rem": "{b} == 0 ? -1 : {is_signed} && {b} == -1 ? 0 : {a} % {b}",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "shl": "(u32){b} >= {bits} ? 0 : {a} << {b}",
    "shr": "(u32){b} >= {bits} ? -({a} < 0) : {a} >> {b}",
    "clz": "{a} ? __builtin_clzll({a}) - (64 - {bits}) : {bits}",
    "popc": "__builtin_popcountll({a})",
    "brev": "reversed_bits({a}, {bits})",
    "prmt": "permuted_bytes({a}, {b}, {c})",
    "bfe": "bit_field({a}, {b}, {c}, {bits}, {is_signed})",
    "bfi": "with_bit_field({a}, {b}, {c}, {d}, {bits})",
}
_COUNTS_FROM = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}
"""The operands from this one on are counts of bits, and have 32 whatever the instruction's type."""
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_DIRECTIONS = {"rz": "TOWARD_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}


@rule(*_FLOATS, *_INTEGERS, "addc", "subc", "madc")
def compute(instruction, scope):
    (type_,) = instruction.types
    if type_.endswith("x2"):
        raise NotImplementedError(type_)
    if is_float(type_):
        return _with_floats(instruction, scope, type_)
    if "cc" in instruction.modifiers or instruction.opcode in ("addc", "subc", "madc"):
        return _with_a_carry(instruction, scope, type_)
    if instruction.opcode in ("mul", "mad"):
        return _multiply(instruction, scope, type_)
    if instruction.modifiers != [type_]:
        raise NotImplementedError(instruction.modifiers)
    result, *sources = instruction.operands
    counts = _COUNTS_FROM.get(instruction.opcode, len(sources))
    given = [scope.read(source, type_ if at < counts else "u32") for at, source in enumerate(sources)]
    formula = "!{a}" if (instruction.opcode, type_) == ("not", "pred") else _INTEGERS[instruction.opcode]
    facts = {"bits": bits_of(type_), "is_signed": int(type_[0] == "s")}
    return scope.write(result, type_, formula.format(**dict(zip("abcd", given, strict=False)), **facts))


def _with_floats(instruction, scope, type_):
    result, *sources = instruction.operands
    given = [scope.read(source, type_, flush="ftz" in instruction.modifiers) for source in sources]
    formula, suffix = look_up(_FLOATS, instruction.opcode), "f" if type_ == "f32" else ""
    if "NaN" in instruction.modifiers:
        formula = "{a} != {a} || {b} != {b} ? {a} + {b} : " + formula
    return _rounded(instruction, scope, result, type_, formula.replace("{f}", suffix), given)


def _rounded(instruction, scope, result, type_, formula, given):
    """Writes a float, in the instruction's direction of rounding."""
    before = ""
    if direction := instruction.choice(_DIRECTIONS):
        # Volatile, or the compiler could move the arithmetic to either side of the change of direction.
        copies = dict(zip("abc", given, strict=False))
        before = "".join(f"volatile __auto_type {name} = {value}; " for name, value in copies.items())
        if type_ in HALVES:
            raise NotImplementedError(direction)
        value = formula.format(**{name: name for name in copies})
        before += (
            f"set_rounding({_DIRECTIONS[direction]}); volatile {type_} r = {value}; set_rounding(NEAREST); "
        )
        value = "r"
    else:
        value = formula.format(**dict(zip("abc", given, strict=False)))
    if "sat" in instruction.modifiers:
        value = f"saturated({value})"
    if "ftz" in instruction.modifiers and type_ == "f32":
        value = f"flushed({value})"
    return before + scope.write(result, type_, value)


def _product(instruction, scope, type_):
    """The half of it that the instruction asks for, or all of it."""
    bits, (_, a, b, *_) = bits_of(type_), instruction.operands
    whole = f"({c_type(type_)[0]}{2 * bits}){scope.read(a, type_)} * {scope.read(b, type_)}"
    return f"({whole} >> {bits})" if "hi" in instruction.modifiers else f"({whole})"


def _multiply(instruction, scope, type_):
    result, _, _, *added = instruction.operands
    result_type = f"{type_[0]}{2 * bits_of(type_)}" if "wide" in instruction.modifiers else type_
    terms = [_product(instruction, scope, type_), *(scope.read(operand, result_type) for operand in added)]
    return scope.write(result, result_type, " + ".join(terms))


def _with_a_carry(instruction, scope, type_):
    opcode, plain, (result, first, *_, last) = instruction.opcode, unsigned(type_), instruction.operands
    first = _product(instruction, scope, type_) if opcode.startswith("mad") else scope.read(first, plain)
    terms = [f"(u128)({plain}){first}", scope.read(last, plain), *["thread->carry"] * opcode.endswith("c")]
    total = (" - " if opcode.startswith("sub") else " + ").join(terms)
    carry = f"thread->carry = r >> {bits_of(type_)} & 1;" if "cc" in instruction.modifiers else ""
    return f"u128 r = {total}; {scope.write(result, plain, 'r')} {carry}"


@rule("shf")
def funnel_shift(instruction, scope):
    low, high, count = (scope.read(operand, "b32") for operand in instruction.operands[1:])
    count = f"({count} & 31)" if "wrap" in instruction.modifiers else f"({count} > 32 ? 32 : {count})"
    both = f"((u64){high} << 32 | {low})"
    value = f"{both} << {count} >> 32" if "l" in instruction.modifiers else f"{both} >> {count}"
    return scope.write(instruction.operands[0], "b32", value)


@rule("dp4a", "dp2a")
def dot_product(instruction, scope):
    """Four bytes by four, or two halves of a word by two of the other's bytes."""
    a, b, total = (scope.read(operand, "b32") for operand in instruction.operands[1:])
    (first, _), (second, _) = (name.partition("32")[:2] for name in instruction.types)
    count, skipped = int(instruction.opcode[2]), 16 * ("hi" in instruction.modifiers)
    bits = 32 // count
    terms = (
        f"({first}{bits})({a} >> {bits * at}) * ({second}8)({b} >> {skipped + 8 * at})" for at in range(count)
    )
    return scope.write(instruction.operands[0], "b32", " + ".join([total, *terms]))


@rule("setp", "set")
def compare(instruction, scope):
    how, type_ = instruction.modifiers[0], instruction.types[-1]
    if type_.endswith("x2"):
        raise NotImplementedError(type_)
    results, *sources = instruction.operands
    a, b = (scope.read(source, type_, flush="ftz" in instruction.modifiers) for source in sources[:2])
    unordered = f"__builtin_isunordered({a}, {b})"
    test = {"nan": unordered, "num": f"!{unordered}"}.get(how) or f"{a} {_COMPARISONS[how[:2]]} {b}"
    if how.endswith("u"):
        test = f"{unordered} || {test}"
    elif how == "ne" and is_float(type_):
        test = f"!{unordered} && {test}"
    outcomes = ["holds", "!holds"]
    if joint := instruction.choice(("and", "or", "xor")):
        outcomes = [
            _INTEGERS[joint].format(a=outcome, b=scope.read(sources[2], "pred")) for outcome in outcomes
        ]
    if instruction.opcode == "set":
        result_type = instruction.types[0]
        written = [
            scope.write(results, result_type, f"({outcomes[0]}) * {1 if is_float(result_type) else -1}")
        ]
    else:
        written = [
            scope.write(result, "pred", value)
            for result, value in zip(results.split("|"), outcomes, strict=False)
        ]
    return f"u8 holds = {test}; {' '.join(written)}"


@rule("testp")
def classify(instruction, scope):
    tests = {"finite": "!!__builtin_isfinite", "infinite": "!!__builtin_isinf"}
    tests |= {"number": "!__builtin_isnan", "notanumber": "!!__builtin_isnan"}
    (result, source), (how, type_) = instruction.operands, instruction.modifiers
    return scope.write(result, "pred", f"{look_up(tests, how)}({scope.read(source, type_)})")


@rule("cvt")
def convert(instruction, scope):
    result, *sources = instruction.operands
    if "tf32" in instruction.modifiers:
        rounding = look_up({"rna.tf32.f32": "to_tf32"}, ".".join(instruction.modifiers))
        return scope.write(result, "b32", f"{rounding}({scope.read(sources[0], 'f32')})")
    new, old = instruction.types
    if set(instruction.modifiers) - {new, old, "rn", "ftz", "sat", *_DIRECTIONS, *_TO_INTEGER}:
        raise NotImplementedError(instruction.modifiers)
    given = [scope.read(source, old, flush="ftz" in instruction.modifiers) for source in sources]
    if new.endswith("x2"):
        return scope.write(result, "b32", "(u32)to_{0}({1}) << 16 | to_{0}({2})".format(new[:-2], *given))
    if whole := instruction.choice(_TO_INTEGER):
        given = [f"__builtin_{_TO_INTEGER[whole]}({given[0]})"]
    if is_float(new):
        return _rounded(instruction, scope, result, new, "{a}", given)
    if not is_float(old) and "sat" not in instruction.modifiers:
        return scope.write(result, new, given[0])
    bits = bits_of(new)
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if new[0] == "s" else (0, (1 << bits) - 1)
    for_nan = 1 << bits - 1 if 64 in (bits, bits_of(old)) else 0
    low_bits, high_bits, nan_bits = (f"({new}){bound % 2**64}ULL" for bound in (low, high, for_nan))
    value = f"x != x ? {nan_bits} : x <= {low}.0 ? {low_bits} : x >= {high}.0 ? {high_bits} : ({new})x"
    return f"__auto_type x = {given[0]}; {scope.write(result, new, value)}"

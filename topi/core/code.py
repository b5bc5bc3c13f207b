"""Whose a piece of code is, and which names it can read and write.

Only names are taken from the bytecode. A few patterns narrow them, and one that is not recognised leaves more to be
followed, never less.
"""

import dis
import enum
import functools
import itertools
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import attrs

_OURS = frozenset({"genericfunc", "schedules", "targets", "topi"})
_LIBRARIES = frozenset({
    "_pytest", "attr", "attrs", "cupy", "cupy_backends", "cupyx", "dask", "distributed", "google", "jax", "jaxlib",
    "matplotlib", "ml_dtypes", "numpy", "onnx", "onnxruntime", "pandas", "pyopencl", "pytest", "rich", "scipy",
    "sklearn", "torch", "tqdm",
})  # fmt: skip
_PADDING = frozenset({"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})
_JUMPS = frozenset(dis.hasjrel)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL")
_REFLECTION = frozenset({
    "__dict__", "__getattribute__", "__setattr__", "asdict", "astuple", "attrgetter", "delattr", "getattr", "hasattr",
    "methodcaller", "setattr", "vars",
})  # fmt: skip
_MUTATORS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "popleft", "put",
    "remove", "reverse", "rotate", "setdefault", "sort", "update",
})  # fmt: skip
_REPORTS = frozenset({"critical", "debug", "error", "info", "print", "warn", "warning"})
_TEXT = ("CONVERT_VALUE", "FORMAT")


class Use(enum.Enum):
    """What code does with a container, other than take the item at a constant key."""

    WHOLE = "anything"
    APPEND = "adds to it, and reads nothing"


def is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _OURS


@functools.lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Whether the code of this module is followed. A library's own state is no state of the program."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # A script may have such a name too.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is not None and not file.startswith((sysconfig.get_path("stdlib"), sys.base_prefix))
    return package not in _OURS and package not in _LIBRARIES


def is_followed(value: Any) -> bool:
    """Whether a function, or an argument that is no array, may hold the program's state or read some."""
    kind = type(value)
    if issubclass(kind, type):
        return is_users(value.__module__)
    if kind is MethodType:
        return is_followed(value.__func__) or is_followed(value.__self__)
    if kind in (functools.partial, SimpleNamespace) or kind.__module__ == "argparse":
        return True
    if is_users(value.__globals__.get("__name__") if kind is FunctionType else kind.__module__):
        return True
    wrapped = vars(value).get("__wrapped__") if callable(value) and hasattr(value, "__dict__") else None
    return wrapped is not None and is_followed(wrapped)


def is_compared_by_value(value: Any) -> bool:
    """Whether it is a value, as a frozen dataclass is."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__:
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


@attrs.define
class Names:
    """Of a function's code and all that is nested in it."""

    globals: set[str] = attrs.field(factory=set)
    attributes: set[str] = attrs.field(factory=set)
    chains: set[tuple[str, str]] = attrs.field(factory=set)
    """A name, and the attribute that is taken of it."""
    imports: set[str] = attrs.field(factory=set)
    stored: set[str] = attrs.field(factory=set)
    nonlocals: set[str] = attrs.field(factory=set)
    """Its free variables that it assigns to."""
    assigns_globals: bool = False
    changed: set[str] = attrs.field(factory=set)
    """The variables and attributes whose objects it visibly changes in place."""
    uses: set[tuple[str, Hashable]] = attrs.field(factory=set)
    """For a variable or an attribute: a `Use`, or a key."""
    compared: set[str] = attrs.field(factory=set)
    """The variables and attributes that stand beside ``is``."""
    calls_type: bool = False
    """Where the answer for a number or an array may matter."""
    compared_types: set[str] = attrs.field(factory=set)
    """The globals with which it compares the answer of ``type``."""
    compares_numbers: bool = False
    """With ``is``, where one is written out."""
    reflects: bool = False
    """Whether it may reach attributes by names that it computes."""

    @property
    def evaluates(self) -> bool:
        """Whether it may reach any global."""
        return not self.globals.isdisjoint(("eval", "exec", "globals"))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names()
    reports = set[int]()
    for nested in _with_nested(code):
        strings = {*_identifiers(nested.co_consts)}
        names.attributes |= strings
        names.uses |= {(name, Use.WHOLE) for name in strings}
        steps = [step for step in dis.get_instructions(nested) if step.opname not in _PADDING]
        # In `a.b[i] = c`, the loads of `a` and `b` start where the store does.
        targets = {_start_of(step) for step in steps if step.opname.endswith(("E_SUBSCR", "STORE_SLICE"))}
        reports |= _lines_of_reports(steps)
        for at, step in enumerate(steps):
            if step.opname == "IS_OP":
                _note_comparison(names, steps[max(at - 2, 0) : at])
            elif step.opcode in dis.hasname or step.opname.endswith("DEREF"):
                _note_name(names, step, steps[at + 1 : at + 40])
                if _start_of(step) in targets or _is_mutator(steps[at + 1]):
                    names.changed.add(step.argval)
                if step.opname in _GLOBALS and step.argval == "type" and _start_of(step)[0] not in reports:
                    _note_type(names, step, steps[at + 1 :])
                if steps[at + 1].opname in _ATTRIBUTES:
                    names.chains.add((step.argval, steps[at + 1].argval))
                if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                    names.nonlocals.add(step.argval)
    return names


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _lines_of_reports(steps: Sequence[dis.Instruction]) -> set[int]:
    """Of the statements that print, log or raise, and of the expressions that build a sentence."""
    starts = {_start_of(step) for step in steps if step.opcode in dis.hasname and step.argval in _REPORTS}
    spans = [
        call.positions
        for call, after in itertools.pairwise(steps)
        if call.opname.startswith("CALL") and after.opname == "POP_TOP" and _start_of(call) in starts
    ]
    spans += [step.positions for step in steps if step.opname == "RAISE_VARARGS" and step.arg]
    sentences = {
        _start_of(x) for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str and " " in x.argval
    }
    spans += [x.positions for x in steps if x.opname in ("CALL", "BINARY_OP") and _start_of(x) in sentences]
    return {line for span in spans if span for line in range(span.lineno or 0, (span.end_lineno or 0) + 1)}


def _is_mutator(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTES and is_mutator(step.argval)


def is_mutator(method: str) -> bool:
    """PyTorch's end in one underscore."""
    return method in _MUTATORS or (method.endswith("_") and not method.startswith("_"))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _identifiers(constants: Sequence[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _identifiers(constant)
        elif isinstance(constant, str):
            yield from filter(str.isidentifier, constant.split(".") if " " not in constant else ())


def _note_name(names: Names, step: dis.Instruction, following: Sequence[dis.Instruction]) -> None:
    name = step.argval
    if step.opname == "IMPORT_NAME":
        names.imports.add(name)
    elif step.opname in _GLOBALS:
        names.globals.add(name)
    elif not step.opname.endswith("DEREF"):
        names.attributes.add(name)
    if step.opname.startswith(("STORE", "DELETE")):
        names.stored.add(name)
        names.assigns_globals |= step.opname.endswith("GLOBAL")
        return
    names.uses.add((name, _use(following)))
    if name in _REFLECTION:
        is_spelled = (
            name in ("getattr", "hasattr") and len(following) > 2 and following[1].opname == "LOAD_CONST"
        )
        names.reflects |= not (is_spelled and following[2].opname.endswith(("CALL", "LOAD_CONST")))


def _note_type(names: Names, load: dis.Instruction, following: Sequence[dis.Instruction]) -> None:
    """It is harmless if it is of ``self``, goes into an error or a text, is called, or is asked of ``isinstance``."""
    straight = [*itertools.takewhile(lambda instruction: instruction.opcode not in _JUMPS, following)]
    straight = [instruction for instruction in straight if instruction.opname != "PRECALL"]
    if next((x.opname for x in straight if x.opname.startswith(("RAISE", "RETURN"))), "") == "RAISE_VARARGS":
        return
    own = [at for at, x in enumerate(straight) if x.opname == "CALL" and _start_of(x) == _start_of(load)]
    if not own or _start_of(load)[1] is None:
        names.calls_type |= not (straight and (straight[0].opname, straight[0].arg) == ("CALL", 2))
        return
    if len(own) > 1 and straight[own[0] + 1].opname not in _ATTRIBUTES:
        return  # A stand-in's class cannot be called as the real one's is, so the trace fails and is repeated.
    rest = [
        instruction
        for instruction in straight[own[0] + 1 :]
        if instruction.argval not in ("__name__", "__qualname__")
    ]
    if (own[0] == 1 and straight[0].argval in ("self", "cls")) or (rest and rest[0].opname.startswith(_TEXT)):
        return
    others = [*itertools.takewhile(lambda instruction: not instruction.opname.endswith("_OP"), rest)]
    if 0 < len(others) < len(rest) and all(
        instruction.opname in (*_GLOBALS, "BUILD_TUPLE") for instruction in others
    ):
        names.compared_types.update(
            instruction.argval for instruction in others if instruction.opname in _GLOBALS
        )
    else:
        names.calls_type = True


def _use(following: Sequence[dis.Instruction]) -> Hashable:
    if len(following) < 2:
        return Use.WHOLE
    first, second = following[:2]
    is_item = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
    if first.opname in _CONSTANTS and is_item and type(first.argval) in (int, str):
        return first.argval  # type: ignore[no-any-return]
    is_method = first.opname in _ATTRIBUTES
    return Use.APPEND if is_method and first.argval in ("add", "append", "extend") else Use.WHOLE


def _note_comparison(names: Names, operands: Sequence[dis.Instruction]) -> None:
    last = operands[-1]
    if last.opname in (*_CONSTANTS, "LOAD_COMMON_CONSTANT"):
        names.compares_numbers |= type(last.argval) in (int, float)
    elif last.opname in _GLOBALS or last.opname.endswith(("DEREF", "ATTR")):
        names.compared.update(operand.argval for operand in operands if isinstance(operand.argval, str))

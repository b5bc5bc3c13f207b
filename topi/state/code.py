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
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL")
_REFLECTION = frozenset({
    "__dict__", "__getattribute__", "__setattr__", "asdict", "astuple", "attrgetter", "delattr", "getattr", "hasattr",
    "methodcaller", "setattr", "vars",
})  # fmt: skip
_NO_NUMBERS = frozenset({"dict", "list", "set", "str", "tuple"})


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
    imports: set[str] = attrs.field(factory=set)
    stored: set[str] = attrs.field(factory=set)
    uses: set[tuple[str, Hashable]] = attrs.field(factory=set)
    """For a variable or an attribute: a `Use`, or a key."""
    compared: set[str] = attrs.field(factory=set)
    """The variables and attributes that stand beside ``is``."""
    calls_type: bool = False
    """Where the answer for a number or an array may matter."""
    compares_locals: bool = False
    """With ``is``, where both might be numbers."""
    reflects: bool = False
    """Whether it may reach attributes by names that it computes."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names()
    for each in _with_nested(code):
        strings = {*_identifiers(each.co_consts)}
        names.attributes |= strings
        names.uses |= {(name, Use.WHOLE) for name in strings}
        steps = [step for step in dis.get_instructions(each) if step.opname not in _PADDING]
        for at, step in enumerate(steps):
            if step.opname == "IS_OP":
                _note_comparison(names, steps[max(at - 2, 0) : at])
            elif step.opcode in dis.hasname or step.opname.endswith("DEREF"):
                _note_name(names, step, steps[at + 1 : at + 40])
    return names


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_nested(each)


def _identifiers(constants: Sequence[object]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, tuple):
            yield from _identifiers(each)
        elif isinstance(each, str):
            yield from filter(str.isidentifier, each.split(".") if " " not in each else ())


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
        return
    names.uses.add((name, _use(following)))
    if name in _REFLECTION:
        is_spelled = (
            name in ("getattr", "hasattr") and len(following) > 2 and following[1].opname == "LOAD_CONST"
        )
        names.reflects |= not (is_spelled and following[2].opname.endswith(("CALL", "LOAD_CONST")))
    if name == "type" and step.opname in _GLOBALS:
        names.calls_type |= not _is_harmless(step, following)


def _is_harmless(load: dis.Instruction, following: Sequence[dis.Instruction]) -> bool:
    """Whether this ``type(...)`` is of ``self``, goes into an error, is called, or is compared with a container's."""
    straight = [*itertools.takewhile(lambda each: each.opcode not in _JUMPS, following)]
    if [each.opname for each in straight if each.opname.startswith(("RAISE", "RETURN", "STORE"))][:1] == [
        "RAISE_VARARGS"
    ]:
        return True
    if load.positions is not None and load.positions.col_offset is not None:
        start = load.positions.lineno, load.positions.col_offset
        around = [
            x.opname
            for x in straight
            if x.positions and (x.positions.lineno, x.positions.col_offset) == start
        ]
        if [each for each in around if each != "PRECALL"][:2] == ["CALL", "CALL"]:
            return True  # A stand-in's class cannot be called as the real one's is, so the trace fails and is repeated.
    rest = [each for each in straight if each.opname != "PRECALL"]
    if len(rest) < 3 or rest[1].opname != "CALL":
        return False
    others = [*itertools.takewhile(lambda each: not each.opname.endswith("_OP"), rest[2:])]
    is_container = 0 < len(others) < len(rest) - 2 and all(
        each.opname == "BUILD_TUPLE" or (each.opname in _GLOBALS and each.argval in _NO_NUMBERS)
        for each in others
    )
    return is_container or rest[0].argval in ("self", "cls")


def _use(following: Sequence[dis.Instruction]) -> Hashable:
    if len(following) < 2:
        return Use.WHOLE
    first, second = following[:2]
    is_item = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
    if first.opname in _CONSTANTS and is_item and type(first.argval) in (int, str):
        return first.argval  # type: ignore[no-any-return]
    is_method = first.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return Use.APPEND if is_method and first.argval in ("add", "append", "extend") else Use.WHOLE


def _note_comparison(names: Names, operands: Sequence[dis.Instruction]) -> None:
    last = operands[-1]
    if last.opname in (*_CONSTANTS, "LOAD_COMMON_CONSTANT"):
        names.compares_locals |= type(last.argval) in (int, float)
    elif last.opname in _GLOBALS or last.opname.endswith(("DEREF", "ATTR")):
        names.compared.update(each.argval for each in operands if isinstance(each.argval, str))
    else:
        names.compares_locals = True

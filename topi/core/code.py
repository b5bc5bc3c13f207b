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
from types import CodeType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import attrs

_OURS = frozenset({"genericfunc", "schedules", "targets", "topi"})
_LIBRARIES = frozenset({
    "_pytest", "attr", "attrs", "cupy", "cupy_backends", "cupyx", "dask", "distributed", "google", "jax", "jaxlib",
    "matplotlib", "ml_dtypes", "numpy", "onnx", "onnxruntime", "pandas", "pyopencl", "pytest", "rich", "scipy",
    "sklearn", "torch", "tqdm",
})  # fmt: skip
_PADDING = frozenset({"CACHE", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"})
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


@attrs.define(slots=False)
class Names:
    """The names in a function's code and in all that is nested in it, and what it does with them."""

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
    """Whether it calls ``type`` where the answer for a number or an array may matter."""
    compared_types: set[str] = attrs.field(factory=set)
    """The globals with which it compares the answer of ``type``."""
    compares_numbers: bool = False
    """Whether it compares a literal number with ``is``."""
    report_lines: set[int] = attrs.field(factory=set)
    """The lines that print, log or raise."""
    reflects: bool = False
    """Whether it may reach attributes by names that it computes."""

    def update(self, other: "Names") -> None:
        for name, value in vars(other).items():
            vars(self)[name] |= value

    def may_assign(self, name: str) -> bool:
        """Code that reflects may assign to any name."""
        return name in self.stored or self._names_any(("__dict__", "__setattr__", "setattr", "vars"))

    def _names_any(self, names: Sequence[str]) -> bool:
        return not (self.globals.isdisjoint(names) and self.attributes.isdisjoint(names))

    @property
    def starts_threads(self) -> bool:
        return self._names_any(
            ("Thread", "ThreadPool", "ThreadPoolExecutor", "Timer", "start_new_thread", "submit")
        )

    @property
    def draws_from_torch(self) -> bool:
        draws = ("bernoulli", "multinomial", "normal", "rand")
        return any(owner == "torch" and name.startswith(draws) for owner, name in self.chains)

    @property
    def evaluates(self) -> bool:
        """Whether it may reach any global."""
        return not self.globals.isdisjoint(("eval", "exec", "globals"))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names()
    reports = names.report_lines
    constants = list(_constants_in(code))
    texts = (constant for constant in constants if isinstance(constant, str) and " " not in constant)
    names.attributes = {name for text in texts for name in text.split(".") if name.isidentifier()}
    names.uses = {(name, Use.WHOLE) for name in names.attributes}  # Any of them may go to `getattr`.
    for nested in (constant for constant in constants if isinstance(constant, CodeType)):
        steps = [step for step in dis.get_instructions(nested) if step.opname not in _PADDING]
        # In `a.b[i] = c`, the loads of `a` and `b` start where the store does.
        targets = {_start_of(step) for step in steps if step.opname.endswith(("E_SUBSCR", "STORE_SLICE"))}
        reports |= _lines_of_reports(steps)
        for at, step in enumerate(steps):
            if step.opname == "IS_OP":
                _note_comparison(names, steps[max(at - 2, 0) : at])
            elif step.opcode in dis.hasname or step.opname.endswith("DEREF"):
                _note_name(names, step, steps[at + 1 : at + 4])
                attribute = steps[at + 1].argval if steps[at + 1].opname in _ATTRIBUTES else ""
                names.chains.add((step.argval, attribute))
                if _start_of(step) in targets or is_mutator(attribute):
                    names.changed.add(step.argval)
                if step.opname in _GLOBALS and step.argval == "type" and _start_of(step)[0] not in reports:
                    _note_type(names, step, steps[at + 1 :])
                if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                    names.nonlocals.add(step.argval)
    return names


def writes_message(frame: FrameType) -> bool:
    """Whether the text that this frame is making is only for people to read."""
    module = frame.f_globals.get("__name__")
    return is_ours(module) or module == "logging" or frame.f_lineno in names_in(frame.f_code).report_lines


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _lines_of_reports(steps: Sequence[dis.Instruction]) -> set[int]:
    """Returns the lines of the statements that print, log or raise, and of expressions that build a sentence."""
    starts = {_start_of(step) for step in steps if step.opcode in dis.hasname and step.argval in _REPORTS}
    texts = (step for step in steps if step.opname == "LOAD_CONST" and type(step.argval) is str)
    sentences = {_start_of(text) for text in texts if " " in text.argval}
    spans = [
        step.positions
        for step, after in itertools.pairwise([*steps, steps[-1]])
        if (step.opname.startswith("CALL") and after.opname == "POP_TOP" and _start_of(step) in starts)
        or (step.opname in ("CALL", "BINARY_OP") and _start_of(step) in sentences)
        or (step.opname == "RAISE_VARARGS" and step.arg)
    ]
    return {line for span in spans if span for line in range(span.lineno or 0, (span.end_lineno or 0) + 1)}


def is_mutator(method: str) -> bool:
    """Whether a method of this name changes its object. PyTorch's that do so end in one underscore."""
    return method in _MUTATORS or (method.endswith("_") and not method.startswith("_"))


def _constants_in(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, CodeType | tuple):
        for constant in value.co_consts if isinstance(value, CodeType) else value:
            yield from _constants_in(constant)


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
    """``type`` is harmless if it is asked of ``self``, goes into an error or a text, or is given to ``isinstance``."""
    steps = [*itertools.takewhile(lambda step: step.opcode not in _JUMPS, following)]
    ends = [step.opname for step in steps if step.opname.startswith(("RAISE", "RETURN"))]
    if ends[:1] == ["RAISE_VARARGS"]:
        return
    calls = [
        at for at, step in enumerate(steps) if step.opname == "CALL" and _start_of(step) == _start_of(load)
    ]
    if not calls or _start_of(load)[1] is None:
        names.calls_type |= not (steps and (steps[0].opname, steps[0].arg) == ("CALL", 2))
        return
    if len(calls) > 1 and steps[calls[0] + 1].opname not in _ATTRIBUTES:
        return  # A stand-in's class cannot be called as the real one's is, so the trace fails and is repeated.
    rest = [step for step in steps[calls[0] + 1 :] if step.argval not in ("__name__", "__qualname__")]
    if (calls[0] == 1 and steps[0].argval in ("self", "cls")) or (rest and rest[0].opname.startswith(_TEXT)):
        return
    others = [*itertools.takewhile(lambda step: not step.opname.endswith("_OP"), rest)]
    if 0 < len(others) < len(rest) and all(step.opname in (*_GLOBALS, "BUILD_TUPLE") for step in others):
        names.compared_types.update(step.argval for step in others if step.opname in _GLOBALS)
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

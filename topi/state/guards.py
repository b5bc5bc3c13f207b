"""Writes the function that tests, before a cached compilation is used, that what it read is as it was.

The function walks from its roots at each call, and holds the objects that it compares with weakly. Its source has
only names of its own: all that comes from the user is among its constants.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from schedules.ir.expr import Var
from topi.core.code import Use, is_followed
from topi.state.proxy import Proxy, has_elements, is_read_only, layout_of
from topi.state.reachability import CONTAINERS, LARGEST_INTEGER
from topi.state.sources import DICT, GLOBALS, MISSING, Accessor, GuardKind, Source, Tracked, contents, lookup

Reading = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The numbers that have varied, and the arrays that are inputs."""

_FIXED = (Accessor.ROOT, Accessor.CELL, Accessor.TYPE, Accessor.BASE)
_KNOWN_BY_TYPE = (GuardKind.NUMBER, GuardKind.ARRAY, GuardKind.RECORD, *CONTAINERS)


@attrs.frozen(eq=False)
class Guard:
    read: Callable[[Sequence[object]], Reading | None]
    """Takes the objects among a call's arguments, and returns None if something has changed."""
    variables: tuple[Var, ...] = ()
    """The variable that stands for each number of a `Reading`."""
    roots: tuple[object, ...] = ()
    """The functions that it starts from."""
    mortals: tuple[weakref.ref[object], ...] = ()
    only_identifies: bool = False
    """Whether it tests no more than which objects the arguments are."""
    has_copies: bool = False
    """Whether it holds the elements of an array."""

    @property
    def is_dead(self) -> bool:
        """Whether it can never hold again."""
        return any(mortal() is None for mortal in self.mortals)


NEVER = Guard(lambda objects: None)


def guard_of(
    found: Sequence[Tracked],
    numbers: Mapping[Tracked, Var],
    inputs: Sequence[Proxy],
    *,
    ignored: Collection[Tracked],
    pins_arrays: bool,
) -> Guard | None:
    """Returns None if there is nothing to test. With `pins_arrays`, an array may not be replaced by a similar one."""
    names = {node: f"v{at}" for at, node in enumerate(found)}
    constants: dict[str, Any] = {"MISSING": MISSING, "contents": contents, "lookup": lookup}
    mortals: list[weakref.ref[object]] = []

    def constant(value: object) -> str:
        constants[name := f"k{id(value)}"] = value
        return name

    def fetch(source: Source) -> str:
        return str(source.step.value).format(source.holder and names[source.holder], constant(source.key))

    def identity(name: str, value: object) -> str:
        if type(value).__weakrefoffset__:
            mortals.append(weakref.ref(value))
            return f"{name} is {constant(mortals[-1])}() is not None"
        if is_followed(
            value
        ):  # Another may come to have its address, and then still has to agree in all else.
            return f"id({name}) == {id(value)} and type({name}) is {constant(type(value))}"
        return f"{name} is {constant(value)}"

    def conditions(node: Tracked) -> Iterator[str]:
        name, value = names[node], node.value
        if node.kind in (GuardKind.NUMBER, GuardKind.VALUE) and node not in numbers:
            yield f"{name} is {constant(value)} or {constant(is_same)}({name}, {constant(value)})"
        elif node.kind in _KNOWN_BY_TYPE:
            yield f"type({name}) is {constant(type(value))}"
        elif node.kind is not GuardKind.NAMESPACE and not _is_fixed(node.sources[0]):
            yield identity(name, value)
        if pins_arrays and node.kind is GuardKind.ARRAY and node.saved is None:
            yield identity(name, value)
        if node in numbers and type(value) is int:
            yield f"abs({name}) < {LARGEST_INTEGER}"
        yield from _conditions_on_contents(node, name, constant)

    tests = {node: [] if node in ignored or node.is_log else list(conditions(node)) for node in found}
    aliases = [
        (node, source)
        for node in found
        for source in node.sources[1:]
        if not (_is_fixed(source) or node.is_log)
    ]
    needed = {node for node in found if tests[node]}
    needed.update(part for node, source in aliases for part in (node, source.holder) if part is not None)
    for node in reversed(found):
        if node in needed and (holder := node.sources[0].holder) is not None:
            needed.add(holder)
    if not needed:
        return None
    lines = []
    for node in filter(needed.__contains__, found):
        if GLOBALS in node.parts:  # A notebook that reloads a module gives its functions new code.
            tests[node].append(f"{names[node]}.__code__ is {constant(node.value.__code__)}")
        lines.append(f"{names[node]} = {fetch(node.sources[0])}")
        lines += [f"if not ({test}): return None" for test in tests[node]]
    lines += [f"if {fetch(source)} is not {names[node]}: return None" for node, source in aliases]
    taken = ""
    for proxy in inputs:
        calls = "".join(f"{constant(view)}(" for view in reversed(proxy._recipe))
        taken += f"{calls}{names[proxy._node]}{')' * len(proxy._recipe)},"
    lines.append(f"return ({''.join(names[number] + ',' for number in numbers)}), ({taken})")
    body = "".join(f"\n  {line}" for line in lines)
    code = f"def read(objects):\n try:{body}\n except (LookupError, AttributeError): return None"
    exec(compile(code, "<guard>", "exec"), constants)
    return Guard(
        constants.pop("read"),
        tuple(numbers.values()),
        tuple(node.value for node in found if any(source.step is Accessor.ROOT for source in node.sources)),
        tuple(mortals),
        all(node.sources[0].step is Accessor.ARGUMENT and node.kind is GuardKind.OBJECT for node in needed),
        any(node.kind is GuardKind.ARRAY and node.saved is not None for node in found),
    )


def _conditions_on_contents(node: Tracked, name: str, constant: Callable[[object], str]) -> Iterator[str]:
    """The items that are nodes of their own have their own conditions."""
    match node.kind:
        case GuardKind.READ_ONLY_ARRAY:
            yield f"{constant(is_read_only)}({name})"
        case GuardKind.ARRAY if isinstance(node.value, np.ndarray):
            for fact in ("shape", "dtype", "strides"):
                yield f"{name}.{fact} == {constant(getattr(node.value, fact))}"
        case GuardKind.ARRAY:
            yield f"{constant(layout_of)}({name}) == {constant(layout_of(node.value))}"
        case GuardKind.SET:
            yield f"{name} == {constant(set(node.held))}"
        case GuardKind.SEQUENCE:
            yield f"len({name}) == {len(node.held)}"
        case GuardKind.MAPPING if Use.WHOLE in node.uses:
            yield f"list({name}) == {constant(list(node.held))}"
        case GuardKind.NAMESPACE | GuardKind.CLASS if absent := frozenset(node.uses - node.held.keys()):
            namespace = name if node.kind is GuardKind.NAMESPACE else f"{name}.__dict__"
            yield f"{namespace}.keys().isdisjoint({constant(absent)})"
    if node.kind is GuardKind.ARRAY and node.saved is not None:
        yield f"{constant(has_elements)}({name}, {constant(node.saved)})"
    is_read_whole = Use.WHOLE in node.uses and node.kind is not GuardKind.SET
    if is_read_whole and (keys := [key for key in node.held if (node.item_step, key) not in node.parts]):
        pairs = f"map({name}.__getitem__, {constant(keys)}), {constant([node.held[key] for key in keys])}"
        yield f"all(map({constant(operator.is_)}, {pairs})) or all(map({constant(is_same)}, {pairs}))"


def _is_fixed(source: Source) -> bool:
    """Whether it cannot change while its holder is the same."""
    return source.step in _FIXED or source[1:] in (DICT, GLOBALS)


def is_same(now: Any, kept: Any) -> bool:
    if type(now) is not type(kept):
        return False
    if isinstance(kept, np.generic):
        return bool(now.tobytes() == kept.tobytes())
    return repr(now) == repr(kept) if isinstance(kept, float | complex) else bool(now == kept)

"""Writes the function that tests, before a cached compilation is used, that what it read is as it was.

The function walks from its roots at each call, and holds the objects that it compares with weakly. Its source has
only names of its own: all that comes from the user is among its constants.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from schedules.ir.expr import Var
from topi.core.code import Use, is_followed
from topi.state import proxy, sources
from topi.state.proxy import TrackedArray, ViewChain
from topi.state.reachability import LARGEST_INTEGER
from topi.state.sources import Accessor, GuardKind, Source, Tracked

Reading = tuple[tuple[Any, ...], tuple[Any, ...]]
"""The numbers that have varied, and the arrays that are inputs."""

_FIXED = (Accessor.ROOT, Accessor.CELL, Accessor.TYPE, Accessor.BASE)
_NAMESPACES = ("__dict__", "__globals__")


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


class _GuardWriter:
    def __init__(
        self, watched: Mapping[Tracked, TrackedArray], numbers: Collection[Tracked], *, pins_arrays: bool
    ) -> None:
        self._watched, self._numbers, self._pins_arrays = watched, numbers, pins_arrays
        self.mortals: list[weakref.ref[object]] = []
        self.constants: dict[str, Any] = {
            "MISSING": sources.MISSING, "contents": sources.contents, "lookup": sources.lookup, "is_": operator.is_,
            "has_elements": proxy.has_elements, "layout_of": proxy.layout_of,
            "is_read_only": proxy.is_read_only, "is_same": is_same,
        }  # fmt: skip

    def constant(self, value: object) -> str:
        self.constants[name := f"k{len(self.constants)}"] = value
        return name

    def fetch(self, source: Source, names: Mapping[Tracked, str]) -> str:
        holder = source.holder and names[source.holder]
        if (
            source.holder is not None
            and source.step is Accessor.KEY
            and source.holder.kind is GuardKind.NAMESPACE
        ):
            return f"{holder}[{self.constant(source.key)}]"
        return str(source.step.value).format(holder, self.constant(source.key))

    def tests(self, found: Tracked) -> list[str]:
        """Returns conditions as Python source, with ``{0}`` for the object."""
        value, k = found.value, self.constant
        if found.is_only_appended_to:
            return []
        typed = f"type({{0}}) is {k(type(value))}"
        match found.kind:
            case GuardKind.NUMBER if found in self._numbers:
                return [typed, *[f"abs({{0}}) < {LARGEST_INTEGER}"] * (type(value) is int)]
            case GuardKind.NUMBER | GuardKind.VALUE:
                return [f"({{0}} is {k(value)} or is_same({{0}}, {k(value)}))"]
            case GuardKind.ARRAY:
                return [typed, *self._of_array(found)]
            case GuardKind.RECORD:
                return [typed]
            case GuardKind.SET:
                return [typed, f"{{0}} == {k(found.held)}"]
            case GuardKind.MAPPING | GuardKind.SEQUENCE:
                return [typed, *self._of_items(found)]
            case GuardKind.CELL:
                return []
        is_known = found.kind is GuardKind.NAMESPACE or _is_fixed(found.sources[0])
        tests = [] if is_known else [self._identity(value)]
        if found.kind in (GuardKind.NAMESPACE, GuardKind.CLASS) and (
            absent := found.uses - found.held.keys()
        ):
            keys = "{0}.keys()" if found.kind is GuardKind.NAMESPACE else "{0}.__dict__.keys()"
            tests.append(f"{keys}.isdisjoint({k(frozenset(absent))})")
        return tests

    def _identity(self, value: object) -> str:
        try:
            self.mortals.append(weakref.ref(value))
        except TypeError:
            if not is_followed(value):
                return f"{{0}} is {self.constant(value)}"
            # Another may come to have its address, and then still has to agree in all that is read.
            return f"id({{0}}) == {id(value)} and type({{0}}) is {self.constant(type(value))}"
        return f"{{0}} is {self.constant(self.mortals[-1])}() is not None"

    def _of_items(self, found: Tracked) -> list[str]:
        is_mapping, held, k = found.kind is GuardKind.MAPPING, found.held, self.constant
        if Use.WHOLE not in found.uses:
            return [] if is_mapping else [f"len({{0}}) == {len(held)}"]
        tests = [f"list({{0}}) == {k(list(held))}" if is_mapping else f"len({{0}}) == {len(held)}"]
        step, keys = (Accessor.KEY, held) if is_mapping else (Accessor.INDEX, range(len(held)))
        if rest := [key for key in keys if (step, key) not in found.parts]:
            items, kept = f"map({{0}}.__getitem__, {k(rest)})", k([held[key] for key in rest])
            tests.append(f"(all(map(is_, {items}, {kept})) or all(map(is_same, {items}, {kept})))")
        return tests

    def _of_array(self, found: Tracked) -> list[str]:
        value, watched, k = found.value, self._watched.get(found), self.constant
        if watched is None:
            return [self._identity(value), "is_read_only({0})"]
        tests = [self._identity(value)] if self._pins_arrays and watched.kept is None else []
        if isinstance(value, np.ndarray):
            tests += [f"{{0}}.{name} == {k(getattr(value, name))}" for name in ("shape", "dtype", "strides")]
        else:
            tests.append(f"layout_of({{0}}) == {k(proxy.layout_of(value))}")
        return tests if watched.kept is None else [*tests, f"has_elements({{0}}, {k(watched.kept)})"]


def guard_of(
    found: Sequence[Tracked],
    watched: Mapping[Tracked, TrackedArray],
    numbers: Mapping[Tracked, Var],
    inputs: Sequence[tuple[Tracked, ViewChain]] = (),
    *,
    ignored: Collection[Tracked] = (),
    pins_arrays: bool = False,
) -> Guard | None:
    """Returns None if there is nothing to test. With `pins_arrays`, an array may not be replaced by a similar one."""
    writer = _GuardWriter(watched, numbers, pins_arrays=pins_arrays)
    tests = {node: [] if node in ignored else writer.tests(node) for node in found}
    aliases = [
        (node, source)
        for node in found
        for source in node.sources[1:]
        if not _is_fixed(source) and not node.is_only_appended_to
    ]
    needed = {node for node in found if tests[node]}
    needed.update(part for node, source in aliases for part in (node, source.holder) if part is not None)
    for node in reversed(found):
        if node in needed and (holder := node.sources[0].holder) is not None:
            needed.add(holder)
    if not needed:
        return None
    for node in needed:  # A notebook that reloads a module gives its functions new code.
        if (Accessor.PART, "__globals__") in node.parts:
            tests[node].append(f"{{0}}.__code__ is {writer.constant(node.value.__code__)}")
    names = {node: f"v{at}" for at, node in enumerate(found) if node in needed}
    lines = []
    for node, name in names.items():
        lines.append(f"{name} = {writer.fetch(node.sources[0], names)}")
        lines += [f"if not ({test.format(name)}): return None" for test in tests[node]]
    lines += [
        f"if {writer.fetch(source, names)} is not {names[node]}: return None" for node, source in aliases
    ]
    taken = ""
    for array, chain in inputs:
        calls = "".join(f"{writer.constant(view)}(" for view in reversed(chain))
        taken += f"{calls}{names[array]}{')' * len(chain)},"
    lines.append(f"return ({''.join(names[number] + ',' for number in numbers)}), ({taken})")
    body = "".join(f"\n  {line}" for line in lines)
    code = f"def read(objects):\n try:{body}\n except (LookupError, AttributeError): return None"
    exec(compile(code, "<guard>", "exec"), writer.constants)
    return Guard(
        writer.constants.pop("read"),
        tuple(numbers.values()),
        tuple(node.value for node in found if any(source.step is Accessor.ROOT for source in node.sources)),
        tuple(writer.mortals),
        all(node.sources[0].step is Accessor.ARGUMENT and node.kind is GuardKind.OBJECT for node in needed),
        any(array.kept is not None for array in watched.values()),
    )


def _is_fixed(source: Source) -> bool:
    """Whether it cannot change while its holder is the same."""
    return source.step in _FIXED or (source.step is Accessor.PART and source.key in _NAMESPACES)


def is_same(now: Any, kept: Any) -> bool:
    if type(now) is not type(kept):
        return False
    if isinstance(kept, np.generic):
        return bool(now.tobytes() == kept.tobytes())
    return repr(now) == repr(kept) if isinstance(kept, float | complex) else bool(now == kept)

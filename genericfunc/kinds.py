"""The kinds of target and the tags, built-in and registered."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import attrs

from genericfunc import plugins
from genericfunc.errors import ArgumentError, InvalidValueError, RegistrationError, TargetError, close_names
from genericfunc.keys import ALIASES, NAME, canonical, checked_keys
from genericfunc.locking import LOCK
from genericfunc.options import FEATURE, TOKEN, Option
from genericfunc.origins import Location, Run, current_run, locate_caller
from genericfunc.specs import read_spec, spelling


@attrs.frozen(repr=False)
class Kind:
    """A family of targets, built in or from `register_kind`."""

    name: str
    """The first word of a target's string."""
    parent: Kind | None
    """The kind whose keys, options and back end it inherits."""
    keys: tuple[str, ...]
    """The dispatch keys of a target that names none."""
    options: Mapping[str, Option] = attrs.field(hash=False)
    """Internal: its options, by the underscored spelling of their names."""
    presets: Mapping[str, Any] = attrs.field(hash=False)
    """Internal: the values that a child kind asks for, as opposed to defaults that stand in for the real hardware."""

    @property
    def lineage(self) -> tuple[str, ...]:
        """The name of this kind, then those of its ancestors."""
        return self.name, *(self.parent.lineage if self.parent else ())

    def keys_for(self, triple: str | None) -> tuple[str, ...]:
        """Internal: the default keys, with a CPU's architecture taken from `triple` if there is one."""
        if triple is None or self.lineage[-1] != "cpu":
            return self.keys
        own = self.keys[: len(self.keys) - len(_cpu_keys(_MACHINE))]
        return tuple(dict.fromkeys(own + _cpu_keys(triple)))

    def __repr__(self) -> str:
        return f"Kind({self.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return find_kind, (self.name,)


def _cpu_keys(triple: str) -> tuple[str, ...]:
    architecture = triple.lower()
    if architecture.startswith(("x86", "amd64", "i386", "i486", "i586", "i686")):
        return ("x86", "cpu")
    if architecture.startswith(("arm", "aarch64", "thumb")):
        return ("arm_cpu", "cpu")
    return ("cpu",)


_MACHINE = os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")
_RESERVED = ("attrs", "current", "host", "keys", "kind", "options", "set_default")
_OPTIONS_OF_EVERY_KIND = (
    Option("device", str, pattern=NAME),
    Option("index", int, least=0),
    Option("libs", tuple, ()),
    Option("model", str),
    Option("tag", str),
)


def _root(name: str, keys: tuple[str, ...], *options: Option) -> Kind:
    by_name = {spelling(option.name): option for option in (*_OPTIONS_OF_EVERY_KIND, *options)}
    return Kind(name, None, keys, MappingProxyType(by_name), MappingProxyType({}))


def _gpu_limits(threads: int, warp: int, shared_memory: int) -> tuple[Option, ...]:
    return (
        Option("max_num_threads", int, threads, least=1),
        Option("thread_warp_size", int, warp, least=1),
        Option("max_shared_memory_per_block", int, shared_memory, least=0),
    )


_BUILT_IN_KINDS = (
    _root(
        "cpu",
        _cpu_keys(_MACHINE),
        Option("mcpu", str, pattern=TOKEN),
        Option("mattr", tuple, (), pattern=FEATURE),
        Option("mtriple", str, pattern=TOKEN),
        Option("num-cores", int, least=1),
    ),
    _root(
        "cuda",
        ("cuda", "gpu"),
        Option("arch", str, pattern=TOKEN),
        Option("tf32", bool, False),
        *_gpu_limits(1024, 32, 49152),
    ),
    _root("opencl", ("opencl", "gpu"), *_gpu_limits(256, 1, 16384)),
    _root("reference", ("reference",)),
)
_BUILT_IN_TAGS = {
    "nvidia/nvidia-t4": "sm_75",
    "nvidia/nvidia-a100": "sm_80",
    "nvidia/nvidia-a10": "sm_86",
    "nvidia/geforce-rtx-3090": "sm_86",
    "nvidia/nvidia-l4": "sm_89",
    "nvidia/geforce-rtx-4090": "sm_89",
    "nvidia/nvidia-h100": "sm_90a",
    "nvidia/nvidia-h200": "sm_90a",
}


class _Registered(NamedTuple):
    value: Any
    run: Run | None = None
    location: Location | None = None


_kinds = {kind.name: _Registered(kind) for kind in _BUILT_IN_KINDS}
_tags = {name: _Registered({"kind": "cuda", "arch": arch}) for name, arch in _BUILT_IN_TAGS.items()}

parsed: dict[str, Any] = {}
"""Targets by the string that they were made from. Emptied whenever a string could mean something else."""
revision = 0


def register_kind(
    name: str,
    *,
    parent: str | Kind | None = None,
    keys: str | Iterable[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Kind:
    """Add a kind of target.

    Its keys are `keys`, or else its name, followed by its parent's. `attrs` maps each further option to its
    default value, or to its type if it has none, and may give the parent's options other values.
    """
    _check_name(name, "kind")
    if name in ALIASES or name == plugins.EVERY_TARGET:
        raise RegistrationError(f"The name {name!r} is reserved and cannot be that of a new kind.")
    if not isinstance(attrs, Mapping | None):
        raise ArgumentError(f"attrs= maps the names of options to their defaults; it cannot be {attrs!r}.")
    if not isinstance(parent, str | Kind | None):
        raise ArgumentError(f"parent= is the name of a kind, not {parent!r}.")
    if isinstance(parent, str):
        parent = find_kind(parent)
    if parent and name in parent.lineage:
        raise RegistrationError(f"The kind {name!r} cannot descend from itself.")
    base = parent or _root(name, ())
    options, presets = dict(base.options), dict(base.presets)
    for option_name, declaration in (attrs or {}).items():
        _check_name(option_name, "attribute")
        spelled = spelling(option_name)
        if spelled in _RESERVED or not spelled[0].isalpha():
            raise InvalidValueError(
                f"An attribute begins with a letter and is none of {', '.join(_RESERVED)}."
            )
        if spelled not in options:
            options[spelled] = Option.declare(option_name, declaration)
        if not isinstance(declaration, type) and (parent or spelled in base.options):
            presets[spelled] = options[spelled].convert(declaration)
    own_keys = [key for key in checked_keys(name if keys is None else keys) if key not in base.keys]
    kind = Kind(name, parent, (*own_keys, *base.keys), MappingProxyType(options), MappingProxyType(presets))
    _store(_kinds, "kind", name, kind)
    return kind


def register_tag(name: str, config: str | Mapping[str, Any]) -> None:
    """Give a name such as "acme/x1" to a target's string or dict, which is checked when the tag is used."""
    _check_name(name, "tag")
    values = read_spec(config)
    if "kind" not in values and "tag" not in values:
        raise TargetError(f"The tag {name!r} needs a 'kind'.")
    if canonical(name) in _kinds:
        raise RegistrationError(f"{name!r} is the name of a kind, so it cannot be that of a tag.")
    _store(_tags, "tag", name, {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def names() -> list[str]:
    """Return the kinds that are registered so far."""
    return list(_kinds)


def find_kind(name: str) -> Kind:
    """Return the kind of this name, loading plugins if it is not known yet."""
    found = find(name)
    if not isinstance(found, Kind):
        raise TargetError(f"{name!r} is a tag, and a kind is needed here.")
    return found


def find(name: str) -> Kind | Mapping[str, Any]:
    """Return the kind, or the values of the tag, of this name, loading plugins if it is not known yet."""
    name = canonical(name)
    prefix = name.partition("/")[0]
    for search_again in (False, True):
        # The second search finds a package that was installed while this process ran.
        for entry in (None, prefix, name, plugins.EVERY_TARGET):
            if entry is not None:
                plugins.load([entry])
            elif search_again:
                plugins.entries(search_again=True)
            registered = _kinds.get(name) or _tags.get(name)
            if registered is not None:
                if registered.run is None and name in _kinds:
                    plugins.refuse_if_all_off(name, f"a target of the kind {name!r}")
                found: Kind | Mapping[str, Any] = registered.value
                return found
    _refuse_unknown(name, prefix)


def _refuse_unknown(name: str, prefix: str) -> NoReturn:
    what = "tag" if "/" in name else "kind"
    for entry in (prefix, name):
        plugins.raise_failure(entry, f"a target of the {what} {name!r}")
    known = list(_tags if "/" in name else _kinds)
    if "/" not in name:
        served = {key for registered in list(_kinds.values()) for key in registered.value.keys}
        # The other entries of a module that serves a known key are no kinds: they name its arrays' library.
        settled = {entry.module for entry in plugins.entries() if entry.name in served}
        offered = {entry.name for entry in plugins.entries() if entry.module not in settled}
        known += offered - {name, plugins.EVERY_TARGET}
        known += [tag for tag in list(_tags) if "/" not in tag or tag.endswith(f"/{name}")]
    sentences = [f"There is no target {what} {name!r}.", close_names(name, known)]
    raise TargetError(" ".join([*sentences, *plugins.failures([plugins.EVERY_TARGET])]))


def _check_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise ArgumentError(f"The name of the {what} must be a string, not {name!r}.")
    if not all(map(NAME.fullmatch, name.split("/") if what == "tag" else [name])):
        raise InvalidValueError(f"The {what} cannot be named {name!r}: use letters, digits and _ . + -")


def _store(table: dict[str, _Registered], what: str, name: str, value: object) -> None:
    new = _Registered(value, run := current_run(), locate_caller())

    def put(registered: _Registered | None) -> None:
        global revision
        if registered is None:
            table.pop(name, None)
        else:
            table[name] = registered
        revision += 1
        parsed.clear()

    with LOCK:
        old = table.get(name)
        is_rerun = old and old.run and old.run.module == run.module and old.run.code is not run.code
        if old is not None and not is_rerun:
            if old.value == value:
                return
            first = f"registered at {old.location}" if old.location else "built in"
            raise RegistrationError(
                f"The {what} {name!r} at {new.location} differs from the one {first}."
                + plugins.name_both(old.location, new.location)
            )
        put(new)
        plugins.on_failure(lambda: put(old), (f"{what}s", name))

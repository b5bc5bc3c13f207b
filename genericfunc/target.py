"""`Target`: a description of where code is to run."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, final, overload

from genericfunc import kinds, plugins, scope
from genericfunc.errors import TargetError, close_names
from genericfunc.keys import NAME, canonical
from genericfunc.kinds import Kind
from genericfunc.locking import LOCK
from genericfunc.options import Option
from genericfunc.specs import read_spec, spelling, write_spec

TargetLike: TypeAlias = "Target | str | Mapping[str, Any]"

MOST_PARSED = 512
MOST_HOSTS = 4
"""The limit on hosts of hosts. Each multiplies the quotes in a target's string, and a tag could be its own host."""
_KEYS = Option("keys", tuple, pattern=NAME)
_parsed: dict[str, Target] = kinds.parsed


@final
class Target:
    """Where code is to run: a kind, the keys that dispatch tries in order, and options.

    `spec` is a string such as "cuda -arch=sm_90 -libs=cublas", a tag, a dict, JSON or another target.
    Making one touches no hardware. Inside `with target:`, generic functions dispatch on it.
    """

    __slots__ = ("__dict__", "__weakref__", "_hash", "_identity", "_text")

    kind: Kind
    """Its family, such as the one whose `name` is ``cuda``."""
    keys: tuple[str, ...]
    """What dispatch tries, from left to right."""
    attrs: Mapping[str, Any]
    """Every option that has a value, defaults included. Each can also be read as an attribute."""
    options: Mapping[str, Any]
    """Only those that were asked for: in the spec, by a tag or by a child kind."""
    host: Target | None
    """The target that launches its kernels, if one was named."""
    _hash: int
    _identity: str
    _text: str

    def __new__(cls, spec: TargetLike, host: TargetLike | None = None) -> Target:
        if host is None:
            if type(spec) is str:
                return _parsed.get(spec) or _parse_and_keep(spec)
            if type(spec) is Target:
                return spec
        return _make(spec._text if isinstance(spec, Target) else spec, host)[0]

    @overload
    @staticmethod
    def current(allow_none: Literal[False]) -> Target: ...
    @overload
    @staticmethod
    def current(allow_none: bool = True) -> Target | None: ...
    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """Return the innermost target that this thread or task has entered, else the process's default."""
        target = scope.current_target()
        if target is None and not allow_none:
            raise TargetError("There is no current target. Use `with Target(...):` or Target.set_default.")
        return target

    @staticmethod
    def set_default(target: TargetLike | None) -> None:
        """Set the target of every thread that has entered none. None takes it away."""
        scope.set_default_target(None if target is None else Target(target))

    if TYPE_CHECKING:

        def __enter__(self) -> Target: ...
        def __exit__(self, *exception: object) -> None: ...

    else:
        __enter__ = scope.enter_target
        __exit__ = scope.leave_target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "kind":
            raise AttributeError(name)
        hint = close_names(name, self.kind.options)
        raise AttributeError(f"A target of the kind {self.kind.name!r} has no option {name!r}. {hint}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A target is frozen; make a new one in order to change {name!r}.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if type(other) is Target else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Target({self._text!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Target, (self._text,)


def plugin_names(target: Target) -> list[str]:
    """Return the names of the entry points that serve `target`, in the order of their loading."""
    tag = [target.tag.partition("/")[0], target.tag] if target.tag else []
    return [*tag, *target.kind.lineage, *target.keys, plugins.EVERY_TARGET]


def _parse_and_keep(spec: str) -> Target:
    revision = kinds.revision
    target, complete = _make(spec, None)
    with LOCK:
        if complete and revision == kinds.revision:
            if len(_parsed) >= MOST_PARSED:
                _parsed.clear()
            _parsed[spec] = target
    return target


def _make(spec: object, host: TargetLike | None, depth: int = 0) -> tuple[Target, bool]:
    """Return the target, and whether all its plugins have finished loading."""
    while True:
        revision = kinds.revision
        kind, config = _expand_tags(read_spec(spec))
        if host is not None:
            config["host"] = host
        target = _assemble(kind, config, depth)
        names = plugin_names(target)
        complete = plugins.load(names)
        # The kind may be that of a plugin which another thread was loading, and which then failed.
        if revision == kinds.revision:
            break
    plugins.warn_of_failures(names)
    if target.host is not None:
        complete &= plugins.load(plugin_names(target.host))
    return target, complete


def _expand_tags(config: dict[str, Any]) -> tuple[Kind, dict[str, Any]]:
    seen: list[str] = []
    name = config.pop("kind", config.get("tag"))
    while True:
        if not isinstance(name, str):
            raise TargetError(f"A target needs a 'kind' that is a string such as 'cuda', not {name!r}.")
        if name in seen:
            raise TargetError(f"A tag cannot refer to itself: {' -> '.join([*seen, name])}.")
        found = kinds.find(name)
        if isinstance(found, Kind):
            return found, config
        seen.append(name)
        config = {**found, "tag": name, **config}
        name = config.pop("kind", found.get("tag"))


def _assemble(kind: Kind, config: dict[str, Any], depth: int) -> Target:
    given_keys, host = config.pop("keys", None), config.pop("host", None)
    asked = dict(kind.presets)
    for name, value in config.items():
        if name not in kind.options:
            hint = close_names(name, ["host", "keys", *(option.name for option in kind.options.values())])
            raise TargetError(f"The kind {kind.name!r} has no option -{name}. {hint}")
        if value is not None:
            asked[name] = kind.options[name].convert(value)
    if not isinstance(host, str | Mapping | Target | None):
        raise TargetError(f"The option -host takes a target, not {host!r}.")

    device = (asked["device"],) if "device" in asked else ()
    usual_keys = _distinct(device + kind.keys_for(asked.get("mtriple")))
    keys = usual_keys if given_keys is None else _distinct(_KEYS.convert(given_keys) + device)
    options = {kind.options[name].name: asked[name] for name in sorted(asked)}
    values = {name: asked.get(name, option.default) for name, option in kind.options.items()}
    attrs = {kind.options[name].name: value for name, value in values.items() if value is not None}
    host = None if host is None else _host(host, depth + 1)

    written: dict[str, object] = {} if keys == usual_keys else {"keys": keys}
    written |= {name: value for name, value in options.items() if value != kind.presets.get(spelling(name))}
    written |= {} if host is None else {"host": host}
    text = write_spec(kind.name, written)
    # The text alone is not enough: running a cell again can give a kind other keys or defaults.
    identity = repr((text, kind.lineage, keys, attrs))

    target = object.__new__(Target)
    vars(target).update(values, kind=kind, keys=keys, host=host)
    vars(target).update(attrs=MappingProxyType(attrs), options=MappingProxyType(options))
    for slot, content in (("_text", text), ("_identity", identity), ("_hash", hash(identity))):
        object.__setattr__(target, slot, content)
    return target


def _host(spec: TargetLike, depth: int) -> Target:
    if depth > MOST_HOSTS:
        raise TargetError(
            f"A target's hosts can be nested {MOST_HOSTS} deep at most, and none can be its own."
        )
    if not isinstance(spec, Target):
        return _make(spec, None, depth)[0]
    if spec.host is not None:
        _host(spec.host, depth + 1)
    return spec


def _distinct(keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(canonical, keys)))

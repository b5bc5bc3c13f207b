"""Arrays that a function finds outside: how to tell that one has changed, and the proxy that notes how it is used."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from genericfunc import Error
from schedules.ir.symbols import takes_symbols
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.core.aliasing import WriteError
from topi.core.code import is_mutator
from topi.core.pytree import tree_map
from topi.core.tracer import Interceptor, Tracer, innermost_capture
from topi.state.sources import MISSING, Tracked

if TYPE_CHECKING:
    from topi.core.arguments import Arguments
    from topi.core.operator import Operator

Elements = npt.NDArray[np.generic]
ViewChain = tuple[Callable[[Any], Any], ...]
"""The steps from an array to a view of it."""

_FACTS = frozenset({"device", "dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"})
_VIEWS = frozenset({"T", "mT"})
_WRITING = frozenset({"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"})
_VIEWING = frozenset({"astype", "detach", "ravel", "reshape", "squeeze", "swapaxes", "transpose"})


def usable_view(value: object) -> View | None:
    """Returns its view, or None if no operator would take it."""
    try:
        return view_of(value)
    except Error:
        return None


def layout_of(array: object) -> object:
    view = usable_view(array)
    return view and (type(array), view.device, view.shape, view.dtype, view.strides)


def is_read_only(array: object) -> bool:
    """Whether its memory can be written neither through it, nor through what it is a view of."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        if (array := array.base) is None:
            return True
    if isinstance(array, memoryview):
        array = array.obj
    return isinstance(array, bytes) or type(array).__module__.startswith(("jax.", "jaxlib."))


def elements_of(array: Any) -> Elements:
    """Returns its elements. For an array on the host, that is its own memory."""
    if isinstance(array, np.ndarray):
        return array
    view = usable_view(array.detach() if hasattr(type(array), "detach") else array)
    return np.asarray(array) if view is None else transfers.to_numpy(view)


def has_elements(array: object, kept: Elements) -> bool:
    """Whether `array` equals `kept`, bit for bit."""
    now = elements_of(array)
    if now.shape != kept.shape or now.dtype != kept.dtype:
        return False
    is_plain = type(now) is np.ndarray and not now.dtype.hasobject and now.itemsize in (1, 2, 4, 8)
    if now.size < 4096 or not is_plain:
        return now.tobytes() == kept.tobytes()
    return np.array_equal(now.view(f"u{now.itemsize}"), kept.view(f"u{now.itemsize}"))


def save_elements(node: Tracked) -> None:
    """Call it before Python sees an array's elements. The trace then holds only as long as they do."""
    if node.saved is None:
        node.saved = elements_of(node.value).copy(order="K")


class Proxy(Tracer):
    """Takes an array's place while a function is traced, and passes for it.

    A graph takes it as an input, and records arithmetic on it. Whoever else wants its elements gets them, and that
    is noted.
    """

    __slots__ = ("_array", "_node", "_recipe")
    __hash__ = object.__hash__
    _takes_symbols = True

    def __init__(self, node: Tracked, array: Any, recipe: ViewChain = ()) -> None:
        for name, value in (("_node", node), ("_array", array), ("_recipe", recipe)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._array)

    def _interceptor(self) -> Interceptor:
        return _UNWRAPPING

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._array, name)
        if name in _FACTS:
            return found
        if name in _VIEWS:
            return derived(self, operator.attrgetter(name))
        if name in _VIEWING:
            return lambda *args, **kwargs: self._through(name, args, kwargs)
        if is_mutator(name) and name != "add" and callable(found):
            _refuse_writes(self)
        exposed(self)
        return found

    def __setitem__(self, key: object, value: object) -> None:
        _refuse_writes(self)
        self._array[exposed(key)] = exposed(value)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: object) -> object:
        if any(map(_is_traced, key if type(key) is tuple else [key])) and (capture := innermost_capture()):
            return capture.value_of(self)[key]
        return self._through("__getitem__", (key,), {})

    def _through(self, method: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if _is_fixed((*args, *kwargs.values())):
            return derived(self, operator.methodcaller(method, *args, **kwargs))
        return getattr(exposed(self), method)(*exposed(args), **exposed(kwargs))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Elements:
        return np.array(exposed(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> object:
        if any(map(_is_traced, inputs)):
            return NotImplemented
        _refuse_writes(*options.get("out", ()), *inputs[: method == "at"])
        is_plain = method == "__call__" and not options
        return getattr(ufunc, method)(*map(_operand if is_plain else exposed, inputs), **exposed(options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        _refuse_writes(kwargs.get("out"), *args[: function.__name__ in _WRITING])
        # Not the public function, which would come back here for a proxy in a container of another kind.
        return getattr(function, "_implementation", function)(*exposed(args), **exposed(kwargs))


def derived(proxy: Proxy, step: Callable[[Any], Any]) -> Any:
    """Applies `step` to the array. If that gives an array, it returns a proxy, and a later call repeats the step."""
    made = step(proxy._array)
    if _is_live(proxy) and usable_view(made) is not None:
        return Proxy(proxy._node, made, (*proxy._recipe, step))
    exposed(proxy)
    return made


def exposed(tree: object) -> Any:
    """Returns `tree` with the array itself in place of each proxy, and notes that Python has seen its elements."""
    return tree_map(_unwrapped, tree, lambda container: type(container) not in (tuple, list, dict))


def _is_live(value: object) -> bool:
    """Whether it is a proxy whose trace goes on. One that was kept, as by a cache, is only a wrapper."""
    return type(value) is Proxy and value._node.stand_in is not MISSING


def _unwrapped(value: Any) -> object:
    if _is_live(value):
        save_elements(value._node)
    return value._array if type(value) is Proxy else value


def _refuse_writes(*targets: object) -> None:
    """Raises before the write happens, since putting the elements back could lose another thread's write."""
    if any(map(_is_live, targets)):
        raise WriteError("It changes an array from outside.")


def _operand(value: Any) -> Any:
    """Returns the graph's value for a proxy, if arithmetic on it is recorded; else the array itself."""
    made = value._node.as_value(value) if _is_live(value) else None
    return exposed(value) if made is None else made


def _is_traced(value: object) -> bool:
    return takes_symbols(value) and type(value) is not Proxy


def _is_fixed(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return type(value) in (int, bool, str, type, type(None), type(...)) or issubclass(type(value), np.dtype)


class _Unwrapping(Interceptor):
    """Handles a call whose only tracers are proxies."""

    level = -1

    def intercept(self, operator: Operator, arguments: Arguments) -> object:
        args, kwargs = arguments.rebuilt(map(_operand, arguments.arrays))
        return operator(*args, **kwargs)


_UNWRAPPING = _Unwrapping()


def _forwarding(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: function(*exposed(args), **exposed(kwargs))


def _calling(method: str) -> Callable[..., object]:
    return lambda array, *args, **kwargs: getattr(array, method)(*args, **kwargs)


def _binary(function: Callable[..., object]) -> Callable[[Proxy, object], object]:
    return lambda self, other: (
        NotImplemented if _is_traced(other) else function(_operand(self), _operand(other))
    )


def _in_place(function: Callable[..., object]) -> Callable[[Proxy, object], object]:
    def method(self: Proxy, other: Any) -> object:
        if _is_traced(other):
            other._refuse("it cannot be written into an array from outside", "Return it instead.", WriteError)
        _refuse_writes(self)
        return function(*exposed((self, other)))

    return method


for _name in "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split():  # noqa: SIM905
    _function = getattr(operator, f"__{_name}__")
    setattr(Proxy, f"__{_name}__", _binary(_function))
    setattr(Proxy, f"__r{_name}__", _binary(lambda a, b, function=_function: function(b, a)))
    setattr(Proxy, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    setattr(Proxy, f"__{_name}__", _binary(getattr(operator, _name)))
for _function in (operator.abs, operator.invert, operator.neg, operator.pos):
    setattr(Proxy, f"__{_function.__name__}__", lambda self, function=_function: function(_operand(self)))
for _function in (bool, complex, copy.copy, copy.deepcopy, divmod, float, format, int, iter, repr, str):
    setattr(Proxy, f"__{_function.__name__}__", _forwarding(_function))
for _function in (operator.contains, operator.index, setattr):
    setattr(Proxy, f"__{_function.__name__}__", _forwarding(_function))
for _name in ("__dlpack__", "__dlpack_device__", "__reduce_ex__"):
    setattr(Proxy, _name, _forwarding(_calling(_name)))

"""Checks an operator's inputs against a specification such as ``"n d, d"``."""

from collections.abc import Mapping, Sequence

from genericfunc import ArgumentError, InvalidValueError
from schedules.ir.speculation import expect
from schedules.ir.symbols import is_known
from schedules.te import Expr, Tensor
from schedules.te.tensor import Shape, Size
from topi.errors import ShapeError


class Shapes:
    """One entry for each tensor argument, in which a word is an axis.

    A name stands for the same size everywhere, a number for itself, and ``_`` for any size. One word of an
    entry may stand for several axes: ``...`` for any, ``*name`` for the same ones everywhere.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ArgumentError(f'shapes= is a string such as "n d, d", not {text!r}.')
        self.text, self._entries = text, [entry.split() for entry in text.lstrip("\ufeff").split(",")]
        for words in self._entries:
            for word in words:
                is_number = word.isascii() and word.isdigit() and len(word) < 20
                if not (word == "..." or word.removeprefix("*").isidentifier() or is_number):
                    raise InvalidValueError(
                        f"In shapes={text!r}, {word!r} is no axis. Use a name, a number, _, ... or *name, with "
                        "spaces between axes and commas between inputs."
                    )
            if sum(map(_is_several, words)) > 1:
                raise InvalidValueError(
                    f"In shapes={text!r}, {' '.join(words)!r} has more than one ... or *name."
                )

    def check(self, operator: str, arguments: Mapping[str, object]) -> None:
        groups = {
            name: found for name, value in arguments.items() if (found := _tensors(value)) or value is None
        }
        # An optional input that was left out still has its entry.
        spare = len(self._entries) - sum(map(bool, groups.values()))
        absent = [name for name, found in groups.items() if not found][: max(spare, 0)]
        described = [(name, found) for name, found in groups.items() if found or name in absent]
        if len(described) != len(self._entries):
            raise ArgumentError(
                f"{operator} takes {len(self._entries)} arrays ({self.text}), and was given "
                f"{len(described) - len(absent)}: {', '.join(name for name, found in described if found) or 'none'}."
            )
        sizes: dict[str, tuple[Shape, str]] = {}
        for words, (name, tensors) in zip(self._entries, described, strict=True):
            for tensor in tensors:
                if (problem := _match(words, tensor.shape, name, sizes)) is not None:
                    raise ShapeError(
                        f"{operator} expects {name!r} to have the shape ({', '.join(words)}){problem}; "
                        f"it has {tensor.shape}."
                    )


def _is_several(word: str) -> bool:
    return word[0] in ".*"


def _tensors(value: object) -> list[Tensor]:
    return [
        member
        for member in (value if isinstance(value, tuple | list) else [value])
        if isinstance(member, Tensor)
    ]


def _match(words: list[str], shape: Shape, name: str, sizes: dict[str, tuple[Shape, str]]) -> str | None:
    """None if the shape fits, else what there is to add to the entry in the message."""
    extra = len(shape) - len(words)
    if extra < -1 or (extra and not any(map(_is_several, words))):
        return ""
    rest = list(shape)
    for word in words:
        taken = tuple(rest.pop(0) for _ in range(extra + 1 if _is_several(word) else 1))
        wanted, source = ((int(word),), "") if word.isdigit() else sizes.setdefault(word, (taken, name))
        if word not in ("_", "...") and not same_shape(wanted, taken):
            return (
                f", where {word} = {wanted if _is_several(word) else wanted[0]} from {source!r}"
                if source
                else ""
            )
    return None


def written_alike(a: Size, b: Size) -> bool:
    """Whether two sizes are sure to be equal."""
    return a is b if isinstance(a, Expr) or isinstance(b, Expr) else a == b


def holds(condition: Expr | bool) -> bool:
    """Tests a condition that valid sizes meet. A graph guards on it, unless it cannot hold."""
    return expect(condition) if isinstance(condition, Expr) and not is_known(condition) else bool(condition)


def same_size(a: Size, b: Size) -> bool:
    """Compares sizes that have to agree. A graph guards on that, but never expects a symbolic size to be 0 or 1."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a == b
    return a is b or (not any(type(size) is int and size < 2 for size in (a, b)) and holds(a == b))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))

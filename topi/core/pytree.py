"""Walks nested arguments: tuples, named tuples, lists, dicts and slices, with anything else as a leaf."""

from collections.abc import Callable
from typing import Any


def tree_map(
    function: Callable[[Any], object], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """`tree` with `function` applied to each leaf, in order. `is_leaf` keeps some containers whole."""
    kind = type(tree)  # A symbol answers `isinstance` for the number that it stands for.
    if not issubclass(kind, tuple | list | dict | slice) or (is_leaf is not None and is_leaf(tree)):
        return function(tree)
    if issubclass(kind, dict):
        return {key: tree_map(function, value, is_leaf) for key, value in tree.items()}
    children = (tree.start, tree.stop, tree.step) if kind is slice else tree
    mapped = [tree_map(function, child, is_leaf) for child in children]
    if kind is slice or hasattr(kind, "_fields"):
        return kind(*mapped)
    return mapped if issubclass(kind, list) else tuple(mapped)


def leaves_like(model: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` but None, in the order of those of `model`. Raises `ValueError` if they nest otherwise."""
    kinds = [
        dict
        if issubclass(type(node), dict)
        else list
        if issubclass(type(node), tuple | list)
        else node is None
        for node in (model, tree)
    ]
    if kinds[0] != kinds[1] or (kinds[0] is dict and model.keys() != tree.keys()):
        raise ValueError("The trees differ.")
    if isinstance(kinds[0], bool):
        return [] if tree is None else [tree]
    pairs = ((model[key], tree[key]) for key in model) if kinds[0] is dict else zip(model, tree, strict=True)
    return [leaf for pair in pairs for leaf in leaves_like(*pair)]

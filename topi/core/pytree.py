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

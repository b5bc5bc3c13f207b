"""Spells users' text, and the types of arrays, in C."""

import re

import numpy as np

_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}


def c_type(dtype: np.dtype[np.generic]) -> str:
    """A float that C lacks is an unsigned integer as wide."""
    plain = f"{dtype.name}_t" if dtype.kind in "iu" else f"uint{8 * dtype.itemsize}_t"
    return _TYPES.get(dtype.name, plain)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def literal(text: str) -> str:
    """A string literal. Two question marks could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], encoded(text))
    return f'"{escaped.decode()}"'


def comment(text: str) -> str:
    """Makes text safe for a comment, so that it neither ends that nor joins the next line to it."""
    printable = "".join(char if char.isprintable() and char != "\\" else " " for char in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)

"""Seeded changes to good inputs, and a run of them that gathers whatever is not an error of ours."""

import copy
import os
import random
import reprlib
import traceback

from genericfunc import Error

IS_LONG = os.environ.get("STRESS") == "1"

PIECES = [
    *" \t\r\n\0,.-=*'\"\\[](){}:_/#",
    *"\ufeff\u00a0\u2013é²٣\udc80",
    *(
        "...",
        "->",
        "--",
        "-1",
        "0",
        "1e999",
        "nan",
        "true",
        "null",
        "None",
        str(2**31),
        str(2**63),
        "9" * 5000,
    ),
]
VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        33,
        2**31,
        2**62,
        2**63,
        -(2**63),
        10**400,
        0.5,
        float("inf"),
        float("nan"),
    ),
    *("", " ", "x", "é", "\0", "\udc80", "cpu", "cuda", "float32", "bool", "int64"),
    *([], [0], [[]], [None], [-1, -1], [0] * 100, [[0, 0]], ["x"], {}, {"kind": "cpu"}, {"x": {"y": 1}}),
]


def changed_text(numbers, samples):
    text = numbers.choice(samples)
    for _ in range(numbers.randint(1, 3)):
        start, other = numbers.randint(0, len(text)), numbers.choice(samples)
        at = numbers.randrange(len(other) + 1)
        piece = numbers.choice(["", numbers.choice(PIECES), other[at : at + numbers.randint(1, 12)]])
        text = text[:start] + piece + text[start + numbers.choice([0, 0, 1, 1, 4]) :]
    return text


def changed_data(numbers, data, values=VALUES):
    """Lists and dicts, with a member replaced, removed or repeated."""
    data = copy.deepcopy(data)
    holder, key = numbers.choice(list(_places(data)))
    way = numbers.randrange(6)
    if way == 0:
        del holder[key]
    elif way == 1 and isinstance(holder, list):
        holder.insert(key, holder[key])
    elif way in (2, 3) and type(holder[key]) is int:
        holder[key] += numbers.choice([-2, -1, 1, 2, 5])
    else:
        holder[key] = copy.deepcopy(numbers.choice(values))
    return data


def changed_bytes(numbers, content, near):
    """`near` lists the places that are worth changing."""
    content = bytearray(content)
    for _ in range(numbers.randint(1, 3)):
        start = numbers.choice(near)
        piece = numbers.choice([numbers.randbytes(1), numbers.randbytes(2), b"", b"\xff" * 10, b"\x80\x00"])
        content[start : start + numbers.choice([0, 1, len(piece), len(piece)])] = piece
    return bytes(content)


def _places(data):
    for key, member in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(member, dict | list):
            yield from _places(member)


def fuzz(draw, read, *, quick, long):
    """Both outcomes must occur, or the inputs test nothing. An `AssertionError` in `read` is a fault too."""
    faults, outcomes = {}, set()
    for seed in range(long if IS_LONG else quick):
        given = draw(random.Random(seed))
        try:
            outcomes.add("refused" if read(given) is False else "read")
        except Error:
            outcomes.add("refused")
        except Exception as error:
            *_, frame = traceback.extract_tb(error.__traceback__)
            place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
            faults.setdefault(place, f"{place}, seed {seed}: {str(error)[:150]!a} for {_shown(given)}")
    assert not faults, "\n".join(faults.values())
    assert outcomes == {"read", "refused"}


def _shown(given):
    short = reprlib.Repr()
    short.maxstring = short.maxother = 100
    try:
        return short.repr(given).encode(errors="backslashreplace").decode()
    except ValueError:
        return "a number too long to print"

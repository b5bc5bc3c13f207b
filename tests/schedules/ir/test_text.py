import functools

import pytest

from schedules import te

a, b, c = map(te.var, "abc")
x, k = te.placeholder((4,), name="x"), te.reduce_axis((0, 4))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (a - b - c, "a - b - c"),
        (a - (b - c), "a - (b - c)"),
        (a * (b // c), "a * (b // c)"),
        (-(a + b) * c, "-(a + b) * c"),
        ((a < b) & (b != c), "(a < b) & (b != c)"),
        ((a < b) == (b < c), "(a < b) == (b < c)"),
        (te.if_then_else(a < 4, x[a], 0.1), "if_then_else(a < 4, x[a], 0.1)"),
        (x[a].astype("int8"), "int8(x[a])"),
        (te.reinterpret("int32", x[a]), "reinterpret(int32, x[a])"),
        (te.sum(x[k], k, where=k < a), "sum(x[k], axis=[k], where=k < a)"),
    ],
    ids=str,
)
def test_expressions_are_spelled_as_in_python(value, text):
    assert repr(value) == text


def test_shared_operands_do_not_make_the_text_explode():
    assert len(repr(functools.reduce(lambda value, _: value * value, range(200), x[0]))) < 3000

"""Annotations are for type checkers: nothing needs the names in them."""

import sys


def test_an_annotation_may_name_what_is_imported_only_for_type_checkers(python):
    # From Python 3.14 they are lazy without this line.
    preface = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    script = f"""
        {preface}
        import numpy as np
        import topi
        from genericfunc import Target
        from schedules import te

        @topi.operator
        def double(x: Tensor) -> Tensor:
            def element(i: Index):
                return 2 * x[i]
            return te.compute(x.shape, element)

        @double.register_kernel("reference")
        def by_hand(x: Array, *, out: Array):
            out[...] = 2 * x

        @topi.jit
        def twice(x: Array):
            return double(double(x))

        x = np.ones(2, "float32")
        with Target("reference"):
            print(double(x), twice(x), double.__annotations__, twice.__annotations__)
    """
    assert python(script) == ["[2. 2.] [4. 4.] {'x': 'Tensor', 'return': 'Tensor'} {'x': 'Array'}"]

"""The example of a contraction hook, installed, and held against NumPy and against the built-in hook."""


def test_it_gives_right_answers_and_the_code_of_the_built_in_hook(python, installed):
    script = """
        import re
        import numpy as np
        import targets, topi
        from genericfunc import Target

        def random(*shape):
            return np.random.default_rng(0).standard_normal(shape, "float32")

        def code_without_names(kind):
            with Target(f"{kind} -mcpu=haswell -num-cores=2"):
                source = topi.matmul.explain(random(1024, 1024), random(1024, 1024)).source
            return re.sub(r"\\b(?!\\w*f32)[a-z]\\w*", "name", source)

        a, b, bias = random(2, 37, 50), random(50, 83), random(83)
        x, w = random(1, 5, 9, 9), random(7, 5, 3, 3)
        layer = topi.operator(lambda a, b, bias: topi.relu(topi.add(topi.matmul(a, b), bias)))
        wanted = topi.conv2d(x, w, padding=1)
        with Target("tiled"):
            np.testing.assert_allclose(layer(a, b, bias), np.maximum(a @ b + bias, 0), atol=1e-4)
            np.testing.assert_allclose(topi.conv2d(x, w, padding=1), wanted, atol=1e-4)
            assert "schedule_in_panels" in str(layer.explain(a, b, bias))
            whole = a.astype("int32"), b.astype("int32")  # These go on to the CPU's hook.
            np.testing.assert_array_equal(topi.matmul(*whole), whole[0] @ whole[1])

        if "avx2" in targets.facts().features:
            assert code_without_names("tiled") == code_without_names("cpu")
    """
    python(script, PYTHONPATH=installed("gemm_hook"))

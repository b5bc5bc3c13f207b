"""Takes a random layer along each route to a result, and holds that against `reference`."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import topi
from genericfunc import Target
from tests.random_programs.layers import Layer

TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-11}
"""As parts of the largest element."""


def several(results):
    return results if isinstance(results, tuple) else (results,)


def agree(layer, function, inputs):
    with Target("reference"):
        expected = several(layer.function(*inputs))
    for result, wanted in zip(several(function(*inputs)), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        tolerance, wanted = TOLERANCES.get(wanted.dtype.name, 0), wanted.astype(float)
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(result.astype(float), wanted, 0, tolerance * abs(wanted).max(initial=1))


def exported(module, sizes, folder):
    """A function that runs the module's C in a program of its own."""
    module.export_c(folder, sizes)
    subprocess.run(["make", "-s"], cwd=folder, check=True, timeout=300)

    def run(*inputs):
        models = several(module(*inputs))
        paths = [folder / f"{at}.bin" for at in range(len(inputs) + len(models))]
        for path, array in zip(paths, inputs, strict=False):
            path.write_bytes(array.tobytes())
        subprocess.run([folder / "example", *paths], check=True, timeout=300, stdout=subprocess.DEVNULL)
        written = zip(paths[len(inputs) :], models, strict=True)
        return tuple(np.fromfile(path, each.dtype).reshape(each.shape) for path, each in written)

    return run


def check_layer(family, seed, spec, *, export=False):
    """Eagerly, jitted or compiled. A second module, whose kernels are recalled, must give the first one's bits."""
    layer = Layer(family, seed)
    if layer.maybe(0.2) and not export:
        function = layer.pick(layer.function, topi.jit(layer.function))
        for _ in range(3 if layer.sizes else 1):
            with Target(spec):
                agree(layer, function, layer.inputs())
            layer.resize()
        return
    first, second = (topi.compile(layer.graph(), spec) for _ in range(2))
    assert first.report().kernels == second.report().kernels
    with tempfile.TemporaryDirectory() as folder:
        second.save(Path(folder, "module"))
        loaded = topi.load(Path(folder, "module"))
        for _ in range(4 if layer.sizes else 1):
            layer.resize()
            agree(layer, first, inputs := layer.inputs())
            for module in (second, loaded):
                assert all(map(np.array_equal, several(module(*inputs)), several(first(*inputs))))
        if export:
            agree(layer, exported(loaded, layer.used_sizes(), Path(folder, "exported")), inputs)

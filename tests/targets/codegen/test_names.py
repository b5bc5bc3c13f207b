"""A user's names are text: any of them builds, and plain ones can be found in the source."""

import numpy as np
import pytest

import targets
from genericfunc import Target
from schedules import schedule_injective, te

AWKWARD = [
    *("kernel", "int", "größe", "a*/b", "float4", "NAN", "", "名前", "1st", "a\nb", "a\\", "__x", "x", "x", "x_2"),
    *("exp", "expf", "maximum_f32", "f32x8", "f32x16", "int64_t", "INT8_MAX", "M_PI", "NULL", "arguments", "begin"),
    *("threadIdx", "get_local_id", "global", "half", "class", "i", "lane", "main", "true", "L" * 500),
    *("vload_half", "vstore_half_rte", "min", "fma", "image2d_t", "cl_khr_fp64", "INFINITY", "x0_offset"),
]  # fmt: skip


def test_any_name_serves_for_a_tensor_an_axis_a_scalar_or_a_kernel(target):
    n, scale, k = te.var("for"), te.var("double", "float32"), te.reduce_axis((0, 2), "while")
    inputs = [te.placeholder((n,), "float16", name) for name in AWKWARD]

    def element(char):
        return te.sum(te.maximum(sum(x[char] for x in inputs), te.exp(inputs[0][char])) * scale, axis=k)

    y = te.compute((n,), element, name="*/ out")
    z = te.compute((n,), lambda union: y[union].astype("float16"), name="\n#error")
    kernel = targets.build(schedule_injective(z), [*inputs, scale, z], name="my größe/*")
    arrays, out = [np.ones(20, "float16")] * len(inputs), np.zeros(20, "float16")
    kernel(*arrays, 0.5, out)
    assert (out == len(inputs)).all()
    with pytest.raises(TypeError, match=r"my größe/\*'s argument 'a\*/b'"):
        kernel(*arrays[:3], None, *arrays[4:], 0.5, out)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.nvrtc)])
def test_the_source_is_short_and_in_the_users_names(kind):
    prices = te.placeholder((4096,), name="prices")
    taxed = te.compute((4096,), lambda item: prices[item] * 1.25, name="taxed")
    with Target(kind):
        source = targets.build(schedule_injective(taxed), [prices, taxed], name="add_tax").source
    assert all(name in source for name in ("prices[", "taxed[", "item", "add_tax", "1.25f"))
    assert len(source.splitlines()) < 50

"""A decoder's products by constant weights: float32, and 4 or 8 bits in blocks of 32. The rows are symbolic.

Each module chains so many layers that their weights come from memory, as a model's do. The peer is ONNX Runtime.
"""

import importlib.util
from collections.abc import Iterator

import numpy as np

import topi
from benchmarks.harness import Case, Figure

_BITS, _BLOCK = (4, 8, 32), 32
_WEIGHTS = 64 << 20
_WIDTHS = ((576, 576), (576, 192), (576, 1536), (576, 49152), (2048, 8192))
"""A layer goes from the first width to the second, and back."""


def model_of(narrow: int, wide: int, bits: int) -> tuple[bytes, int]:
    """Also gives the number of its products."""
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, constants = np.random.default_rng(0), [], {}
    count = 2 * min(max(_WEIGHTS // (2 * narrow * wide), 1), 64)
    for at in range(count):
        (depth, width), ends = (
            (wide, narrow) if at % 2 else (narrow, wide),
            ([f"x{at}", f"w{at}"], [f"x{at + 1}"]),
        )
        if bits == 32:
            constants[f"w{at}"] = rng.standard_normal((depth, width), "float32") * np.float32(depth**-0.5)
            nodes.append(helper.make_node("MatMul", *ends))
            continue
        constants[f"w{at}"] = rng.integers(0, 256, (width, depth // _BLOCK, _BLOCK * bits // 8), "uint8")
        signs = rng.choice(np.float32([-1, 1]), (width, depth // _BLOCK))  # So that the weights' mean is 0.
        constants[f"s{at}"] = signs * np.float32((12 / depth) ** 0.5 / 2**bits)
        sizes = {"K": depth, "N": width, "bits": bits, "block_size": _BLOCK}
        nodes.append(
            helper.make_node("MatMulNBits", [*ends[0], f"s{at}"], ends[1], domain="com.microsoft", **sizes)
        )
    x, y = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["rows", narrow]) for at in (0, count))
    initializers = [numpy_helper.from_array(data, name) for name, data in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", [x], [y], initializers), opset_imports=opsets, ir_version=10
    )
    return model.SerializeToString(), count


def cases() -> Iterator[Case | Figure]:
    if not importlib.util.find_spec("onnxruntime"):
        yield Figure("weights", "skipped: they need the extra 'models'")
        return
    from benchmarks.models import session_of

    for bits in _BITS:
        for narrow, wide in _WIDTHS:
            model, count = model_of(narrow, wide, bits)
            module, session = topi.compile(topi.onnx.load(model)), session_of(model)
            for rows in (1, 4, 256):
                x = np.random.default_rng(rows).standard_normal((rows, narrow), "float32")
                yield Case(
                    f"{bits} bits, {narrow} x {wide}, {rows} row{'s' * (rows > 1)}",
                    lambda module=module, x=x: module(x),
                    {"ONNX Runtime": lambda session=session, x=x: session.run(None, {"x0": x})[0]},
                    calls=count,
                    tolerance=1e-3,
                )

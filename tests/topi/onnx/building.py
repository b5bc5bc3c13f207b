"""Small models for the tests."""

import numpy as np
from onnx import helper, numpy_helper

from topi.onnx.tensors import code_of

node = helper.make_node


def typed(name, shape, dtype="float32"):
    return helper.make_tensor_value_info(name, code_of(np.dtype(dtype)), shape)


def graph(nodes, inputs=(), outputs=("y",), **constants):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(
        nodes,
        "test",
        inputs,
        [helper.make_empty_tensor_value_info(output) for output in outputs],
        initializers,
    )


def model(*parts, opset=18, domains=(), functions=(), **constants):
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph(*parts, **constants), opset_imports=imports, functions=functions)

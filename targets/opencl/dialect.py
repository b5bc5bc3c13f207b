"""OpenCL C 1.2."""

from pathlib import Path

import attrs

from targets import Facts
from targets.codegen import SCALAR_SNIPPETS, Snippets
from targets.gpu import GpuDialect

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_TYPES = {f"{sign or 'i'}{bits}": sign + name for sign in ("", "u") for bits, name in _INTEGERS.items()}
_TYPES |= {"f32": "float", "f64": "double"}
_INDICES = {"threadIdx": "get_local_id", "blockIdx": "get_group_id", "gridDim": "get_num_groups"}

OPENCL = GpuDialect(
    snippets=Snippets(
        (Path(__file__).with_name("snippets.h"), SCALAR_SNIPPETS), _TYPES, library=("{}", "{}")
    ),
    infinity="INFINITY",
    nan="NAN",
    scopes={"global": "__global", "shared": "__local"},
    arrays={"shared": "__local {} __attribute__((aligned(16)))", "local": "{} __attribute__((aligned(16)))"},
    words={4: "uchar4", 8: "uint2", 16: "uint4"},  # Only vector types may alias any other.
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    entry="__kernel __attribute__((reqd_work_group_size({x}, {y}, {z}))) void",
    open_entry="__kernel void",
    indices={
        f"{name}.{axis}": f"{call}({at})" for name, call in _INDICES.items() for at, axis in enumerate("xyz")
    },
    prelude=("#pragma OPENCL FP_CONTRACT OFF",),
    takes_offsets=True,
)


def dialect_for(facts: Facts) -> GpuDialect:
    """With the snippets that make up for what this device or its driver gets wrong."""
    features = facts.features | (set() if facts.rounds_division else {"inexact_division"})
    return attrs.evolve(OPENCL, snippets=attrs.evolve(OPENCL.snippets, features=features))

"""The OpenCL compiler, which stops at source: only a device's own driver can take it further."""

from typing import TYPE_CHECKING

import attrs

from genericfunc import Target
from targets.backend import Compiler, ask, get_facts

if TYPE_CHECKING:
    from schedules.lowering.loops import Block, Program


class OpenCLCompiler(Compiler):
    identity = "OpenCL C 1.2 source"

    def __init__(self, target: Target) -> None:
        self._target = target

    def generate(self, program: "Program") -> str:
        from schedules.lowering.loops import has_barrier
        from targets.gpu.dialect import generate
        from targets.opencl.dialect import OPENCL

        facts, dialect = ask(get_facts, self._target), OPENCL
        if "pocl" in facts.features and any(has_barrier(each.body) for each in program.kernels):
            # It copies the code between barriers many times over, and takes ten times as long if that is unrolled.
            # It also adds barriers to loops whose length is the same for all threads, even if not all reach them.
            # The mask shows that such a loop is never empty: it aborts on some branches that would test that.
            dialect = attrs.evolve(
                OPENCL, unroll="// {trips} trips", varying_zero="(int)(get_local_id(0) >> 20 & 1)"
            )
            program = program.map_kernels(lambda kernel: attrs.evolve(kernel, body=_fenced(kernel.body)))
        return generate(program, facts, dialect)

    def compile(self, source: str) -> bytes:
        return source.encode()


def _fenced(block: "Block") -> "Block":
    """With a barrier to end each trip of a loop that has one.

    Without it PoCL can write out of bounds if a branch follows the loop. A barrier after the loop cures that too, but
    spoils the sums of a loop whose length is an argument.
    """
    from schedules.lowering.loops import BARRIER, For, has_barrier, with_blocks

    result: Block = ()
    for statement in block:
        each = with_blocks(statement, _fenced)
        if (
            isinstance(each, For)
            and not each.is_bound
            and has_barrier(each.body)
            and each.body[-1] != BARRIER
        ):
            each = attrs.evolve(each, body=(*each.body, BARRIER))
        result += (each,)
    return result

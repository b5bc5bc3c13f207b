"""NVRTC, for real: it needs no card."""

import struct
import subprocess
import sys

import pytest

from genericfunc import Target, UnavailableError
from targets.backend import ask, get_compiler, get_device, get_facts
from targets.cuda import cards, compiler
from targets.errors import CompileError

SOURCE = 'extern "C" __global__ void divide(float *x, float a) { x[threadIdx.x] /= a; }'


@pytest.fixture
def nvrtc():
    pytest.importorskip("cupy")
    from cupy_backends.cuda.libs import nvrtc

    return nvrtc


@pytest.fixture
def card(monkeypatch):
    def install(capability):
        monkeypatch.setattr(cards, "_found", (cards.Card(capability, ask(get_facts, Target("cuda"))),))

    return install


def test_making_a_target_does_not_import_cupy():
    script = "import sys, genericfunc; genericfunc.Target('cuda'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "targets.cuda" in modules and "cupy" not in modules


@pytest.mark.parametrize("spec", ["cuda -arch=sm_75", "nvidia/nvidia-h100"])
def test_source_becomes_a_whole_cubin_for_the_arch_that_was_asked_for(nvrtc, spec):
    target = Target(spec)
    binary = ask(get_compiler, target).compile(SOURCE)
    assert binary.startswith(b"\x7fELF") and b"divide" in binary and target.arch.encode() in binary
    segments, sections = struct.unpack_from("<QQ", binary, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", binary, 54)
    assert len(binary) >= max(
        segments + segment_size * segment_count, sections + section_size * section_count
    )


def test_the_arch_is_the_options_else_the_cards_else_sm_80(nvrtc, card):
    card((8, 9))
    specs = ["cuda -arch=sm_90", "cuda", "cuda -index=1"]
    assert [ask(get_compiler, Target(spec)).arch for spec in specs] == ["sm_90", "sm_89", "sm_80"]


def test_the_identity_has_the_version_and_every_option(nvrtc):
    made = ask(get_compiler, Target("cuda -arch=sm_86"))
    assert "NVRTC {}.{}".format(*nvrtc.getVersion()) in made.identity
    assert "sm_86" in made.identity and all(option in made.identity for option in made.options)


def test_denormals_are_kept_and_division_is_exact(nvrtc):
    program = nvrtc.createProgram(SOURCE, "kernel.cu", [], [])
    nvrtc.compileProgram(program, ask(get_compiler, Target("cuda -arch=sm_80")).options)
    assembly = nvrtc.getPTX(program)
    nvrtc.destroyProgram(program)
    assert b"div.rn.f32" in assembly and b".ftz" not in assembly


def test_comments_may_hold_any_text(nvrtc):
    assert ask(get_compiler, Target("cuda")).compile(f"// größe\n{SOURCE}").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("body", "message"),
    [("*x = no_such_name;", "no_such_name"), ("__shared__ int t[20000]; t[*x] = 1; *x = t[x[1]];", "shared")],
)
def test_a_failure_gives_the_log(nvrtc, body, message):
    with pytest.raises(CompileError, match=message):
        ask(get_compiler, Target("cuda -arch=sm_80")).compile(f"__global__ void broken(int *x) {{ {body} }}")


@pytest.mark.parametrize("arch", ["sm_20", "90", "compute_80", "hopper"])
def test_an_unknown_arch_lists_the_known_ones(nvrtc, arch):
    with pytest.raises(CompileError, match=rf"{arch}.*sm_80, sm_86"):
        ask(get_compiler, Target(f"cuda -arch={arch}"))


def test_a_card_that_nvrtc_does_not_know_is_unavailable(nvrtc, card):
    card((2, 0))
    with pytest.raises(UnavailableError, match=r"sm_20.*cuda12"):
        ask(get_compiler, Target("cuda"))


def test_a_missing_nvrtc_names_the_extras(nvrtc, monkeypatch):
    def absent():
        raise RuntimeError("libnvrtc.so: cannot open shared object file")

    monkeypatch.setattr(nvrtc, "getVersion", absent)
    compiler._load_nvrtc.cache_clear()
    with pytest.raises(UnavailableError, match=r"libnvrtc.*cuda13.*cuda12"):
        ask(get_compiler, Target("cuda")).compile("")


def test_without_cupy_there_are_still_facts(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cards, "_found", ())
    compiler._load_nvrtc.cache_clear()
    facts = ask(get_facts, Target("cuda -max_num_threads=64"))
    assert (facts.max_num_threads, facts.thread_warp_size, facts.max_shared_memory_per_block) == (
        64,
        32,
        49152,
    )
    assert (facts.vector_bytes, facts.features) == (
        0,
        {"async_copy", "block_order", "fp64", "mma", "shuffle"},
    )
    with pytest.raises(UnavailableError, match=r"(?s)CuPy.*cuda13.*cuda12"):
        ask(get_device, Target("cuda"))


def test_without_cupy_a_call_is_explained_but_nothing_is_compiled(python):
    script = """
        import sys
        sys.modules["cupy"] = None
        import numpy as np, pytest, topi
        from genericfunc import Target, UnavailableError

        x = np.ones(8, "float32")
        with Target("cuda"):
            told = topi.exp.explain(x)
            assert "__global__" in told.source
            for run in (topi.exp, topi.jit(topi.exp), lambda x: topi.compile(topi.capture(topi.exp, x))):
                with pytest.raises(UnavailableError, match="pip install 'cupy"):
                    run(x)
        print(told)
    """
    assert any("cannot run here" in line and "pip install 'cupy" in line for line in python(script))


@pytest.mark.nvrtc
def test_a_cubin_requires_its_architecture():
    assert ask(get_compiler, Target("cuda -arch=sm_90a")).requires == ("sm_90a",)

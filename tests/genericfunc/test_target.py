import copy
import pickle
import platform

import pytest

from genericfunc import ArgumentError, Target, TargetError, register_tag


@pytest.mark.parametrize(
    "spec",
    [
        "cuda --libs cublas,cudnn --arch sm_90",
        "  cuda  -arch='sm_90' -libs='cublas, cudnn' -keys=cuda,gpu",
        {"kind": "cuda", "arch": "sm_90", "libs": ["cublas", "cudnn"]},
        '{"kind": "cuda", "libs": ["cublas", "cudnn"], "arch": "sm_90", "model": null}',
    ],
)
def test_every_spelling_gives_one_target(spec):
    text = "cuda -arch=sm_90 -libs=cublas,cudnn"
    target = Target(spec)
    assert (target, hash(target), str(target)) == (Target(text), hash(Target(text)), text)
    assert (target.kind.name, target.arch, target.libs) == ("cuda", "sm_90", ("cublas", "cudnn"))


@pytest.mark.parametrize(
    "spec",
    [
        "llvm -mcpu=znver4 -mattr=+avx2,-avx512f -num-cores=4 -index=1",
        "opencl -device=mali -keys=a,b",
        "cuda -keys=",
        "nvidia/nvidia-h100 -max_num_threads=256",
        {"kind": "reference", "model": 'it\'s a "größe" -x \\'},
        {"kind": "reference", "model": ""},
        {"kind": "cuda", "host": {"kind": "c", "model": "a b", "host": "cpu -mcpu=x"}},
    ],
)
def test_a_target_survives_str_pickle_and_copy(spec):
    target = Target(spec)
    for twin in (Target(str(target)), pickle.loads(pickle.dumps(target)), copy.deepcopy(target)):
        assert twin == target
        assert (twin.keys, twin.attrs, twin.options) == (target.keys, target.attrs, target.options)
        assert twin.host == target.host


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        ("cuda", "cuda gpu"),
        ("reference", "reference"),
        ("opencl -device=mali", "mali opencl gpu"),
        ("opencl -device=gpu", "gpu opencl"),
        ("cuda -keys=foo", "foo"),
        ("cuda -keys=foo,llvm,foo -device=bar", "foo cpu bar"),
        ("llvm -mtriple=aarch64-linux-gnu", "arm_cpu cpu"),
        ("c -mtriple=x86_64-linux-gnu", "x86 cpu"),
        ("cpu -mtriple=riscv64-linux-gnu", "cpu"),
    ],
)
def test_keys_follow_the_options(spec, keys):
    assert Target(spec).keys == tuple(keys.split())


def test_a_bare_cpu_is_this_machine():
    assert Target("llvm") == Target("c") == Target("cpu")
    assert Target("cpu").keys == Target(f"cpu -mtriple={platform.machine()}").keys


def test_options_hold_only_what_was_asked_for():
    bare, asked = Target("opencl"), Target("opencl -max_num_threads=256")
    assert bare.attrs == asked.attrs
    assert (bare.options, asked.options) == ({}, {"max_num_threads": 256})
    assert bare != asked


def test_options_are_attributes():
    target = Target("cpu -num_cores=4")
    assert (target.num_cores, target.attrs["num-cores"], target.mcpu, target.libs) == (4, 4, None, ())
    assert Target("cuda").max_shared_memory_per_block == 49152
    with pytest.raises(AttributeError, match="Did you mean 'mcpu'"):
        _ = target.mcpus


def test_a_target_is_frozen():
    target = Target("cuda")
    with pytest.raises(AttributeError, match="frozen"):
        target.arch = "sm_90"
    with pytest.raises(AttributeError, match="frozen"):
        del target.keys
    with pytest.raises(TypeError):
        target.attrs["arch"] = "sm_90"


def test_the_host_may_be_an_argument_or_an_option():
    cuda = Target("cuda")
    assert Target(cuda) is cuda
    assert Target(cuda, host="llvm") == Target("cuda -host=cpu") != cuda
    assert Target("cuda -host=reference", Target("cpu")).host == Target("cpu")


def test_a_tag_expands_and_yields_to_options():
    target = Target("nvidia/nvidia-a100")
    assert (target.kind.name, target.options) == ("cuda", {"arch": "sm_80", "tag": "nvidia/nvidia-a100"})
    assert Target({"tag": "nvidia/nvidia-a100"}) == target
    assert Target("nvidia/nvidia-a100 -arch=sm_86").arch == "sm_86"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("cdua", "Did you mean 'cuda'"),
        ("nvidia/nvidia-h10", "no target tag .*nvidia-h100"),
        ("nvidia-t4", "Did you mean 'nvidia/nvidia-t4'"),
        ("cuda -arhc=sm_90", "no option -arhc. Did you mean 'arch'"),
        ("cuda -arch=sm_90 -arch=sm_80", "given twice"),
        ("cpu -num-cores=1 -num_cores=1", "given twice"),
        ('{"kind": "cpu", "model": "a", "model": "b"}', "given twice"),
        ("cuda -arch", "no value"),
        ("cuda -max_num_threads=many", "takes an integer"),
        ("cuda -max_num_threads=0", "at least 1"),
        ("cuda -index -1", "at least 0"),
        ({"kind": "cuda", "index": True}, "takes an integer"),
        ({"kind": "cuda", "index": 1.5}, "takes an integer"),
        ({"kind": "cuda", "libs": 3}, "takes a list"),
        ({"kind": "cuda", "libs": ["a,b"]}, "no comma"),
        ({"kind": "cuda", "host": 3}, "takes a target"),
        ("cpu -mcpu='x -o out'", "plain name"),
        ("cpu -mcpu=-fplugin", "plain name"),
        ("cpu -mattr=+avx2,a/b", "plain name"),
        ("cpu -mtriple='a;b'", "plain name"),
        ({"kind": "cuda", "arch": "sm_90\n"}, "plain name"),
        ("cuda sm_90", "not an option"),
        ("cuda -model='open", "cannot be read"),
        ("", "begins with its kind"),
        ({"arch": "sm_90"}, "needs a 'kind'"),
        ('{"kind": }', "not valid JSON"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, words):
    with pytest.raises(TargetError, match=words):
        Target(spec)


@pytest.mark.parametrize("spec", [None, 3, b"cpu", ["cpu"]])
def test_a_spec_of_the_wrong_type_is_a_type_error(spec):
    with pytest.raises(ArgumentError, match="A target is a string"):
        Target(spec)


@pytest.mark.parametrize("value", ["[" * 100_000, "1" * 5000 + "}"], ids=["deep", "long"])
def test_json_beyond_the_limits_of_python_is_refused(value):
    with pytest.raises(TargetError, match="not valid JSON"):
        Target('{"kind": "cpu", "index": ' + value)


def test_hosts_cannot_nest_without_end():
    register_tag("endless/host", {"kind": "cpu", "host": "endless/host"})
    with pytest.raises(TargetError, match="4 deep"):
        Target("endless/host")
    target = Target("cpu")
    for _ in range(4):
        target = Target("cpu", host=target)
    assert Target(str(target)) == target
    with pytest.raises(TargetError, match="4 deep"):
        Target("cpu", host=target)


@pytest.mark.parametrize("option", ["kind", "num-cores", "mattr", "host"])
def test_an_integer_too_long_to_print_is_refused(option):
    for value in (10**5000, [[10**5000]]):
        with pytest.raises(TargetError, match="16,610 bits"):
            Target({"kind": "cpu", option: value})

import pytest

from genericfunc import (
    ArgumentError,
    InvalidValueError,
    RegistrationError,
    Target,
    TargetError,
    register_kind,
    register_tag,
)


def test_a_child_inherits_keys_and_attributes(unique):
    register_kind(unique, parent="opencl", attrs={"max_num_threads": 64, "banks": 4})
    register_kind(f"{unique}2", parent=unique, keys=["second"])
    target = Target(f"{unique}2")
    assert target.keys == target.kind.keys == ("second", unique, "opencl", "gpu")
    assert target.kind.parent.parent.name == "opencl"
    assert target.options == {"banks": 4, "max_num_threads": 64}
    assert (target.max_num_threads, target.thread_warp_size) == (64, 1)
    assert Target(f"{unique}2 -banks=4") == target != Target(f"{unique}2 -banks=8")


def test_a_child_of_cpu_follows_the_triple(unique):
    register_kind(unique, parent="llvm")
    assert Target(f"{unique} -mtriple=aarch64-none").keys == (unique, "arm_cpu", "cpu")
    assert Target(f"{unique} -mtriple=x86_64-none").keys == (unique, "x86", "cpu")


def test_a_kind_with_no_parent_serves_dispatch(f, unique):
    register_kind(unique)
    f.register(unique, lambda: "mine")
    with Target(f"{unique} -index=2"):
        assert f() == "mine"


def test_attributes_take_their_types_from_their_declarations(unique):
    register_kind(unique, attrs={"fast": False, "clock": 1.5, "tiles": [8, 8], "board": str})
    assert (Target(unique).board, Target(unique).tiles) == (None, (8, 8))
    target = Target(f"{unique} -fast -clock=2 -tiles=4,16 -board 7")
    assert (target.fast, target.clock, target.tiles, target.board) == (True, 2.0, (4, 16), "7")
    assert Target(str(target)) == target
    assert Target(f"{unique} -fast=FALSE").fast is False
    for option in ("-fast=maybe", "-clock=nan", "-tiles=a"):
        with pytest.raises(TargetError, match="takes"):
            Target(f"{unique} {option}")


def test_a_second_kind_of_one_name_must_be_the_same(unique):
    register_kind(unique, attrs={"banks": 1})
    register_kind(unique, attrs={"banks": 1})
    with pytest.raises(RegistrationError, match=r"test_kinds.py:\d+.*test_kinds.py:\d+"):
        register_kind(unique, attrs={"banks": 2})
    assert Target(unique).banks == 1


def test_an_edited_cell_changes_its_kind(f, notebook, unique):
    f.register("gpu", lambda: "gpu")
    seen = []
    for parent in ("cpu", "cuda"):
        notebook.run(f"register_kind({unique!r}, parent={parent!r})")
        with Target(unique):
            seen.append(f())
    assert seen == ["default", "gpu"]


def test_a_tag_may_build_on_another(unique):
    register_tag(f"{unique}/small", "nvidia/nvidia-t4 -max_num_threads=128")
    target = Target(f"{unique}/small")
    assert (target.arch, target.max_num_threads, target.tag) == ("sm_75", 128, f"{unique}/small")


def test_a_tag_that_refers_to_itself_is_an_error(unique):
    register_tag(f"{unique}/a", {"tag": f"{unique}/a"})
    with pytest.raises(TargetError, match="refer to itself"):
        Target(f"{unique}/a")


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: register_kind("cuda", parent="opencl"), RegistrationError, "built in"),
        (lambda: register_kind("llvm"), RegistrationError, "reserved"),
        (lambda: register_kind("two words"), InvalidValueError, "cannot be named"),
        (lambda: register_kind("bad", parent="opnecl"), TargetError, "Did you mean 'opencl'"),
        (lambda: register_kind("bad", attrs={"keys": "a"}), InvalidValueError, "none of"),
        (lambda: register_kind("bad", attrs={"table": {}}), ArgumentError, "cannot be declared"),
        (lambda: register_kind("bad", parent="cuda", attrs={"max_num_threads": "x"}), TargetError, "integer"),
        (lambda: register_tag("bad/tag", {"arch": "sm_90"}), TargetError, "needs a 'kind'"),
        (lambda: register_tag("cuda", "cpu"), RegistrationError, "name of a kind"),
        (lambda: register_tag("nvidia/nvidia-t4", "cpu"), RegistrationError, "built in"),
    ],
)
def test_a_bad_declaration_says_what_is_wrong(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_an_unknown_kind_is_offered_only_kinds():
    with pytest.raises(TargetError, match="opencl") as raised:
        Target("zzzz")
    assert "cupy" not in str(raised.value)

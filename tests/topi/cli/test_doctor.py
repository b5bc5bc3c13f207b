"""What `topi doctor` says of plugins."""

import textwrap

import pytest

DOCTOR = """
    import targets
    from topi.cli import main

    # Probing every device is slow, and is tested with the command's other parts.
    targets.diagnose = dict
    print(main(["doctor"]))
"""


@pytest.fixture
def install(tmp_path):
    def install_plugin(distribution, version, entries, source):
        module = distribution.replace("-", "_")
        (tmp_path / f"{module}.py").write_text("from genericfunc import *\n" + textwrap.dedent(source))
        folder = tmp_path / f"{module}-{version or 0}.dist-info"
        folder.mkdir()
        lines = [f"{entry} = {module}" for entry in entries]
        (folder / "entry_points.txt").write_text("\n".join(["[genericfunc.plugins]", *lines]))
        if version:
            (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")

    return install_plugin


def test_each_plugin_is_listed_with_its_version_state_and_registrations(install, python):
    install(
        "acme-tools",
        "2.5",
        ["acme", "npu"],
        """
        import topi
        register_kind("acme", parent="cpu")
        register_tag("acme/x1", "acme")
        register("schedule_extern", ["acme", "npu"], len)
        topi.add.register("acme", lambda x, y: x, dtype="int8")
        generic_func("acme.hook")(len).set_default(abs)
        """,
    )
    install("broken", "0.1", ["cpu"], "register_kind('half'); raise OSError('no driver')")
    install("damaged", None, ["llvm"], "")
    install("dormant", "3", ["all"], "print('ran')")
    lines = python(DOCTOR, GENERICFUNC_PLUGINS="-dormant,-typo")
    assert lines[lines.index("Plugins") + 1 :][:13] == [
        "acme-tools 2.5, acme_tools (for acme, npu): loaded",
        "  kinds      acme",
        "  tags       acme/x1",
        "  overrides  schedule_extern for acme",
        "             schedule_extern for npu",
        "             topi.add for acme",
        "             the default of acme.hook",
        "  defines    acme.hook",
        "broken 0.1, broken (for cpu): failed",
        "  error      OSError: no driver",
        "damaged ?, damaged (for llvm): loaded",
        "dormant 3, dormant (for all): off",
        "  by         GENERICFUNC_PLUGINS=-dormant,-typo",
    ]
    assert any(line.endswith("targets.cpu (for cpu): loaded") for line in lines)
    assert any(line.startswith("GENERICFUNC_PLUGINS names 'typo'") for line in lines)
    assert "ran" not in lines and lines[-1] == "0"


def test_a_default_target_that_is_switched_off_is_reported(python):
    lines = python(DOCTOR, GENERICFUNC_PLUGINS="-cpu")
    assert "unavailable" in lines[0] and "switched off by GENERICFUNC_PLUGINS=-cpu" in lines[0]
    assert lines[-1] == "1"

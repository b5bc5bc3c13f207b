import sys
import textwrap
import zipfile
from importlib.metadata import entry_points

import pytest

from genericfunc import InvalidValueError, Target
from genericfunc.discovery import GROUP, EntryPoint, find_entry_points

PRELUDE = "import sys, threading, warnings\nfrom genericfunc import *\n"


@pytest.fixture
def write(tmp_path):
    def write_module(module, source):
        path = tmp_path / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(PRELUDE + textwrap.dedent(source))

    return write_module


@pytest.fixture
def install(tmp_path, write):
    def install_plugin(entry, module, source="", distribution=None):
        write(module, source or "print(__name__)")
        metadata = tmp_path / f"{distribution or module.split('.')[0]}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "entry_points.txt").write_text(f"[other]\na = b\n\n[{GROUP}]\n{entry} = {module}\n")

    return install_plugin


@pytest.fixture
def run(python):
    return lambda source, **environment: python(
        f"{PRELUDE}f = generic_func('f')(lambda: 'default')\n{textwrap.dedent(source)}", **environment
    )


def test_importing_loads_no_plugin_and_nothing_heavy(install, run):
    install("all", "eager")
    assert run("print({'importlib.metadata', 'numpy', 'rich', 'targets'} & set(sys.modules), f())") == [
        "set() default"
    ]


def test_a_target_loads_its_kind_then_its_keys_and_nothing_else(install, run):
    install("acme", "by_kind", "print(__name__); register_kind('acme', keys=['acme', 'npu'])")
    install("npu", "by_key")
    install("all", "by_all")
    install("unused", "unused")
    assert run("Target('acme'), Target('acme -index=1')") == ["by_kind", "by_key", "by_all"]


def test_a_tag_loads_the_entry_of_its_prefix(install, run):
    install("vendor", "tags", "register_tag('vendor/x1', 'acme -index=3')")
    install("acme", "kind", "register_kind('acme')")
    assert run("print(Target('vendor/x1'))") == ["acme -index=3 -tag=vendor/x1"]


def test_a_child_loads_its_ancestors_even_under_other_keys(install, run):
    install("child", "child", "register_kind('child', parent='base')")
    install("base", "base", "register_kind('base')")
    install("base", "base_extras")
    assert run("print(Target('child -keys=foo').keys)") == ["base_extras", "('foo',)"]


@pytest.mark.parametrize("first", ["import acme", "Target('acme')"])
def test_a_plugin_runs_once_in_either_order_and_may_use_its_own_target(install, run, first):
    install(
        "acme",
        "acme",
        """
        register_kind("acme")
        print(Target("acme"))
        register("f", "acme", lambda: "override")
        """,
    )
    assert run(f"{first}\nimport acme\nwith Target('acme'): print(f())") == ["acme", "override"]


def test_a_package_installed_meanwhile_is_found(install, run, tmp_path):
    install("acme", "acme", "register_kind('acme')")
    (tmp_path / "acme-1.0.dist-info").rename(tmp_path / "hidden")
    assert run(f"""
        import os
        Target("reference")
        os.chdir({str(tmp_path)!r})
        os.rename("hidden", "acme-1.0.dist-info")
        print(Target("acme"))
    """) == ["acme"]


BROKEN = """
    import library, broken.kernels
    register_kind("acme")
    register_tag("acme/x1", "acme")
    register("f", "npu", lambda: "broken", override=True)
    GenericFunc.get("f").set_default(len)
    generic_func("g")(len)
    print("ran")
    raise OSError("no driver")
"""


@pytest.fixture
def install_broken(install, write):
    write("library", "register('f', 'library', len)")
    write("broken.kernels", "register('f', 'kernels', len)")
    return lambda entry: install(entry, "broken.plugin", BROKEN)


def test_a_kind_whose_plugin_failed_raises_the_cause_every_time(install_broken, run):
    install_broken("acme")
    ran, *errors = run("""
        for spec in ("acme", "acme/x1"):
            try:
                Target(spec)
            except PluginError as error:
                print(repr(error.__cause__), error)
    """)
    assert (ran, len(errors)) == ("ran", 2)
    for error in errors:
        assert error.startswith("OSError('no driver')")
        assert "'acme = broken.plugin' of the package broken" in error


def test_a_failed_plugin_warns_leaves_nothing_and_spoils_no_other(install, install_broken, run):
    install_broken("npu")
    install("npu", "sound", "register('f', 'sound', len)")
    assert run("""
        register_kind("npu")
        f.register("npu", lambda: "mine")
        with warnings.catch_warnings(record=True) as caught, Target("npu"), Target("npu -index=1"):
            print([(w.category.__name__, w.filename == __file__) for w in caught])
            print(f(), f.fdefault(), sorted(f.dispatch_dict))
            print(str(f.explain()).endswith("OSError: no driver"))
        for find, name in ((Target, "acme"), (Target, "acme/x1"), (GenericFunc.get, "g")):
            try:
                find(name)
            except Error as error:
                print(type(error).__name__)
    """) == [
        "ran",
        "[('PluginWarning', True)]",
        "mine default ['library', 'npu', 'sound']",
        "True",
        *("TargetError", "TargetError", "UnknownNameError"),
    ]


def test_what_a_failed_direct_import_left_is_taken_back(install, run):
    install("acme", "acme", "register_kind('acme'); register('f', 'acme', len); 1 / 0")
    assert run("""
        for attempt in (lambda: __import__("acme"), lambda: Target("acme")):
            try:
                attempt()
            except Exception as error:
                print(type(error).__name__)
        print(dict(f.dispatch_dict))
    """) == ["ZeroDivisionError", "PluginError", "{}"]


def test_two_plugins_that_clash_are_both_named(install, run):
    for module in ("first", "second"):
        install("npu", module, f"register('f', 'npu', lambda: {module!r})")
    winner, *warning = run("""
        register_kind("npu")
        with Target("npu"):
            print(f(), *f.explain().warnings, sep="\\n")
    """)
    assert winner == "first"
    assert "(first)" in warning[1]
    assert "(second)" in warning[2]


@pytest.mark.parametrize(
    "source",
    [
        "register('f', 'npu', lambda: None)",
        "register_kind('acme', keys=__name__)",
        "register_tag('acme/x1', f'cpu -model={__name__}')",
        "generic_func('g')(lambda: None)",
    ],
)
def test_any_clash_names_both_distributions(install, run, source):
    install("npu", "first", source, distribution="one_vendor")
    install("npu", "second", source, distribution="Another.Vendor")
    printed = run("register_kind('npu')\nwith Target('npu'): print(*f.explain().warnings)")
    assert printed[-1].startswith("The packages one-vendor and another-vendor clash.")


@pytest.mark.parametrize(
    ("setting", "loaded"),
    [
        ("", ["by_kind", "by_key", "by_all"]),
        ("-npu", ["by_kind", "by_all"]),
        (" -Key_Vendor , -all,-unheard-of,", ["by_kind"]),
        ("key-vendor,acme", ["by_kind", "by_key"]),
        ("acme,npu,-npu", ["by_kind"]),
        ("genericfunc", []),
    ],
)
def test_the_environment_switches_plugins_off(install, run, setting, loaded):
    install("acme", "by_kind")
    install("npu", "by_key", distribution="key_vendor")
    install("all", "by_all")
    script = "register_kind('acme', keys=['acme', 'npu']); Target('acme')"
    assert run(script, GENERICFUNC_PLUGINS=setting) == loaded


def test_switching_off_one_entry_switches_off_its_module(install, run):
    install("acme", "plugin")
    install("all", "plugin", distribution="again")
    (warning,) = run(
        "register_kind('npu')\nwith Target('npu'): print(*f.explain().warnings)", GENERICFUNC_PLUGINS="-acme"
    )
    assert warning.endswith("is switched off by GENERICFUNC_PLUGINS=-acme.")


def test_asking_for_a_kind_or_tag_that_is_switched_off_says_so(install, run):
    install("acme", "acme", "register_kind('acme'); register_tag('acme/x1', 'acme')")
    install("child", "child", "register_kind('child', parent='cuda')")
    script = """
        for spec in ("acme", "acme/x1", "cuda", "nvidia/nvidia-t4", "child"):
            try:
                Target(spec)
            except PluginError as error:
                print(str(error).endswith("is switched off by GENERICFUNC_PLUGINS=-acme,-cuda."))
    """
    assert run(script, GENERICFUNC_PLUGINS="-acme,-cuda") == ["True"] * 5


def test_bare_names_keep_the_built_in_back_ends(run):
    script = "Target('reference'); print('targets.reference' in sys.modules)"
    assert run(script, GENERICFUNC_PLUGINS="acme") == ["True"]


@pytest.mark.parametrize("setting", ["-", "--acme", "acme npu", "-*"])
def test_a_setting_that_cannot_be_read_is_refused(monkeypatch, setting):
    monkeypatch.setenv("GENERICFUNC_PLUGINS", setting)
    with pytest.raises(InvalidValueError, match="write -name to switch a plugin off"):
        Target({"kind": "cpu"})


def test_fifty_unused_plugins_are_not_loaded_nor_even_looked_for_by_importing(install, python):
    for number in range(50):
        install(f"kind{number}", f"unused{number}")
    assert python("""
        import sys
        opened = []
        sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event == "open" else None)
        import numpy, topi
        print([path for path in opened if "unused" in path])
        print(topi.add(numpy.ones(1), 1), [name for name in sys.modules if name.startswith("unused")])
    """) == ["[]", "[2.] []"]


@pytest.mark.parametrize(("ending", "outcome"), [("", "override"), ("1 / 0", "PluginError")])
def test_threads_wait_for_one_whole_load(install, run, ending, outcome):
    install(
        "acme",
        "acme",
        f"""
        import time
        print("ran")
        register_kind("acme")
        time.sleep(0.1)
        register("f", "acme", lambda: "override")
        {ending}
        """,
    )
    assert run("""
        from concurrent.futures import ThreadPoolExecutor

        def use(n):
            try:
                with Target("acme"):
                    return f()
            except Error as error:
                return type(error).__name__

        print(set(ThreadPoolExecutor(8).map(use, range(8))))
    """) == ["ran", str({outcome})]


def test_a_plugin_and_a_module_that_need_each_other_do_not_deadlock(install, write, run):
    write("meeting", "barrier = threading.Barrier(2)")
    write("library", "import meeting; meeting.barrier.wait(); Target('acme')")
    install("acme", "acme", "register_kind('acme'); import meeting; meeting.barrier.wait(); import library")
    assert run("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)
        library, target = pool.submit(__import__, "library"), pool.submit(Target, "acme")
        print(library.result().__name__, target.result())
    """) == ["library acme"]


def test_discovery_agrees_with_importlib():
    expected = {(entry.name, entry.value) for entry in entry_points(group=GROUP)}
    assert {(entry.name, entry.module) for entry in find_entry_points()} == expected


def test_discovery_looks_inside_archives(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "plugins.zip", "w") as archive:
        archive.writestr("zipped-1.0.dist-info/METADATA", "Name: zipped\n")
        archive.writestr("zipped-1.0.dist-info/entry_points.txt", f"[{GROUP}]\nacme = zipped\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "plugins.zip")])
    assert EntryPoint("acme", "zipped", "zipped") in find_entry_points()


@pytest.mark.parametrize("is_archive", [False, True])
def test_the_extras_of_an_entry_are_no_part_of_its_module(tmp_path, monkeypatch, is_archive):
    with zipfile.ZipFile(tmp_path / "plugins.zip", "w") as archive:
        archive.writestr("acme-1.0.dist-info/METADATA", "Name: acme\n")
        archive.writestr(
            "acme-1.0.dist-info/entry_points.txt", f"[{GROUP}]\na = acme.a [fast]\nb=acme.b[x, y]\n"
        )
        archive.extractall(tmp_path / "plugins")
    monkeypatch.setattr(
        sys, "path", [*sys.path, str(tmp_path / ("plugins.zip" if is_archive else "plugins"))]
    )
    assert {EntryPoint("a", "acme.a", "acme"), EntryPoint("b", "acme.b", "acme")} <= set(find_entry_points())

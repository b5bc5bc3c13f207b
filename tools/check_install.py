"""Installs the project into clean environments, in each way that a user may, and runs it outside the checkout.

python tools/check_install.py [CHECK ...] [--python PYTHON]
"""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = SETTINGS["project"]["optional-dependencies"]
PACKAGES = ("genericfunc", "schedules", "targets", "topi")
# Each extra that users need, and the job of installed_jobs.py that cannot do without it.
JOBS = {"cc": "cc", "cuda12": "cuda", "cuda13": "cuda", "dask": "dask", "onnx": "onnx", "opencl": "opencl"}
OUR_ERROR = 3


class Failure(Exception):
    pass


def run(*command, status=0, **options):
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode != status:
        raise Failure(f"{shlex.join(words)} gave the status {done.returncode}, not {status}:\n{done.stdout}")
    return done.stdout


def project_files():
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


def copy_of_the_project(source):
    for name in project_files():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    return source


@functools.cache
def distributions(folder, python):
    """The sdist, and the wheel that `python` builds from it. A copy is built, so that no old output hides a gap."""
    source, output, files = copy_of_the_project(folder / "source"), folder / "dist", project_files()
    run(sys.executable, "-m", "uv", "build", "--python", python, "--out-dir", output, source)
    (sdist,), (wheel,) = output.glob("*.tar.gz"), output.glob("*.whl")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    if lost := {name for name in files if not name.startswith(".")} - packed:
        raise Failure(f"The sdist lacks {sorted(lost)}. See MANIFEST.in.")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if not re.search(r"\.dist-info/|\.so$|/$", name)}
    if odd := packed ^ {name for name in files if name.partition("/")[0] in PACKAGES}:
        raise Failure(
            f"The wheel and the packages differ in {sorted(odd)}. See package-data in pyproject.toml."
        )
    return sdist, wheel


class Environment:
    """A virtual environment with nothing in it, a working folder and a kernel cache of its own."""

    def __init__(self, folder, python, built):
        self.folder, self.bin, self._built = folder, folder / "venv" / "bin", functools.partial(built, python)
        run(python, "-m", "venv", "--without-pip", self.bin.parent)
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "GENERICFUNC_"))
        }
        self.variables |= {
            "GENERICFUNC_CACHE_DIR": str(folder / "kernels"),
            "GENERICFUNC_TUNING_DIR": str(folder / "tuning"),
        }

    @property
    def sdist(self):
        # pip keeps the wheel that it built from a path, and would give it to the next environment.
        return shutil.copy(self._built()[0], self.folder)

    @property
    def wheel(self):
        return self._built()[1]

    def run(self, *command, status=0):
        return run(*command, status=status, cwd=self.folder, env=self.variables)

    def install(self, *words):
        self.run(
            sys.executable, "-m", "pip", "--python", self.bin / "python", "install", "--no-compile", *words
        )

    def python(self, *words, status=0):
        return self.run(self.bin / "python", "-I", *words, status=status)

    def job(self, name, status=0):
        return self.python(ROOT / "tools" / "installed_jobs.py", name, status=status)

    def hide_compilers(self):
        self.variables.pop("CC", None)
        self.variables["PATH"] = str(self.bin)

    def cure(self, extra):
        """What the error of a job that lacks `extra` says to install, which must be that extra's packages."""
        said = self.job(JOBS[extra], status=OUR_ERROR)
        if EXTRAS[extra] not in map(shlex.split, re.findall(r"`pip install ([^`]+)`", said)):
            raise Failure(
                f"Without the extra {extra}, the error does not say to install {EXTRAS[extra]}:\n{said}"
            )
        return EXTRAS[extra]


def main_job(environment):
    """The README's example, the command and the demo."""
    environment.job("extensions")
    environment.job("compiled")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = environment.folder / "example.py"
    example.write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", readme)), encoding="utf-8")
    environment.python(example)
    topi, call = environment.bin / "topi", ("topi:softmax", "float32[8,64]")
    environment.run(topi, "doctor")
    environment.run(topi, "compile", *call, "--export-c", "exported")
    environment.run("make", "-C", "exported")
    environment.install("pillow", "scikit-image")
    said = environment.python(ROOT / "examples" / "photo_edges.py")
    differences = dict(re.findall(r"== (\w+): .* largest difference (\S+)", said))
    if "cpu" not in differences or not all(float(each) < 1e-5 for each in differences.values()):
        raise Failure(f"The demo did not agree with NumPy on cpu:\n{said}")


def from_wheel(environment):
    environment.install(environment.wheel)
    for extra in JOBS.keys() - {"cc"}:
        environment.cure(extra)
    main_job(environment)


def from_sdist(environment):
    environment.install(environment.sdist)
    main_job(environment)


def from_git(environment):
    """Of the last commit, where the others take the working tree."""
    environment.install(f"git+{ROOT.as_uri()}")
    main_job(environment)


def without_a_compiler(environment):
    environment.hide_compilers()
    environment.install(f"{environment.sdist}[onnx]")
    environment.job("extensions", status=1)
    environment.job("interpreted")
    environment.install(*environment.cure("cc"))
    environment.job("compiled")


def with_extra(extra, environment):
    environment.install(environment.wheel)
    if extra == "cc":
        environment.hide_compilers()
    environment.cure(extra)
    environment.install(f"{environment.wheel}[{extra}]")
    environment.job(JOBS[extra])


def install_lowest(extras, environment, *beside):
    """The oldest releases that pyproject.toml admits, for the build too. `beside` may be any that suit those."""
    wanted = [*SETTINGS["build-system"]["requires"], *SETTINGS["project"]["dependencies"]]
    wanted += [each for extra in extras for each in EXTRAS[extra]]
    uv, python = (sys.executable, "-m", "uv", "pip"), ("--python", environment.bin / "python")
    bounded = [each for each in beside if ">=" in each]
    environment.run(*uv, "install", *python, "--resolution", "lowest-direct", *wanted, *bounded)
    if beside:
        pins = environment.folder / "pins.txt"
        pins.write_text(environment.run(*uv, "freeze", "--quiet", *python), encoding="utf-8")
        environment.run(*uv, "install", *python, "--constraint", pins, *beside)


def lowest(extras, environment):
    install_lowest(extras, environment)
    environment.install("--no-build-isolation", "--no-deps", environment.sdist)
    for name in ("extensions", "compiled", *(JOBS[extra] for extra in extras if extra != "cc")):
        environment.job(name)
    if "cc" in extras:
        environment.hide_compilers()
        environment.job("compiled")


def tests_on_lowest(environment):
    """The test suite, in a copy of the tree. PYTEST_ADDOPTS picks a part of it."""
    install_lowest(["dask", "onnx", "opencl"], environment, *EXTRAS["test"], *EXTRAS["demo"], "pip")
    source = copy_of_the_project(environment.folder / "source")
    environment.install("--no-build-isolation", "--no-deps", "--editable", source)
    environment.variables.pop("CI", None)  # There, the lack of PyTorch and CuPy would be a failure.
    pytest = (environment.bin / "python", "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8")
    print(run(*pytest, cwd=source, env=environment.variables).splitlines()[-1])


CHECKS = {
    "wheel": from_wheel,
    "sdist": from_sdist,
    "git": from_git,
    "no-compiler": without_a_compiler,
    **{extra: functools.partial(with_extra, extra) for extra in JOBS},
    # The two builds of CuPy cannot share an environment.
    "lowest": functools.partial(lowest, [extra for extra in JOBS if extra != "cuda12"]),
    "lowest-cuda12": functools.partial(lowest, ["cuda12"]),
    "lowest-tests": tests_on_lowest,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check {min(unknown)!r}; choose from {', '.join(CHECKS)}")
    if not (python := shutil.which(options.python)):
        parser.error(f"there is no program {options.python!r}")
    failed = False
    with tempfile.TemporaryDirectory(prefix="genericfunc-install-") as shared:
        built = functools.partial(distributions, Path(shared))
        for name in options.checks or CHECKS:
            with tempfile.TemporaryDirectory(dir=shared) as folder:
                try:
                    CHECKS[name](Environment(Path(folder), os.path.abspath(python), built))
                    print(f"{name}: passed", flush=True)
                except Failure as failure:
                    print(f"{name}: FAILED. {failure}", flush=True)
                    failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

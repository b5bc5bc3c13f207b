"""What the system says of this machine's CPU: its features, its caches and the cores that may be used."""

import contextlib
import functools
import itertools
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from genericfunc import Target
from targets.runtime import MAX_THREADS, num_threads

# The instruction sets that /proc/cpuinfo reports, and so can be checked with no compiler, with their names there.
# Stored programs hold the keys. Each is the middle of a macro's name.
_X86_SETS = {
    **{name: name for name in ("ssse3", "sse4_1", "sse4_2", "sse4a", "avx", "avx2", "fma", "fma4", "f16c")},
    **{name: name for name in ("xop", "tbm", "bmi2", "popcnt", "movbe", "gfni")},
    **{f"amx_{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "vl", "bw", "dq", "er", "ifma", "vbmi")},
    **{
        f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
    },
    "sse3": "pni",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
}
_ARM_SETS = {
    **{name: name for name in ("sve", "sve2", "sme", "sme2", "bf16", "sha3", "frint")},
    "dotprod": "asimddp",
    "matmul_int8": "i8mm",
    "fp16_scalar_arithmetic": "fphp",
    "fp16_vector_arithmetic": "asimdhp",
    "fp16_fml": "asimdfhm",
    "qrdmx": "asimdrdm",
    "complex": "fcma",
}
_REPORTED_AS = _X86_SETS | _ARM_SETS
SET_MACROS = {
    **{name: f"__{name.upper()}__" for name in _X86_SETS},
    **{name: f"__ARM_FEATURE_{name.upper()}" for name in _ARM_SETS},
}
# The features that choose code, each with its macro and its name in /proc/cpuinfo.
_X86_FEATURES = "sse4_1 avx avx2 fma f16c avx512f avx512vl avx512bw avx512dq avx512vnni avxvnni"
FEATURES = {
    **{name: (SET_MACROS[name], _REPORTED_AS[name]) for name in (*_X86_FEATURES.split(), "dotprod")},
    "neon": ("__ARM_NEON", "asimd"),
    "i8mm": ("__ARM_FEATURE_MATMUL_INT8", "i8mm"),
}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
USUAL_CACHES = (32 << 10, 512 << 10, 8 << 20)


def architecture(target: Target | None = None) -> str:
    """That of the target's ``-mtriple``, else this machine's, such as ``x86_64`` or ``aarch64``."""
    triple = target.attrs.get("mtriple") if target is not None else None
    name = (triple.partition("-")[0] if triple else platform.machine()).lower()
    return _ARCHITECTURES.get(name, name)


def lacks(requires: Sequence[str]) -> list[str]:
    """Those of the requirements that this CPU does not meet. With no /proc/cpuinfo, every set is taken on trust."""
    flags = _system_flags()
    met = {name for name, flag in _REPORTED_AS.items() if flag in flags or not flags}
    met.add(architecture())
    return [name for name in requires if name not in met]


def model_name() -> str:
    return _description().get("model name", "")


def reported_features() -> set[str] | None:
    """The features that the system finds in this CPU; None if it has no /proc/cpuinfo to say so."""
    return system_features() if _system_flags() else None


def usable_cores() -> int:
    """``GENERICFUNC_NUM_THREADS``, else the cores that affinity and the container's quota allow."""
    if count := num_threads():
        return count
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, container_cores() or count, MAX_THREADS)


@functools.cache
def container_cores(process: Path = Path("/proc/self")) -> int | None:
    """The tightest CPU quota of the process's control groups and their parents, rounded up."""
    quotas = []
    for folder in _control_groups(process):
        words = _text(folder / "cpu.max").split() or [
            _text(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        # No limit is spelled "max" or "-1".
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups and of their parents, as far up as a mount shows them."""
    groups = {
        "cgroup" if controllers else "cgroup2": Path(path)
        for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _text(process / "cgroup"), re.MULTILINE)
        if not controllers or "cpu" in controllers.split(",")
    }
    for mount, (root, system, options) in _mounts(process).items():
        if system in groups and (system == "cgroup2" or "cpu" in options):
            inside = _place_under(mount, root, groups[system])
            if inside is not None:
                yield from (mount / part for part in (inside, *inside.parents))


def _mounts(process: Path) -> dict[Path, tuple[Path, str, list[str]]]:
    """By mount point: the folder that it shows, the file system and its options. A later mount hides an earlier."""

    def unescaped(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))

    mounts = {}
    for line in _text(process / "mountinfo").split("\n"):
        if found := re.fullmatch(r"(?:[^ ]+ ){3}([^ ]+) ([^ ]+) .*? - ([^ ]+) [^ ]* ([^ ]+)", line):
            mounts[unescaped(found[2])] = unescaped(found[1]), found[3], found[4].split(",")
    return mounts


def _place_under(mount: Path, root: Path, group: Path) -> Path | None:
    """Where `group` lies in a mount of `root`; None if outside it, where the quotas are other groups'.

    Both paths start at the top of the process's cgroup namespace, and climb out of it with ``..``.
    """
    if group.is_relative_to(root):
        inside = group.relative_to(root)
        return None if ".." in inside.parts else inside
    unnamed = root.parts.count("..") - group.parts.count("..")
    if unnamed <= 0 or root.name != "..":
        return None
    # The mount starts above the namespace, and no file names the folders in between.
    known = [part for part in group.parts[1:] if part != ".."]
    for folder in mount.glob("*/" * unnamed):
        if str(os.getpid()) in _text(folder.joinpath(*known, "cgroup.procs")).split():
            return folder.joinpath(*known).relative_to(mount)
    return Path()


def _system_flags() -> set[str]:
    return set((_description().get("flags") or _description().get("Features", "")).split())


def system_features() -> set[str]:
    flags = _system_flags()
    found = {name for name, (_, flag) in FEATURES.items() if flag in flags}
    return found | {"neon"} if architecture() == "aarch64" else found


@functools.cache
def _description() -> Mapping[str, str]:
    """The first processor's part of /proc/cpuinfo. The rest is the same, and slow on a large machine."""
    fields = {"model name": platform.machine()}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in itertools.takewhile(str.strip, lines):
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


@functools.cache
def cache_sizes() -> tuple[int, ...]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)K\n", _text(folder / "size"))
        if size and _text(folder / "type").strip() != "Instruction":
            sizes[_text(folder / "level")] = int(size[1]) << 10
    return tuple(sizes[level] for level in sorted(sizes))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # Some hold paths, which may be any bytes.
    except OSError:
        return ""

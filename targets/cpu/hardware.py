"""What is known of the CPU behind a target, and whether this machine can run its code."""

import functools
import math
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from genericfunc import Target, UnavailableError
from targets import settings
from targets.backend import Facts
from targets.cpu import toolchain
from targets.errors import NoCompilerError

# Each feature's macro, and its name in /proc/cpuinfo.
_FEATURES = {
    "sse4_1": ("__SSE4_1__", "sse4_1"),
    "avx": ("__AVX__", "avx"),
    "avx2": ("__AVX2__", "avx2"),
    "fma": ("__FMA__", "fma"),
    "f16c": ("__F16C__", "f16c"),
    "avx512f": ("__AVX512F__", "avx512f"),
    "avx512vl": ("__AVX512VL__", "avx512vl"),
    "avx512bw": ("__AVX512BW__", "avx512bw"),
    "avx512dq": ("__AVX512DQ__", "avx512dq"),
    "avx512vnni": ("__AVX512VNNI__", "avx512_vnni"),
    "avxvnni": ("__AVXVNNI__", "avx_vnni"),
    "neon": ("__ARM_NEON", "asimd"),
    "dotprod": ("__ARM_FEATURE_DOTPROD", "asimddp"),
    "i8mm": ("__ARM_FEATURE_MATMUL_INT8", "i8mm"),
}
# The instruction sets that a kernel can come to hold. Others that -mcpu implies, such as SGX, never appear.
_INSTRUCTIONS = re.compile(
    r"__(S?SSE\w*?|AVX\w*?|AMX\w*?|APX_F|FMA4?|F16C|XOP|TBM|BMI2?|LZCNT|POPCNT|MOVBE|GFNI)__"
    r"|__ARM_FEATURE_(SVE2?|SME2?|DOTPROD|MATMUL_INT8|BF16|FP16_\w+|QRDMX|COMPLEX|SHA3|FRINT)"
)
# Those of them that /proc/cpuinfo reports, and so can be checked with no compiler, with their names there.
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
_MACROS = {
    **{name: f"__{name.upper()}__" for name in _X86_SETS},
    **{name: f"__ARM_FEATURE_{name.upper()}" for name in _ARM_SETS},
}
USUAL_CACHES = (32 << 10, 512 << 10, 8 << 20)


def facts(target: Target) -> Facts:
    """The facts of a ``cpu`` target. With no compiler, its features are the system's word for this CPU."""
    features = _features(target)
    named = target.attrs.get("mcpu") not in (None, "", "native")
    here = not named and toolchain.architecture(target) == toolchain.architecture()
    model = _description().get("model name") if here else target.attrs.get("mcpu")
    return Facts(
        model=target.attrs.get("model") or model or toolchain.architecture(target),
        cores=target.attrs.get("num-cores") or usable_cores(),
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        cache_bytes=(_caches() if here else ()) or USUAL_CACHES,
        features=features,
    )


def check_runs_here(target: Target) -> None:
    """Raises `UnavailableError` if the target's kernels could hold instructions that this CPU lacks."""
    if toolchain.architecture(target) != toolchain.architecture():
        lack = f"this machine is {toolchain.architecture()}"
    elif missing := _missing_instructions(target):
        lack = f"this CPU lacks {', '.join(sorted(missing))}"
    else:
        return
    raise UnavailableError(
        f"Kernels for the target '{target}' cannot run here: {lack}. They can still be compiled. "
        "To run them, drop -mcpu, -mattr and -mtriple, and any -m option in CC."
    )


def requirements(family: str, macros: Mapping[str, str]) -> tuple[str, ...]:
    """The architecture, and then the instruction sets that code compiled under `macros` could hold."""
    sets = {name for name, macro in _MACROS.items() if macro in macros}
    if family == toolchain.architecture() and (unreported := lacks(list(sets))):
        # The compiler asks the CPU itself, and an old system does not name all that it finds there.
        # Such a set cannot count, or this machine would refuse its own code.
        native = toolchain.native_macros()
        sets -= {name for name in unreported if _MACROS[name] in native}
    return (family, *sorted(sets))


def lacks(requires: Sequence[str]) -> list[str]:
    """Those of `requirements` that this CPU does not meet. With no /proc/cpuinfo, every set is taken on trust."""
    flags = _system_flags()
    met = {name for name, flag in _REPORTED_AS.items() if flag in flags or not flags}
    met.add(toolchain.architecture())
    return [name for name in requires if name not in met]


def reported_features() -> set[str] | None:
    """The features that the system finds in this CPU; None if it has no /proc/cpuinfo to say so."""
    return _system_features() if _system_flags() else None


def usable_cores() -> int:
    """``GENERICFUNC_NUM_THREADS``, else the cores that affinity and the container's quota allow."""
    if count := settings.num_threads():
        return count
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, container_cores() or count, settings.MAX_THREADS)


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


def _features(target: Target) -> frozenset[str]:
    try:
        macros = toolchain.CCompiler(target).macros
    except NoCompilerError:
        return _features_without_compiler(target)
    return frozenset(name for name, (macro, _) in _FEATURES.items() if macro in macros)


def _features_without_compiler(target: Target) -> frozenset[str]:
    family = toolchain.architecture(target)
    features = {"neon"} if family == "aarch64" else set()
    if family == toolchain.architecture() and target.attrs.get("mcpu") in (None, "", "native"):
        features |= _system_features()
    for name, on in toolchain.feature_switches(target):
        (features.add if on else features.discard)(name.replace(".", "_"))
    return frozenset(features & _FEATURES.keys())


def _system_flags() -> set[str]:
    return set((_description().get("flags") or _description().get("Features", "")).split())


def _system_features() -> set[str]:
    flags = _system_flags()
    found = {name for name, (_, flag) in _FEATURES.items() if flag in flags}
    return found | {"neon"} if toolchain.architecture() == "aarch64" else found


def _missing_instructions(target: Target) -> set[str]:
    chosen = target.attrs.get("mcpu") or target.attrs.get("mattr")
    if not chosen and not any(word.startswith("-m") for word in settings.c_compiler()):
        return set()
    try:
        extra = toolchain.CCompiler(target).macros.keys() - toolchain.native_macros().keys()
    except NoCompilerError:
        return set(_features_without_compiler(target) - _system_features())
    return {(match[1] or match[2]).lower() for match in map(_INSTRUCTIONS.fullmatch, extra) if match}


@functools.cache
def _description() -> Mapping[str, str]:
    """The first processor's part of /proc/cpuinfo. The rest is the same, and slow on a large machine."""
    fields = {"model name": platform.machine()}
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                name, _, value = line.partition(":")
                fields[name.strip()] = value.strip()
    except OSError:
        pass
    return fields


@functools.cache
def _caches() -> tuple[int, ...]:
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

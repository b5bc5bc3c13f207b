"""The facts of a ``cpu`` target, and whether this machine can run its code."""

import re

from genericfunc import Target, UnavailableError
from targets import Facts, NoCompilerError
from targets.cpu import hardware, toolchain
from targets.cpu.hardware import architecture
from targets.runtime import c_compiler

# The instruction sets that a kernel can come to hold. Others that -mcpu implies, such as SGX, never appear.
_INSTRUCTIONS = re.compile(
    r"__(S?SSE\w*?|AVX\w*?|AMX\w*?|APX_F|FMA4?|F16C|XOP|TBM|BMI2?|LZCNT|POPCNT|MOVBE|GFNI)__"
    r"|__ARM_FEATURE_(SVE2?|SME2?|DOTPROD|MATMUL_INT8|BF16|FP16_\w+|QRDMX|COMPLEX|SHA3|FRINT)"
)


def facts_of(target: Target) -> Facts:
    """The facts of a ``cpu`` target. With no compiler, its features are the system's word for this CPU."""
    features = _features(target)
    named = target.attrs.get("mcpu") not in (None, "", "native")
    here = not named and architecture(target) == architecture()
    model = hardware.model_name() if here else target.attrs.get("mcpu")
    return Facts(
        model=target.attrs.get("model") or model or architecture(target),
        cores=target.attrs.get("num-cores") or hardware.usable_cores(),
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        cache_bytes=(hardware.cache_sizes() if here else ()) or hardware.USUAL_CACHES,
        features=features,
    )


def check_runs_here(target: Target) -> None:
    """Raises `UnavailableError` if the target's kernels could hold instructions that this CPU lacks."""
    if architecture(target) != architecture():
        lack = f"this machine is {architecture()}"
    elif missing := _missing_instructions(target):
        lack = f"this CPU lacks {', '.join(sorted(missing))}"
    else:
        return
    raise UnavailableError(
        f"Kernels for the target '{target}' cannot run here: {lack}. They can still be compiled. "
        "To run them, drop -mcpu, -mattr and -mtriple, and any -m option in CC."
    )


def _features(target: Target) -> frozenset[str]:
    try:
        macros = toolchain.CCompiler(target).macros
    except NoCompilerError:
        return _features_without_compiler(target)
    return frozenset(name for name, (macro, _) in hardware.FEATURES.items() if macro in macros)


def _features_without_compiler(target: Target) -> frozenset[str]:
    family = architecture(target)
    features = {"neon"} if family == "aarch64" else set()
    if family == architecture() and target.attrs.get("mcpu") in (None, "", "native"):
        features |= hardware.system_features()
    for name, on in toolchain.feature_switches(target):
        (features.add if on else features.discard)(name.replace(".", "_"))
    return frozenset(features & hardware.FEATURES.keys())


def _missing_instructions(target: Target) -> set[str]:
    chosen = target.attrs.get("mcpu") or target.attrs.get("mattr")
    if not chosen and not any(word.startswith("-m") for word in c_compiler()):
        return set()
    try:
        extra = toolchain.CCompiler(target).macros.keys() - toolchain.native_macros().keys()
    except NoCompilerError:
        return set(_features_without_compiler(target) - hardware.system_features())
    return {(match[1] or match[2]).lower() for match in map(_INSTRUCTIONS.fullmatch, extra) if match}

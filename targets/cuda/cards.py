"""Finds CuPy and this machine's NVIDIA cards, and says what a target may assume about them."""

import os
import re
from types import ModuleType
from typing import Any

import attrs

from genericfunc import Target, UnavailableError
from targets import Facts
from targets.cuda import shared_memory
from targets.gpu import facts_for

INSTALL_CUPY = (
    "Run `pip install 'cupy-cuda13x>=14' 'nvidia-cuda-nvrtc>=13,<14' 'nvidia-cuda-runtime>=13,<14'`; or, if "
    "nvidia-smi shows CUDA version 12, "
    "`pip install 'cupy-cuda12x>=14' 'nvidia-cuda-nvrtc-cu12>=12.1' 'nvidia-cuda-runtime-cu12>=12.1'`."
)
DEFAULT_ARCH = "sm_80"
_FEATURES = frozenset({"fp64", "shuffle"})
_MOST_PARAMETER_BYTES = 32_764  # From CUDA 12.1 on.
_TEGRA = frozenset({(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)})


@attrs.frozen
class Card:
    """What is known of a card. Reading these fields never calls the driver."""

    capability: tuple[int, int]
    facts: Facts

    @property
    def arch(self) -> str:
        """Hopper's has the suffix that ``wgmma`` needs, which rules out no card that would run ``sm_90``."""
        return "sm_{}{}".format(*self.capability) + "a" * (self.capability == (9, 0))

    def runs(self, arch: str) -> bool:
        """A cubin serves its own major version from its minor one on. Tegra and ``sm_90a`` need an exact match."""
        if not (spelled := re.fullmatch(r"sm_(\d{1,3})(\d)([af]?)", arch)):
            return False
        major, minor = int(spelled[1]), int(spelled[2])
        if spelled[3] == "a" or _TEGRA & {(major, minor), self.capability}:
            return (major, minor) == self.capability
        return major == self.capability[0] and minor <= self.capability[1]


_found: tuple[Card, ...] = ()
_started = False
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_after_fork() -> None:
    if _forked:
        raise UnavailableError(
            "CUDA was started before this process was forked, and it does not survive a fork. "
            "Start workers with multiprocessing.get_context('spawn'), or first use CUDA after the fork."
        )


def load_cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(
            f"The cuda target needs CuPy, which did not load ({str(error).strip()}). {INSTALL_CUPY}"
        ) from error
    module: ModuleType = cupy
    return module


def all_cards() -> tuple[Card, ...]:
    """In CUDA's own order. Never empty: it raises instead."""
    global _found
    _found = _found or _discover()
    return _found


def card_at(index: int) -> Card:
    found = all_cards()
    if not 0 <= index < len(found):
        choices = "".join(
            f"\n  -index={at}: {card.facts.model} ({card.arch})" for at, card in enumerate(found)
        )
        raise UnavailableError(f"There is no CUDA device with -index={index}. The devices are:{choices}")
    return found[index]


def arch(target: Target) -> str:
    """What to compile for: the target's ``-arch``, else its card's, else a common one."""
    if "arch" in target.options:
        return str(target.options["arch"])
    card = _card_if_any(target)
    return card.arch if card else DEFAULT_ARCH


def facts(target: Target) -> Facts:
    card = _card_if_any(target)
    known = facts_for(
        target, card.facts if card else None, _FEATURES, max_parameter_bytes=_MOST_PARAMETER_BYTES
    )
    features = known.features
    if capability(target) >= 70:
        features |= {"block_order"}
    if capability(target) >= 80:
        features |= {"mma", "async_copy", *(["tf32"] if target.attrs["tf32"] else [])}
    if arch(target) == "sm_90a":
        features |= {"wgmma"}
    most = 0 if "max_shared_memory_per_block" in target.options else shared_memory.most_for(arch(target))
    return attrs.evolve(known, features=features, max_shared_memory_on_request=most)


def capability(target: Target) -> int:
    """The number of its architecture, such as 90."""
    return int("".join(filter(str.isdigit, arch(target))) or 0)


def _card_if_any(target: Target) -> Card | None:
    try:
        return card_at(target.index or 0)
    except UnavailableError:
        return None


def _discover() -> tuple[Card, ...]:
    global _started
    refuse_after_fork()
    runtime = load_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
        _started = True
        found = tuple(_measure(runtime.getDeviceProperties(index)) for index in range(count))
    except RuntimeError as error:
        raise UnavailableError(f"CUDA did not start ({error}). {_cure(runtime, error)}") from error
    if not found:
        raise UnavailableError(f"CUDA lists no device. {_cure(runtime, None)}")
    return found


def _cure(runtime: ModuleType, error: Exception | None) -> str:
    match getattr(error, "status", None):
        case 3:  # cudaErrorInitializationError
            return "If this process was forked from one that used CUDA, start it with 'spawn' instead."
        case 35 if version := runtime.driverGetVersion():  # cudaErrorInsufficientDriver
            return (
                f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too old "
                f"for this CuPy. Update the driver, or replace CuPy. {INSTALL_CUPY}"
            )
        case 35:
            return "No NVIDIA driver was found. Running kernels needs an NVIDIA card and its driver."
    return "Check that nvidia-smi lists a card, and that CUDA_VISIBLE_DEVICES does not hide it."


def _measure(properties: dict[str, Any]) -> Card:
    return Card(
        (properties["major"], properties["minor"]),
        Facts(
            model=properties["name"].decode(),
            cores=properties["multiProcessorCount"],
            cache_bytes=(properties["l2CacheSize"],),
            features=_FEATURES,
            max_num_threads=properties["maxThreadsPerBlock"],
            thread_warp_size=properties["warpSize"],
            max_shared_memory_per_block=properties["sharedMemPerBlock"],
            max_parameter_bytes=_MOST_PARAMETER_BYTES,
        ),
    )

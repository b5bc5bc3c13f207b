"""The instruction sets of exported C: how a compiler is told of them, and how the program asks the CPU for them."""

from collections.abc import Sequence

FAMILIES = ("x86_64", "aarch64")

# By the leaf, the subleaf and the register (eax is 0) of `cpuid`, the bit of each set.
_CPUID = {
    (1, 0, 2): {
        "sse3": 0, "ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23,
        "avx": 28, "f16c": 29,
    },
    (7, 0, 1): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512er": 27,
        "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, 2): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, 3): {"amx_bf16": 22, "avx512fp16": 23, "amx_tile": 24, "amx_int8": 25},
    (7, 1, 0): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, 2): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}  # fmt: skip
# On Arm, these are the sets that an intrinsic may need. The rest only let a compiler choose other instructions.
# Each has its name in a pragma, and its word and bit in Linux's auxiliary vector.
_ARM_SETS = {
    "dotprod": ("dotprod", "AT_HWCAP", 20),
    "matmul_int8": ("i8mm", "AT_HWCAP2", 13),
    "bf16": ("bf16", "AT_HWCAP2", 14),
    "sve": ("sve", "AT_HWCAP", 22),
    "sve2": ("sve2", "AT_HWCAP2", 1),
}

_ASKING_X86 = """#include <cpuid.h>

static int has_bits(unsigned leaf, unsigned subleaf, int word, unsigned bits) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return (words[word] & bits) == bits;
}

/* Whether the system keeps these registers for each thread. */
static int has_registers(unsigned bits) {
    unsigned low = 0, high;
    if (has_bits(1, 0, 2, 1u << 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
#ifdef __APPLE__
    bits &= 6; /* It turns on the rest at their first use. */
#endif
    return (low & bits) == bits;
}
"""
_ASKING_ARM = """#ifdef __linux__
#include <sys/auxv.h>
#define HAS_BIT(word, bit) (getauxval(word) >> bit & 1)
#else
#define HAS_BIT(word, bit) 1
#endif
"""
_CHECK = """
/* It stands before the pragmas, so any CPU of the family can run it. Asking is slow, so the answer is kept. */
int {name}(void) {{
    static _Atomic int answer = -1;
    if (answer < 0)
        answer = {tests};
    return answer;
}}
"""


def spelled(family: str, sets: Sequence[str]) -> list[str]:
    """Returns the instruction sets that the pragmas must name, in the compilers' spelling."""
    if family == "aarch64":
        return [_ARM_SETS[name][0] for name in sets if name in _ARM_SETS]
    return [name.replace("sse4_", "sse4.").replace("_", "-") for name in sets]


def check(name: str, family: str, sets: Sequence[str]) -> str:
    """A C function of this name, which says whether the CPU has all that `spelled` gives."""
    if family == "aarch64":
        asking = _ASKING_ARM
        tests = [
            f"HAS_BIT({word}, {bit})" for feature, (_, word, bit) in _ARM_SETS.items() if feature in sets
        ]
    else:
        asking, tests = _ASKING_X86, []
        for (leaf, subleaf, word), bits in _CPUID.items():
            if mask := sum(1 << bit for feature, bit in bits.items() if feature in sets):
                tests.append(f"has_bits({leaf:#x}, {subleaf}, {word}, {mask:#x})")
        registers = 0xE6 if "avx512f" in sets else 6 * ("avx" in sets)
        tests.append(f"has_registers({registers:#x})")
    return asking + _CHECK.format(name=name, tests=" &&\n                 ".join(tests))

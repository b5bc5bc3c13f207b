from setuptools import Extension, setup

try:
    from genericfunc import get_include
except ImportError:
    raise SystemExit(
        "Install genericfunc first, then build this with `pip install --no-build-isolation`."
    ) from None

extension = Extension(
    "cpp_schedule",
    ["cpp_schedule.cpp"],
    include_dirs=[get_include()],
    extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-g0"],
)

setup(ext_modules=[extension])

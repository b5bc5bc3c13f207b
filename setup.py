"""The C extensions. An install without a compiler goes on without them, and loses only speed and compiled plugins."""

import glob

import numpy
from setuptools import Extension, setup

EXTENSIONS = [
    Extension("genericfunc._hitpath", ["genericfunc/_hitpath.c"], optional=True),
    Extension(
        "genericfunc._capi",
        ["genericfunc/_capi.c"],
        depends=["genericfunc/include/genericfunc.h"],
        optional=True,
    ),
    Extension(
        "targets.runtime._launcher",
        ["targets/runtime/_launcher.c"],
        depends=glob.glob("targets/runtime/*.h"),
        include_dirs=[numpy.get_include()],
        optional=True,
    ),
    Extension(
        "targets.cpu._pool",
        ["targets/cpu/pool.c", "targets/cpu/pool_module.c"],
        libraries=["m"],
        extra_compile_args=["-pthread"],
        extra_link_args=["-pthread"],
        optional=True,
    ),
]

setup(ext_modules=EXTENSIONS)

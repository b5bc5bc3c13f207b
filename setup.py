"""The C extensions. Each has a twin in Python, so an install without a compiler goes on without them."""

from setuptools import Extension, setup

EXTENSIONS = [
    Extension("genericfunc._hitpath", ["genericfunc/_hitpath.c"], optional=True),
]

setup(ext_modules=EXTENSIONS)

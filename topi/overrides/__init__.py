"""What is particular to one operator on one key. Importing these loads no device library."""

from topi.overrides import blas, convolutions, cuda, gpu, upsampling  # noqa: F401

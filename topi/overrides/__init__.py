"""What is particular to one operator on one key. Importing these loads no device library."""

from topi.overrides import blas, cuda, upsampling, winograd  # noqa: F401

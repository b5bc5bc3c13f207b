"""Devices, their memory and arrays, and the launching of compiled kernels."""

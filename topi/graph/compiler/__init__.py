"""From a graph to a program of kernels."""

"""How much a model may ask for, so that a small file cannot cost minutes or gigabytes before it runs."""

DEEPEST_NESTING = 32
MOST_NODES = 1_000_000
MOST_AXES = 32
MOST_FOLDED_BYTES = 4 << 30
MOST_FILLED_BYTES = 256 << 20
"""Of tensors that take more memory than their data in the file: sparse ones, and external ones that overlap."""
SPARSEST = 256
"""Beyond that, the dense bytes that sparse tensors may have for each that is stored."""

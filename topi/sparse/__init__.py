"""Sparse matrices. `topi.matmul` and `topi.linear` take them too."""

from topi.core.csr import CSR
from topi.sparse.operators import as_csr, sampled_matmul, to_dense
from topi.sparse.rows import row_sums

__all__ = ["CSR", "as_csr", "row_sums", "sampled_matmul", "to_dense"]

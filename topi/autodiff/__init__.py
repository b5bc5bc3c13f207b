"""Gradients in reverse mode: a tape of operators' calls, and a rule for each operator."""

from topi.autodiff.api import grad, value_and_grad

__all__ = ["grad", "value_and_grad"]

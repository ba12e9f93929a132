"""The op library."""

from opspec.ops.dispatch import dispatch_probability
from opspec.ops.quant import block_dequant, fused_stack_quant, fused_stack_transpose_quant

__all__ = [
    "block_dequant",
    "dispatch_probability",
    "fused_stack_quant",
    "fused_stack_transpose_quant",
]

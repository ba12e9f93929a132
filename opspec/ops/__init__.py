"""The op library."""

from opspec.ops.attention import attention_logits, compare_attention, softmax, value_aggregation
from opspec.ops.dispatch import dispatch_probability
from opspec.ops.gumbel import gumbel_logits, gumbel_softmax
from opspec.ops.linkage import average_linkage
from opspec.ops.mamba import selective_scan, selective_step, ssd_step
from opspec.ops.merge import saliency_merge
from opspec.ops.merge_pipeline import quickmerge
from opspec.ops.quant import block_dequant, fused_stack_quant, fused_stack_transpose_quant
from opspec.ops.similarity import attention_entropy, cosine_similarity
from opspec.ops.ssd import ssd_scan

__all__ = [
    "attention_entropy",
    "attention_logits",
    "average_linkage",
    "block_dequant",
    "compare_attention",
    "cosine_similarity",
    "dispatch_probability",
    "fused_stack_quant",
    "fused_stack_transpose_quant",
    "gumbel_logits",
    "gumbel_softmax",
    "quickmerge",
    "saliency_merge",
    "selective_scan",
    "selective_step",
    "softmax",
    "ssd_scan",
    "ssd_step",
    "value_aggregation",
]
